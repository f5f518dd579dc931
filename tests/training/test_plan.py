"""Which looks a run trains, what calls them, and going on from an adapter or a LoRA."""

from dataclasses import replace

import pytest
import torch

from sba_core.adapter import Adapter, HostPart
from sba_core.data.dataset import Dataset, read_dataset
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.training.job import Job
from sba_core.training.plan import plan_of
from sba_core.training.saves import saves_of
from sba_core.training.settings import Settings
from tests.adapters import random_look, sizes_of
from tests.folders import put
from tests.runs import Watcher, pictures, run


def look(name, words="", **fields):
    return random_look({"a": (2, 2)}, name=name, words=words, **fields)


ZORB_AND_INK = Adapter((look("my cat", "zorb, kitty"), look("ink", "ink")), name="old")


def planned(output, folders=(), trigger="", start_from=None):
    dataset = Dataset([], trigger, tuple(folders))
    plan = plan_of(Job(None, dataset, Settings(), output, output, start_from=start_from))
    return [(goal.name, goal.words, goal.place) for goal in plan.goals]


@pytest.mark.parametrize(
    ("given", "goals"),
    [
        ({}, [("my", "", None)]),
        ({"trigger": "zorb, cat"}, [("zorb", "zorb, cat", None)]),
        ({"folders": ["ink", "pink"], "trigger": "sks"},
         [("ink", "ink", None), ("pink", "pink", None)]),
        ({"start_from": Adapter((look("old", "zorb"),))}, [("old", "zorb", 0)]),
        ({"start_from": Adapter((look("old"),)), "trigger": "zorb"}, [("zorb", "zorb", 0)]),
        ({"start_from": Adapter((look("old"),), metadata={"modelspec.trigger_phrase": "zorb"}),
          "folders": ["ink", "zorb"]}, [("ink", "ink", None), ("old", "zorb", 0)]),
        ({"start_from": ZORB_AND_INK, "trigger": "INK"}, [("ink", "ink", 1)]),
        ({"start_from": ZORB_AND_INK, "trigger": "oil"}, [("oil", "oil", None)]),
        ({"start_from": ZORB_AND_INK, "folders": ["candy", "Zorb"]},
         [("candy", "candy", None), ("my cat", "zorb, kitty", 0)]),
        ({"start_from": Adapter((look("old", bases=2, basis_names=("ink", "oil")),)),
          "folders": ["ink", "oil"]}, [("old", "", 0)]),
    ],
)  # fmt: skip
def test_names_words_and_places(output, given, goals):
    assert planned(output, **given) == goals


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"folders": ["cat", "black cat"]}, '"black cat" in a prompt would call both'),
        ({"folders": ["ink wash"], "start_from": ZORB_AND_INK}, "would call both ink wash and ink"),
        ({"folders": ["zorb", "kitty"], "start_from": ZORB_AND_INK}, "both train my cat"),
        ({"folders": ["()"]}, "no word in its name"),
        ({"start_from": ZORB_AND_INK}, "several looks: ink, my cat"),
        ({"folders": [f"f{i}" for i in range(15)], "start_from": ZORB_AND_INK}, "17 looks"),
        ({"start_from": Adapter((look("a", host_part=HostPart({"x": torch.ones(1)})),)),
          "folders": ["a", "b"]}, "one of them at a time"),
    ],
)  # fmt: skip
def test_what_would_train_or_call_the_wrong_look_is_refused(output, given, cause):
    with pytest.raises(SBAError, match=cause):
        planned(output, **given)


def test_a_look_that_trains_on_has_its_word_in_its_captions(host, denoiser, output, tmp_path):
    put(tmp_path, "sets/my cat/a.png", "asleep")
    put(tmp_path, "sets/my cat/b.png", "a kitty")
    put(tmp_path, "sets/oil/a.png", "a boat")
    dataset = read_dataset(tmp_path / "sets", folders_as_bases=True)
    plan = plan_of(Job(None, dataset, Settings(), output, output, start_from=ZORB_AND_INK))
    captions = [picture.training_caption for picture in plan.captioned(dataset).pictures]
    assert captions == ["my cat, zorb, asleep", "my cat, a kitty", "oil, a boat"]

    zorb = Adapter((random_look(sizes_of(denoiser.linears), words="zorb"),))
    watcher = Watcher()
    run(host, tmp_path / "sets" / "oil", output, "stop", watcher, zorb, steps=0, samples=1)
    assert watcher.reports[-1].labels == ["Step 0: zorb, a boat"]


def assert_same_look(one, other):
    torch.testing.assert_close(one.tensors(), other.tensors(), rtol=0, atol=0)
    assert (one.name, one.words, one.basis_names) == (other.name, other.words, other.basis_names)


def test_each_folder_trains_as_if_alone_and_each_save_has_all_looks(host, data, output):
    both = read_dataset(data, folders_as_bases=True)
    adapter, losses = run(host, both, output, steps=6, save_every=2)
    assert len(losses) == 6
    assert [(look.name, look.words) for look in adapter.looks] == [("ink", "ink"), ("neon", "neon")]
    for look in load_adapter(saves_of(output)[0]).looks:
        assert all(layer.up.any() for layer in look.layers.values())

    only_neon = replace(both, pictures=both.pictures_of("neon"), look_names=("neon",))
    alone = run(host, only_neon, output.with_stem("alone"), steps=3)[0]
    assert_same_look(alone.looks[0], adapter.looks[1])


def test_a_length_in_epochs_follows_each_folder(host, data, output, caplog):
    pictures(data / "neon" / "more", count=1)
    dataset = read_dataset(data, folders_as_bases=True)
    assert len(run(host, dataset, output, epochs=1)[1]) == 2 + 3
    with caplog.at_level("INFO"):
        run(host, dataset, output, "resume", epochs=1)
    assert "epochs to train further" in caplog.text


def test_going_on_adds_a_look_or_trains_one_and_leaves_the_others(host, data, output, tmp_path):
    run(host, read_dataset(data / "ink", "zorb"), output, steps=2)
    first = load_adapter(output)
    output.with_suffix(".sba-state").unlink()

    def go_on(source, folder, name, **settings):
        pictures(tmp_path / name / folder, count=1)
        dataset = read_dataset(tmp_path / name, folders_as_bases=True)
        run(host, dataset, output.with_stem(name), start_from=source, rank=1, **settings)
        return load_adapter(output.with_stem(name))

    assert_same_look(go_on(first, "zorb", "same", steps=0).looks[0], first.looks[0])

    added = go_on(first, "apple", "added", steps=1)
    assert added.slider_names == ("zorb", "apple")
    assert_same_look(added.looks[0], first.looks[0])

    further = go_on(added, "zorb", "further", steps=1)
    assert_same_look(further.looks[1], added.looks[1])
    assert further.looks[0].basis_names == first.looks[0].basis_names
    before, after = (a.looks[0].layers["middle_block.1.proj_in"].up for a in (first, further))
    assert 0 < (after - before).norm() < 2 * before.norm()
