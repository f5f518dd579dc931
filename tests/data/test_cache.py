"""The cache follows its sources, and holds nothing wrong."""

import copy

import pytest
import torch
from PIL import Image

from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.demo.autoencoder import encode_pixels
from sba_core.errors import SBAError
from tests.folders import encoded, left_half, put, write
from tests.runs import pictures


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


@pytest.mark.parametrize("name", ["a.png", "a-masklabel.png"])
def test_a_picture_edited_while_loading_is_never_cached_under_its_old_hash(host, tmp_path, name):
    data = tmp_path / "data"
    put(data, "a.png", "a fox")
    put(data, "a-masklabel.png", None, left_half())
    dataset, original = read_dataset(data), (data / name).read_bytes()
    put(data, name, None, Image.new("RGB", (64, 64), "blue"))
    with pytest.raises(SBAError, match=f"{name} was changed while"):
        encode_dataset(dataset, Cache(tmp_path / "cache", host), 64, 0, lambda *_: None)

    write(data, name, original)
    examples = encoded(host, data)
    (example,) = examples.train
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    torch.testing.assert_close(examples.cache.latent(example.latent), encode_pixels(red)[0])
    assert examples.cache.mask(example.mask).mean() == 0.5
