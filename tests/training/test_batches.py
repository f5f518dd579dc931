"""What each step is shown."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sba_core.data.cache import Cache
from sba_core.data.examples import from_tensors
from sba_core.demo.autoencoder import encode_pixels
from sba_core.errors import SBAError
from sba_core.training.batches import (
    Batches,
    min_snr_weights,
    plan_epoch,
    steps_in_epoch,
    variety_of,
)
from sba_core.training.settings import Settings
from tests.folders import encoded, left_half, put
from tests.runs import pictures


@pytest.fixture(scope="module")
def mixed(host, tmp_path_factory):
    """Three shapes, two lengths of caption, repeats and regularisation pictures."""
    folder = tmp_path_factory.mktemp("mixed")
    pictures(folder / "data" / "3_often", count=2)
    pictures(folder / "data" / "long", count=2, seed=1, word="and so on " * 9)
    Image.new("RGB", (500, 100)).save(folder / "data" / "wide.png")
    pictures(folder / "reg", count=3, seed=2)
    return encoded(host, folder / "data", trigger="sks", regularisation=folder / "reg")


@given(st.integers(1, 5), st.integers(0, 99))
def test_an_epoch_shows_every_picture_in_full_batches(mixed, size, seed):
    plan = plan_epoch(mixed, seed, 0, size)
    shown = Counter(example for batch in plan for example in batch)
    assert all(len(batch) == size for batch in plan)
    assert all(shown[example] >= example.repeats for example in mixed.train)
    if size == 1:
        assert sum(n for e, n in shown.items() if e.regularising) == shown.total() / 2


def test_sizes_and_crops_are_sdxls_and_the_trigger_spares_regularisation(mixed):
    (wide,) = (example for example in mixed.train if example.caption == "sks")
    assert wide.sizes == (100, 500, 0, 16, 32, 128)
    assert all(e.caption.startswith("sks") != e.regularising for e in mixed.train)


def test_noise_offset_and_regularisation_weight_reach_the_batch(mixed, denoiser):
    plain = Batches(mixed, denoiser, Settings(), 4)
    changed = Batches(mixed, denoiser, Settings(noise_offset=0.1, regularisation_weight=0.5), 4)
    shift = (changed[0].noisy - plain[0].noisy).flatten(2)
    assert shift.std(2).max() < 1e-6 < shift.abs().max()
    assert {w for i in range(4) for w in changed[i].weight.tolist()} == {0.5, 1}


def test_min_snr_weighs_the_clean_latent_alike_for_both_targets(denoiser):
    level = denoiser.alphas_cumprod.double()
    snr = level / (1 - level)
    torch.testing.assert_close(min_snr_weights(level, 5, False) * snr, snr.clamp(max=5))
    torch.testing.assert_close(min_snr_weights(level, 5, True) * (snr + 1), snr.clamp(max=5))


def test_steps_in_an_epoch_count_repeats_regularisation_and_the_batch(host, tmp_path):
    pictures(tmp_path / "data" / "3_often", count=4)
    assert steps_in_epoch(encoded(host, tmp_path / "data"), Settings()) == 12
    pictures(tmp_path / "data" / "reg", count=2)
    examples = encoded(host, tmp_path / "data")
    assert steps_in_epoch(examples, Settings()) == 24
    assert steps_in_epoch(examples, Settings(batch_size=2, accumulation=4), processes=2) == 2


def test_a_caption_is_dropped_for_the_unet_and_not_for_the_gate(mixed, denoiser):
    whole = Batches(mixed, denoiser, Settings(caption_dropout=0), 4)
    dropping = Batches(mixed, denoiser, Settings(caption_dropout=0.5), 4)
    read_by_unet = []
    for index in range(50):
        batch = dropping[index]
        assert torch.equal(batch.pooled, whole[index].pooled)
        read_by_unet += batch.label[:, : batch.pooled.shape[1]]
    for dropped in mixed.dropped():
        assert 30 < sum(torch.equal(row, dropped) for row in read_by_unet) < 70


@pytest.fixture
def masked(tmp_path):
    """One picture, white on the left, whose mask is white there too."""
    put(tmp_path, "data/a.png", "a fox", left_half())
    put(tmp_path, "data/a-masklabel.png", None, left_half())
    return tmp_path / "data"


@pytest.mark.parametrize("unmasked_weight", [0, 0.25])
def test_a_mask_weighs_its_pictures_loss(host, denoiser, masked, unmasked_weight):
    settings = Settings(unmasked_weight=unmasked_weight)
    batch = Batches(encoded(host, masked), denoiser, settings, 1)[0]
    perfect = batch.predicted(denoiser)
    errors = []
    for half in (slice(0, 4), slice(4, 8)):
        target = perfect.clone()
        target[..., half] += 1
        errors.append(batch._replace(target=target).errors(denoiser).item())
    assert errors == pytest.approx([0.5, 0.5 * unmasked_weight])


def test_flip_mirrors_half_of_the_showings_with_their_mask(host, denoiser, masked):
    settings = Settings(flip=True)
    batches = Batches(encoded(host, masked, variety=variety_of(settings)), denoiser, settings, 1)
    mirrored = 0
    for index in range(40):
        batch = batches[index]
        level = denoiser.alphas_cumprod[batch.timesteps]
        latent = level.sqrt() * batch.noisy - (1 - level).sqrt() * batch.target  # v-prediction
        pixels = torch.nn.functional.interpolate(batch.mask, scale_factor=8).expand(1, 3, -1, -1)
        torch.testing.assert_close(latent, encode_pixels(pixels), atol=1e-4, rtol=0)
        mirrored += int(batch.mask[0, 0, 0, -1])
    assert 10 < mirrored < 30


def test_variants_of_any_length_are_shown_and_a_step_needs_no_earlier_one(host, denoiser, tmp_path):
    put(tmp_path, "data/5_a/a.png", ", ".join(f"tag{number}" for number in range(20)))
    settings = Settings(tag_shuffle=True, tag_dropout=0.25, caption_dropout=0)
    examples = encoded(host, tmp_path / "data", variety=variety_of(settings))
    batches = Batches(examples, denoiser, settings, 2)
    shown = [batches[index] for index in range(20)]
    assert len({batch.context.shape for batch in shown}) == 2
    assert len(torch.cat([batch.pooled for batch in shown]).unique(dim=0)) == 4
    resumed = Batches(examples, denoiser, settings, 2)
    torch.testing.assert_close(resumed[17], shown[17], rtol=0, atol=0)


def test_latents_that_cannot_be_varied_are_refused(host, denoiser, tmp_path):
    tensors = torch.ones(4, 8, 8), torch.ones(16, 64), torch.ones(1280)
    examples = from_tensors([tensors], Cache(tmp_path, host))
    for setting in ({"flip": True}, {"tag_shuffle": True}, {"tag_dropout": 0.1}):
        with pytest.raises(SBAError, match="encoded already"):
            Batches(examples, denoiser, Settings(**setting), 1)
