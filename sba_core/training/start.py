"""The adapter that a run starts from."""

import torch

from ..adapter import MAX_RANK, Adapter, Layer, Look, fresh_layer
from ..data.examples import Examples
from ..errors import SBAError
from ..formula import Activation
from ..gates.spectrum import band_powers, frequency_gate
from ..gates.start import author_gate, projected_gate
from ..sdxl import select
from .adaptive_rank import GROWTH
from .host import Denoiser
from .settings import Settings


@torch.no_grad()
def starting_look(
    examples: Examples, denoiser: Denoiser, settings: Settings, lora: Look | None = None
) -> Look:
    """Fresh, or equal to `lora`: an imported LoRA, whose ranks and layers it then keeps."""
    generator = torch.Generator().manual_seed(settings.seed)
    count, linears = settings.bases, denoiser.linears
    timesteps = torch.arange(0, 1000, 4)
    times = denoiser.embed_time(timesteps.to(denoiser.device)).float().cpu()
    pooled = examples.pooled(example.text for example in examples.some(256))
    z_width = times.shape[1] + pooled.shape[1]

    if lora is None:
        rank = settings.rank * (GROWTH if settings.adaptive_rank else 1)
        names = select(linears, settings.targets.split("+"))
        sizes = {name: (linears[name].in_features, linears[name].out_features) for name in names}
        layers = {name: fresh_layer(*sizes[name], rank, count, generator) for name in names}
    elif settings.adaptive_rank:
        raise SBAError(f"adaptive_rank can't start from {lora.name}, whose ranks are set.")
    else:
        Adapter((lora,), name=lora.name).check_fits("sdxl", linears, z_width)
        spread = 0.3
        layers = {
            name: _from_lora(layer, count, settings.activation, spread, generator)
            for name, layer in lora.layers.items()
        }
        if (rank := max(layer.rank for layer in layers.values())) > MAX_RANK:
            raise SBAError(f"{lora.name} would train at rank {rank}; the limit is {MAX_RANK}.")

    if settings.gate == "author":
        gate = author_gate(z_width, len(layers), count)
    else:
        gate = projected_gate(times, torch.cat([pooled, examples.dropped()]), count)
        if settings.gate == "frequency":
            latents = [examples.cache.latent(example.latent) for example in examples.train[:256]]
            levels = denoiser.alphas_cumprod[timesteps]
            gate = frequency_gate(gate, times, levels, band_powers(latents, count))
    return Look(layers, gate, settings.activation, host_part=lora.host_part if lora else None)


def _from_lora(
    lora: Layer, count: int, activation: Activation, spread: float, generator: torch.Generator
) -> Layer:
    """`S_k = I + D_k` with `sum D_k = 0`: an even gate gives M = I, yet the bases can part."""
    down, up = lora.down.float(), lora.up.float() * lora.bases[0].float()
    if activation == "silu":  # SiLU(h) − SiLU(−h) = h
        down, up = torch.cat([down, -down]), torch.cat([up, -up], 1)
    rank = len(down)
    offsets = torch.randn(count, rank, rank, generator=generator) * spread / rank**0.5
    return Layer(down, up, torch.eye(rank) + offsets - offsets.mean(0))
