"""What a user sets when applying an adapter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .adapter import Adapter
from .errors import SBAError
from .sdxl import block_of

MAX_SLIDER = 4.0


@dataclass(frozen=True, eq=False)
class Controls:
    strength: float = 1.0
    gate_override: float = 0.0
    sliders: Sequence[float] = ()  # Missing ones are 1; those past the adapter's K are ignored.
    block_weights: Mapping[str, float] = field(default_factory=dict)  # by `targets.block_of`
    gate_prompt: Tensor | None = None  # pooled text [d_c] that every row's gate reads, if given

    def weights(self, adapter: Adapter) -> list[float]:
        return [*self.sliders, *[1.0] * adapter.num_bases][: adapter.num_bases]

    def scale(self, layer: str) -> float:
        return self.strength * self.block_weights.get(block_of(layer), 1.0)

    def gate_input(self, z: Tensor) -> Tensor:
        if self.gate_prompt is None:
            return z
        z = z.clone()
        z[:, -len(self.gate_prompt) :] = self.gate_prompt
        return z

    def to(self, device: torch.device) -> "Controls":
        return (
            self
            if self.gate_prompt is None
            else replace(self, gate_prompt=self.gate_prompt.to(device))
        )

    def is_silent(self, adapter: Adapter) -> bool:
        return self.strength == 0 or not any(self.weights(adapter))

    def check(self, adapter: Adapter) -> None:
        weights = self.weights(adapter)
        if not all(map(math.isfinite, [self.strength, *self.block_weights.values()])):
            raise SBAError(f"{adapter.name}: strength and block weights must be finite numbers.")
        if not 0 <= self.gate_override <= 1:
            raise SBAError(f"{adapter.name}: gate_override is {self.gate_override}, not 0 to 1.")
        if not all(0 <= w <= MAX_SLIDER for w in weights):
            raise SBAError(f"{adapter.name}: the sliders are {weights}, not 0 to {MAX_SLIDER:g}.")
        if adapter.gate.rule == "softmax" and not any(weights) and self.strength != 0:
            raise SBAError(
                f"{adapter.name}: all {adapter.num_bases} basis sliders are at 0. They are "
                "relative, so raise one; to turn the adapter off, set strength to 0."
            )


def solo(basis: int, adapter: Adapter) -> list[float]:
    return [float(k == basis) for k in range(adapter.num_bases)]
