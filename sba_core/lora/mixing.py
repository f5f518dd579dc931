"""LoRAs as looks, exactly: one diagonal basis each, and no activation."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..adapter import WHOLE, Adapter, Gate, HostPart, Layer, Look, Window
from ..file_format import MAX_LABEL
from .reading import Lora


def as_look(lora: Lora, strength: float = 1, words: str = "", window: Window = WHOLE) -> Look:
    layers = {}
    for name, (down, up, scale) in sorted(lora.layers.items()):
        bases = torch.full((1, len(down)), scale * strength)
        layers[name] = Layer(_usual(down), _usual(up), bases)
    host_part = HostPart(lora.remainder, strength, strength) if lora.remainder else None
    name = Path(lora.name).stem[: MAX_LABEL - 3]
    return Look(layers, Gate(torch.zeros(1, 1)), "none", name, (), words, window, host_part)


def mix_loras(loras: Sequence[Lora], strengths: Sequence[float]) -> Adapter:
    looks = map(as_look, loras, strengths)
    return Adapter(tuple(looks), name=" + ".join(lora.name for lora in loras))


def _usual(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.float()
