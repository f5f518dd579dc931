import pytest
import torch

from sba_core.gates.spectrum import band_powers


def test_noise_has_a_power_of_one_in_every_band_and_a_smooth_picture_only_in_the_first():
    noise = band_powers(list(torch.randn(200, 4, 16, 16)), 4)
    assert noise.tolist() == pytest.approx([1] * 4, rel=0.1)
    flat = band_powers([torch.ones(4, 16, 24)], 4)
    assert flat[0] > 1 and flat[1:].max() < 1e-6
