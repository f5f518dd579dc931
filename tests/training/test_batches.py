import copy
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sba_core.demo.autoencoder import encode_pixels
from sba_core.errors import SBAError
from sba_core.training.batches import Batches, min_snr_weights
from sba_core.training.settings import Settings
from tests.runs import encoded, pictures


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
def test_an_epoch_shows_every_picture_in_full_batches(mixed, denoiser, size, seed):
    plan = Batches(mixed, denoiser, Settings(seed=seed), size)._plan(0)
    shown = Counter(example for batch in plan for example in batch)
    assert all(len(batch) == size for batch in plan)
    assert all(shown[example] >= example.repeats for example in mixed.train)
    if size == 1:
        assert sum(n for e, n in shown.items() if e.regularising) == shown.total() / 2


def test_sizes_and_crops_are_sdxls_and_the_trigger_spares_regularisation(mixed):
    (wide,) = (example for example in mixed.train if example.caption == "sks")
    assert wide.sizes == (100, 500, 0, 16, 32, 128)
    assert all(e.caption.startswith("sks") != e.regularising for e in mixed.train)


def test_dropout_gives_the_empty_text_and_zeros(mixed, denoiser):
    batches = Batches(mixed, denoiser, Settings(caption_dropout=0.5), 4)
    pooled = torch.cat([batches[i].pooled for i in range(50)])
    for dropped in mixed.dropped():
        assert 30 < (pooled == dropped).all(1).sum() < 70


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


def test_the_cache_is_reused_and_follows_every_change(host, tmp_path):
    data, counting, calls = pictures(tmp_path / "data", count=3), copy.copy(host), []
    counting.encode_pixels = lambda pixels: calls.append(1) or encode_pixels(pixels)
    first = encoded(counting, data).train
    calls.clear()
    assert encoded(counting, data).train == first
    assert len(calls) == 1  # the probe

    (data / "000.txt").write_text("edited")
    Image.new("RGB", (64, 64)).save(data / "001.png")
    second = encoded(counting, data).train
    assert [
        (a.text != b.text, a.latent != b.latent) for a, b in zip(first, second, strict=True)
    ] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    assert encoded(counting, data, side=96).train[2].latent != first[2].latent
    counting.encode_pixels = lambda pixels: 2 * encode_pixels(pixels)
    assert encoded(counting, data).train[2].latent != first[2].latent

    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(b"")
    again = encoded(host, data)
    assert again.cache.latent(again.train[0].latent).shape == (4, 8, 8)


def test_a_vae_that_overflows_stops_before_training(host, tmp_path):
    overflowing = copy.copy(host)
    overflowing.encode_pixels = lambda pixels: (1e6 * encode_pixels(pixels)).half()
    with pytest.raises(SBAError, match=r"000.png is not finite.*fp32"):
        encoded(overflowing, pictures(tmp_path / "data"))
