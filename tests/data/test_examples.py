"""Each look's examples."""

from tests.folders import encoded, left_half, put
from tests.runs import pictures


def test_each_look_has_its_own_pictures_its_name_and_all_regularisation(host, tmp_path):
    data = tmp_path / "data"
    put(data, "ink/a.png", "a pink fox")
    put(data, "2_oil/a.png", "a dog in Oil")
    put(data, "reg/a.png", "a cat")
    looks = encoded(host, data, folders_as_bases=True).by_look()
    assert {name: [e.caption for e in look.train] for name, look in looks.items()} == {
        "ink": ["ink, a pink fox", "a cat"],
        "oil": ["a dog in Oil", "a cat"],
    }
    whole = encoded(host, data)
    assert whole.by_look() == {"": whole}

    put(data, "chalk/a.png")
    put(data, "ink/a-masklabel.png", None, left_half())
    later = encoded(host, data, folders_as_bases=True).by_look()
    assert later["oil"].identity == looks["oil"].identity
    assert later["ink"].identity != looks["ink"].identity


def test_held_out_pictures_are_not_trained_on_and_leave_each_look_one(host, tmp_path):
    for look in range(4):
        pictures(tmp_path / "data" / f"look {look}", count=2, seed=look)
    examples = encoded(host, tmp_path / "data", holdout=0.5, folders_as_bases=True)
    assert len(examples.by_look()) == 4
    for look in examples.by_look().values():
        (trained,), (held_out,) = look.train, look.held_out
        assert trained.latent != held_out.latent


def test_what_was_skipped_is_logged_as_plain_text(host, tmp_path, caplog):
    put(tmp_path, "data/\x1b[2Ja.png")
    encoded(host, tmp_path / "data", trigger="sks")
    assert caplog.messages == ["No caption, so they train on the trigger word alone (1): ?[2Ja.png"]
