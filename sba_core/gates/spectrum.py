"""A gate that starts with its bases lined up from coarse to fine, by the dataset's spectrum."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapter import Gate
from .fit import fit_gate


def band_powers(latents: list[Tensor], bands: int) -> Tensor:
    """Mean power in bands of spatial frequency, evenly spaced in its logarithm. Noise has 1."""
    powers = torch.zeros(bands)
    for latent in latents:
        power = torch.fft.fft2(latent.float(), norm="ortho").abs().square().mean(0)
        rows, columns = map(torch.fft.fftfreq, power.shape)
        octave = (torch.hypot(rows[:, None], columns) * min(power.shape)).clamp(min=1).log2()
        band = (octave / octave.max() * bands).long().clamp(max=bands - 1).flatten()
        counts = band.bincount(minlength=bands)
        means = band.bincount(power.flatten(), bands) / counts.clamp(min=1)
        # A band that holds no frequency takes the power of the one below it.
        powers += means[(torch.arange(bands) * (counts > 0)).cummax(0).values] / len(latents)
    return powers


def frequency_gate(gate: Gate, times: Tensor, alphas_cumprod: Tensor, powers: Tensor) -> Gate:
    """Gives each timestep to the band that is just rising above the noise.

    `times` `[T, d_t]` and `alphas_cumprod` `[T]` are for the same timesteps.
    """
    assert gate.projection is not None and gate.center is not None
    snr = (alphas_cumprod / (1 - alphas_cumprod))[:, None] * powers
    wanted = (-2 * snr.clamp(min=1e-12).log().abs()).softmax(1)
    width = times.shape[1]
    u = (times - gate.center[:width]) @ gate.projection[:, :width].T
    fitted = fit_gate(u, wanted, "softmax", 1e-3)
    return replace(gate, weight=fitted.weight, bias=fitted.bias)
