"""A full-size model that is run up to its first step, and full-size LoRAs for it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Linears, weight_shape
from sba_core.lora.pieces import ALPHA, DOWN, UP, as_tensors
from sba_core.sdxl import select
from sba_core.storage import write_tensors
from scripts.in_process import Comfy

from .measuring import CUDA, cpu_ms, wall_ms
from .models import weightless_model

clock_ms = wall_ms if CUDA else cpu_ms  # Other programs may share a CPU.


class _FirstStep(Exception):
    """The UNet is about to run."""


def stopping_model() -> Any:
    """A MODEL whose weights were never written, so they take no RAM until something is merged."""

    def stop(*_: Any, **__: Any) -> None:
        raise _FirstStep

    patcher = weightless_model()
    patcher.model.diffusion_model.to_empty(device="cpu")
    patcher.add_wrapper_with_key("diffusion_model", "stop", stop)
    return patcher


def to_first_step(comfy: Comfy, model: Any, clip: Any, prompt: str = "a red heart") -> None:
    """Encodes the prompts, and runs KSampler on a `stopping_model`."""
    positive, negative = (comfy.CLIPTextEncode(clip=clip, text=text)[0] for text in (prompt, ""))
    (latent,) = comfy.EmptyLatentImage(width=64, height=64)
    with suppress(_FirstStep):
        comfy.KSampler(model=model, positive=positive, negative=negative, latent_image=latent)


def write_lora(path: Path, linears: Linears, rank: int, convolutions: bool = False) -> Path:
    """As kohya's trainer writes one: fp16, on attention and feed-forward layers or on them all."""
    layers = {}
    for name in linears if convolutions else select(linears, ["attention", "feed_forward"]):
        d_out, *d_in = weight_shape(linears[name])
        up = torch.randn(d_out, rank, *[1] * len(d_in[1:])) / 100
        down = torch.randn(rank, *d_in) / 100
        layers[name] = {DOWN: down.half(), UP: up.half(), ALPHA: torch.tensor(rank / 2).half()}
    write_tensors(path, as_tensors(layers), {})
    return path
