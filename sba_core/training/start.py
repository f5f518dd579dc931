"""The look that a run starts from."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapter import MAX_RANK, Gate, Layer, Look, fresh_layer, weight_shape
from ..data.examples import Examples
from ..errors import SBAError
from ..gates.spectrum import band_powers, frequency_gate
from ..gates.start import author_gate, projected_gate
from ..sdxl import select
from .adaptive_rank import starting_rank
from .host import Denoiser
from .settings import Settings

TURN = 0.4  # how far a new basis is turned from the identity
LORA_SPREAD = 0.3  # how far the bases that a LoRA is given lie from the identity


@torch.no_grad()
def starting_look(
    examples: Examples, denoiser: Denoiser, settings: Settings, start_from: Look | None = None
) -> Look:
    """A look that changes nothing yet, or one that does exactly what `start_from` does.

    A LoRA keeps its layers and is given bases and a gate. Any other look is taken as it is.
    """
    generator = torch.Generator().manual_seed(settings.seed)
    timesteps = torch.arange(0, 1000, 4)
    times = denoiser.embed_time(timesteps.to(denoiser.device)).float().cpu()
    pooled = examples.pooled(example.text for example in examples.with_distinct_texts(256))
    z_width = times.shape[1] + pooled.shape[1]

    if start_from is None:
        layers = _new_layers(denoiser, settings, generator)
    else:
        _check_trainable(start_from, denoiser, z_width)
        if not _is_lora(start_from):
            return start_from
        layers = _lora_layers(start_from, settings, generator)
    if settings.shared_bases:
        layers = _sharing_bases(layers)

    gate: Gate
    if settings.gate == "author":
        gate = author_gate(z_width, len(layers), settings.bases)
    else:
        gate = projected_gate(times, torch.cat([pooled, examples.dropped()]), settings.bases)
    if settings.gate == "frequency":
        latents = [examples.cache.latent(example.latent) for example in examples.train[:256]]
        levels = denoiser.alphas_cumprod[timesteps]
        gate = frequency_gate(gate, times, levels, band_powers(latents, settings.bases))

    if start_from is None:
        return Look(layers, gate, settings.activation)
    activation = settings.activation
    return replace(start_from, layers=layers, gate=gate, activation=activation, basis_names=())


def with_projection(start: Look, projection: Tensor) -> Look:
    """The look with a gate that reads as many components as a stopped run's `projection` gives.

    A new gate has one for each caption, up to a limit, and a release may count captions anew.
    """
    gate = start.gate
    if gate.projection is None or projection.shape[1:] != gate.projection.shape[1:]:
        return start
    if len(projection) == len(gate.projection):
        return start
    weight = torch.zeros(*gate.bias.shape, len(projection))
    return replace(start, gate=replace(gate, weight=weight, projection=projection.float()))


def new_layer(
    linear: Any, rank: int, bases: int, generator: torch.Generator, near: bool = True
) -> Layer:
    """`B = 0`, `S_1 = I` and the other bases orthogonal: if `near`, small turns away from I.

    An even mix of those is nearly the identity, where one of any orthogonal bases halves M.
    """
    d_out, d_in = weight_shape(linear)
    layer = fresh_layer(d_in, d_out, rank, bases, generator)
    if near:
        angles = torch.randn(bases - 1, rank, rank, generator=generator) * TURN / rank**0.5
        layer.bases[1:] = torch.matrix_exp(angles - angles.mT)
    return layer


def _new_layers(
    denoiser: Denoiser, settings: Settings, generator: torch.Generator
) -> dict[str, Layer]:
    rank = starting_rank(settings)
    near = settings.gate != "author"
    layers = {}
    for name in select(denoiser.linears, settings.targets.split("+")):
        layers[name] = new_layer(denoiser.linears[name], rank, settings.bases, generator, near)
    return layers


def _check_trainable(look: Look, denoiser: Denoiser, z_width: int) -> None:
    if not look.layers:
        raise SBAError(f"{look.name} has no layer of the UNet that SBA can train.")
    cause = look.misfit(denoiser.linears, z_width)
    if cause:
        raise SBAError(f"{look.name} was made for another model: {cause}.")


def _is_lora(look: Look) -> bool:
    return not look.gated and look.gate.weight is None and look.activation == "none"


def _lora_layers(lora: Look, settings: Settings, generator: torch.Generator) -> dict[str, Layer]:
    """`S_k = I + D_k` with `sum D_k = 0`: an even gate gives M = I, yet the bases can part."""
    paired = settings.activation == "silu"
    highest = max(layer.rank for layer in lora.layers.values()) * (2 if paired else 1)
    if highest > MAX_RANK:
        raise SBAError(f"{lora.name} would train at rank {highest}; the limit is {MAX_RANK}.")
    # The frequency gate starts uneven, so there only equal bases give M = I. It parts them itself.
    spread = 0 if settings.gate == "frequency" else LORA_SPREAD

    layers = {}
    for name, layer in lora.layers.items():
        down, up, basis = layer.down.float(), layer.up.float(), layer.bases[0].float()
        up = up * basis if layer.diagonal else up @ basis
        if paired:  # SiLU(h) − SiLU(−h) = h
            down, up = torch.cat([down, -down]), torch.cat([up, -up], 1)
        rank = len(down)
        offsets = torch.randn(settings.bases, rank, rank, generator=generator) * spread / rank**0.5
        layers[name] = Layer(down, up, torch.eye(rank) + offsets - offsets.mean(0))
    return layers


def _sharing_bases(layers: dict[str, Layer]) -> dict[str, Layer]:
    """Gives all layers of a rank the first one's bases."""
    firsts: dict[int, Tensor] = {}
    shared = {}
    for name, layer in layers.items():
        shared[name] = layer._replace(bases=firsts.setdefault(layer.rank, layer.bases))
    return shared
