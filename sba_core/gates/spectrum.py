"""A gate that starts with its bases lined up from coarse to fine, by the dataset's spectrum."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter import Gate

WEIGHT_DECAY = 1e-3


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
    weight, bias = _fitted(u, wanted)
    return replace(gate, weight=weight[None], bias=bias[None])


def _fitted(u: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The weight `[K, d_u]` and bias `[K]` whose softmax on u `[T, d_u]` is nearest `wanted`."""
    with torch.inference_mode(False), torch.enable_grad():
        u, wanted = u.double().clone(), wanted.double().clone()
        center = u.mean(0)
        spread = (u - center).norm(dim=1).square().mean().sqrt().clamp(min=1e-6)
        u = (u - center) / spread
        weight = u.new_zeros(wanted.shape[1], u.shape[1], requires_grad=True)
        bias = u.new_zeros(wanted.shape[1], requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            misfit = F.cross_entropy(F.linear(u, weight, bias), wanted)
            loss = misfit + WEIGHT_DECAY * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        unscaled = weight.detach() / spread
        return unscaled.float(), (bias.detach() - unscaled @ center).float()
