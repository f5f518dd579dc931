"""An adapter as data: its layers, its gate and what is known about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor, nn

from .errors import SBAError, some_of
from .formula import Activation, Rule

MAX_BASES = 16
MAX_RANK = 1024
MAX_DIAGONAL_RANK = 4096

Linears = Mapping[str, Any]
"""A model's linear layers by name. Quantised ones are not `nn.Linear`, but have its sizes."""


class Layer(NamedTuple):
    down: Tensor  # A [r, d_in]
    up: Tensor  # B [d_out, r]
    bases: Tensor  # S [K, r, r], or [K, r] if diagonal

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def diagonal(self) -> bool:
        return self.bases.ndim == 2


@dataclass(frozen=True, eq=False)
class Gate:
    """G gates over K bases, in fp32. G is 1, or the number of layers, in the adapter's order."""

    bias: Tensor  # [G, K]
    weight: Tensor | None = None  # [G, K, d_u]; without it the logits are the bias
    projection: Tensor | None = None  # P [d_u, d_z]; without it u = z
    center: Tensor | None = None  # mu [d_z]
    rule: Rule = "softmax"

    @property
    def shared(self) -> bool:
        return len(self.bias) == 1

    @property
    def z_width(self) -> int | None:
        """How many values of `z` it reads, or None if it reads none."""
        first = self.weight if self.projection is None else self.projection
        return None if first is None else first.shape[-1]

    def logits(self, z: Tensor) -> Tensor:
        """`[G, rows, K]`, from z `[rows, d_z]`."""
        if self.weight is None:
            return self.bias[:, None].expand(-1, len(z), -1)
        with torch.autocast(z.device.type, enabled=False):
            u = z.float()
            if self.projection is not None and self.center is not None:
                u = (u - self.center) @ self.projection.T
            return einsum(self.weight, u, "g k u, rows u -> g rows k") + self.bias[:, None]

    def to(self, device: torch.device) -> "Gate":
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Adapter:
    """Never changed once made, so it can be shared, and cached by identity."""

    layers: dict[str, Layer]
    gate: Gate
    activation: Activation = "silu"
    family: str = "sdxl"
    basis_names: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    name: str = "the adapter"  # for messages

    @property
    def num_bases(self) -> int:
        return self.gate.bias.shape[1]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.basis_names or tuple(f"basis {k + 1}" for k in range(self.num_bases))

    def tensors(self) -> list[Tensor]:
        gate = [value for value in vars(self.gate).values() if isinstance(value, Tensor)]
        return [*gate, *(tensor for layer in self.layers.values() for tensor in layer)]

    def check_fits(self, family: str, linears: Linears, z_width: int) -> None:
        """Raises unless every part of the adapter has its place in the model."""
        misfit = f"{self.name} was made for another model"
        if family != self.family:
            raise SBAError(f"{misfit}: its family is {self.family!r} and this one is {family!r}.")
        if missing := self.layers.keys() - linears.keys():
            raise SBAError(f"{misfit}: this one has no layer {some_of(missing)}.")
        for name, layer in self.layers.items():
            ours = layer.down.shape[1], len(layer.up)
            theirs = linears[name].in_features, linears[name].out_features
            if ours != theirs:
                raise SBAError(f"{misfit}: the sizes of {name} are {ours} in it and {theirs} here.")
        if self.gate.z_width not in (None, z_width):
            raise SBAError(
                f"{misfit}: its gate reads {self.gate.z_width} values and this one gives {z_width}."
            )


def linears_of(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if hasattr(m, "in_features")}


def fresh_layer(d_in: int, d_out: int, rank: int, bases: int, generator: torch.Generator) -> Layer:
    """`S_1 = I`, the other bases orthogonal, and `B = 0`, so that it starts as the base model."""
    down = torch.randn(rank, d_in, generator=generator) / d_in**0.5
    others = torch.linalg.qr(torch.randn(bases - 1, rank, rank, generator=generator)).Q
    return Layer(down, torch.zeros(d_out, rank), torch.cat([torch.eye(rank)[None], others]))
