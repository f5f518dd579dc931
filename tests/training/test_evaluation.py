"""Samples and the held-out loss, which follow words and guidance as real sampling does."""

import pytest
import torch
from PIL import Image, ImageOps

from sba_core.adapter import Adapter, Window
from sba_core.controls import Controls
from sba_core.data.dataset import read_dataset
from sba_core.demo import styles
from sba_core.training.evaluation import AdaptedModel, EncodedPrompt, fixed_noise_loss, guided
from tests.adapters import assert_same_effect, literally, random_look, sizes_of
from tests.folders import encoded, left_half, put
from tests.runs import Watcher, altered, loss_on, pictures, run

X = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
TIMESTEP = torch.tensor([500])


@pytest.fixture
def predicted(host, denoiser):
    @torch.no_grad()
    def predict(looks, positive, negative="", guidance=7, controls=None):
        prompts = [EncodedPrompt(text, *host.encode_text(text)) for text in (positive, negative)]
        model = AdaptedModel(denoiser, Adapter(looks) if looks else None, controls)
        return guided(model, *prompts, 64, guidance)(X, TIMESTEP)

    return predict


def test_both_rows_take_the_look_and_the_gate_of_the_positive_prompt(host, denoiser, predicted):
    ink = random_look(sizes_of(denoiser.linears), words="ink")
    neon = random_look(sizes_of(denoiser.linears), words="neon", seed=1)
    z = denoiser.z(TIMESTEP, host.encode_text("a heart, ink")[1][None])
    with literally(ink, denoiser.linears, lambda *_: z):
        expected = predicted((), "a heart, ink")
    base = predicted((), "a heart, ink")
    assert_same_effect(predicted((neon, ink), "a heart, ink"), expected, base)

    assert predicted((neon, ink), "a pink heart").equal(predicted((), "a pink heart"))
    assert not predicted((neon, ink), "a heart", "ink").equal(predicted((), "a heart", "ink"))
    assert predicted((ink,), "a heart, ink", controls=Controls(strength=0)).equal(base)


def test_a_look_acts_only_in_its_window(denoiser, predicted):
    early = random_look(sizes_of(denoiser.linears), window=Window(0, 0.3))
    assert predicted((early,), "a heart").equal(predicted((), "a heart"))


def test_the_held_out_loss_is_of_unseen_pictures_and_falls(host, tmp_path, output):
    folder = pictures(tmp_path / "data" / "zorb", styles.blueprint, 8)
    watcher = Watcher()
    dataset = read_dataset(folder.parent, folders_as_bases=True)
    adapter, _ = run(host, dataset, output, observer=watcher, steps=30, rank=4, holdout=0.25)
    first, last = watcher.reports
    assert (first.step, last.step) == (0, 30)
    assert last.held_out_loss < 0.9 * first.held_out_loss
    assert adapter.metadata["ss_num_train_images"] == "6"

    uncalled = pictures(tmp_path / "others", count=1)
    assert loss_on(host, uncalled, adapter, side=64) == loss_on(host, uncalled, None, side=64)


def test_the_loss_counts_what_a_mask_leaves(host, denoiser, tmp_path):
    def loss(mask, unmasked_weight=0):
        put(tmp_path, "set/a.png", "a fox")
        put(tmp_path, "set/a-masklabel.png", None, mask)
        examples, base = encoded(host, tmp_path / "set"), AdaptedModel(denoiser, None)
        return fixed_noise_loss(
            examples.train, examples.cache, denoiser, base, unmasked_weight=unmasked_weight
        )

    halves = loss(left_half()), loss(ImageOps.invert(left_half()))
    assert sum(halves) == pytest.approx(loss(left_half(), unmasked_weight=1))


def test_each_prompt_gets_a_labelled_sample_beside_its_save(host, data, output):
    watcher = Watcher()
    settings = {"steps": 2, "save_every": 1, "samples": 1, "sample_prompt": "zorb, a cat\n\na dog"}
    run(altered(host, guidance=1), read_dataset(data, "zorb"), output, observer=watcher, **settings)
    report = watcher.reports[-1]
    assert report.labels == ["Step 2: zorb, a cat", "Step 2 (calls no look): a dog"]
    sheets = sorted(output.with_suffix(".saves").glob("*.png"))
    assert [sheet.name for sheet in sheets] == ["my-000001.png", "my-000002.png"]
    assert Image.open(sheets[1]).tobytes() == report.sheet().tobytes()


def test_a_sample_that_does_not_fit_is_skipped(host, data, output, caplog):
    def decode(_):
        raise torch.OutOfMemoryError

    run(altered(host, decode=decode, guidance=1), data, output, steps=1, samples=1)
    assert output.exists()
    assert "A sample picture doesn't fit in memory" in caplog.text
