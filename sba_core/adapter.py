"""An adapter as data: its looks, and each look's layers, gate, words and window."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor, nn

from .errors import SBAError, some_of
from .formula import Activation, Rule
from .metadata import TRIGGER
from .words import phrases

MAX_LOOKS = MAX_BASES = 16  # Either can be what the sliders are.
MAX_RANK = 1024
MAX_DIAGONAL_RANK = 4096

Linears = Mapping[str, Any]
"""A model's linear maps by name: its linear layers, quantised or not, and its convolutions."""


class Layer(NamedTuple):
    """One look's weights for one layer of the model."""

    down: Tensor  # A [r, d_in], or [r, d_in, height, width] on a convolution
    up: Tensor  # B [d_out, r]
    bases: Tensor  # S [K, r, r], or [K, r] if diagonal

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def diagonal(self) -> bool:
        return self.bases.ndim == 2


@dataclass(frozen=True, eq=False)
class Gate:
    """The linear map from `z = [t ‖ c]` to each basis's logit, in fp32.

    It holds G gates: one for all layers, or one for each layer, in the look's order.
    """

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
        # DirectML has no autocast, and refuses even the request to turn it off.
        casting = torch.is_autocast_enabled(z.device.type)
        with torch.autocast(z.device.type, enabled=False) if casting else nullcontext():
            u = z.float()
            if self.projection is not None and self.center is not None:
                u = (u - self.center) @ self.projection.T
            return einsum(self.weight, u, "g k u, rows u -> g rows k") + self.bias[:, None]

    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Gate":
        return replace(self, **{name: value.to(device) for name, value in self.tensors().items()})


@dataclass(frozen=True)
class Window:
    """A part of the schedule, from 0 at pure noise to 1 at the picture.

    It is fully on inside. Half of `fade` lies before the start, and half after the end.
    """

    start: float = 0.0
    end: float = 1.0
    fade: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.end <= 1:
            raise SBAError(
                f"start_percent is {self.start} and end_percent is {self.end}. "
                "They must be from 0 to 1, and in that order."
            )
        if not 0 <= self.fade <= 1:
            raise SBAError(f"fade is {self.fade}, not 0 to 1.")

    @property
    def whole(self) -> bool:
        return self.start == 0 and self.end == 1

    def at(self, progress: float) -> float:
        outside = max(self.start - progress, progress - self.end)
        if outside <= 0 or self.whole:
            return 1.0
        return max(0.0, 1 - 2 * outside / self.fade) if self.fade else 0.0


WHOLE = Window()


@dataclass(frozen=True, eq=False)
class HostPart:
    """What a LoRA has that only the host can apply, under its names in the LoRA's file."""

    tensors: dict[str, Tensor]
    model_strength: float = 1.0
    clip_strength: float = 1.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.model_strength + self.clip_strength):
            raise SBAError("A LoRA's strengths must be finite numbers.")


@dataclass(frozen=True, eq=False)
class Look:
    """One whole SBA, and when it acts. A LoRA is a look with one basis and no activation."""

    layers: dict[str, Layer]
    gate: Gate
    activation: Activation = "silu"
    name: str = "look"
    basis_names: tuple[str, ...] = ()
    words: str = ""  # that call it, with commas between alternatives; without any, it always acts
    window: Window = WHOLE
    host_part: HostPart | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # which stays with it in any file

    @property
    def num_bases(self) -> int:
        return self.gate.bias.shape[1]

    @property
    def gated(self) -> bool:
        """Whether its gate has a say. Under softmax a lone basis always has the whole share."""
        return self.num_bases > 1 or self.gate.rule == "independent"

    @property
    def basis_labels(self) -> tuple[str, ...]:
        if self.basis_names:
            return self.basis_names
        if self.num_bases == 1:
            return (self.name,)
        return tuple(f"basis {k + 1}" for k in range(self.num_bases))

    def tensors(self) -> list[Tensor]:
        """Those of its gate and its layers."""
        found = list(self.gate.tensors().values())
        for layer in self.layers.values():
            found += layer
        return found

    def misfit(self, linears: Linears, z_width: int) -> str | None:
        """Why it has no place in the model, or None if it has."""
        missing = self.layers.keys() - linears.keys()
        if missing:
            return f"this one has no layer {some_of(missing)}"
        for name, layer in self.layers.items():
            ours = (layer.up.shape[0], *layer.down.shape[1:])
            theirs = weight_shape(linears[name])
            if ours != theirs:
                return f"the sizes of {name} are {ours} in it and {theirs} here"
        if self.gate.z_width not in (None, z_width):
            return f"its gate reads {self.gate.z_width} values and this one gives {z_width}"
        return None


@dataclass(frozen=True, eq=False)
class Adapter:
    """What one file holds: 1 to 16 looks, whose updates add. It never changes once made."""

    looks: tuple[Look, ...]
    family: str = "sdxl"
    metadata: dict[str, str] = field(default_factory=dict)
    name: str = "the adapter"  # for messages

    def __post_init__(self) -> None:
        if not 1 <= len(self.looks) <= MAX_LOOKS:
            raise SBAError(f"An adapter holds 1 to {MAX_LOOKS} looks, not {len(self.looks)}.")

    @property
    def slider_names(self) -> tuple[str, ...]:
        """The sliders are its looks or, if it has only one, that look's bases."""
        if len(self.looks) == 1:
            return self.looks[0].basis_labels
        return tuple(look.name for look in self.looks)

    @property
    def trigger(self) -> str:
        """All its looks' words or, if none has any, those that its file advises for a prompt."""
        words = [phrase for look in self.looks for phrase in phrases(look.words)]
        return ", ".join(words) or self.metadata.get(TRIGGER, "")

    def tensors(self) -> list[Tensor]:
        return [tensor for look in self.looks for tensor in look.tensors()]

    def check_fits(self, family: str, linears: Linears, z_width: int) -> None:
        """Raises unless every layer of every look has its place in the model."""
        refusal = f"{self.name} was made for another model"
        if family != self.family:
            raise SBAError(f"{refusal}: its family is {self.family!r} and this one is {family!r}.")
        for look in self.looks:
            cause = look.misfit(linears, z_width)
            if cause:
                raise SBAError(f"{refusal}: {cause}.")


def linears_of(model: nn.Module) -> dict[str, Any]:
    """The model's `Linears`. Quantised layers are not `nn.Linear`, but have its sizes."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) or "in_features" in vars(module):
            found[name] = module
    return found


def weight_shape(linear: Any) -> tuple[int, ...]:
    """`(d_out, d_in)`, followed by a convolution's kernel. Its weight may be packed or absent."""
    linear = unwrapped(linear)
    if isinstance(linear, nn.Conv2d):
        return linear.out_channels, linear.in_channels, *linear.kernel_size
    return linear.out_features, linear.in_features


def unwrapped(linear: Any) -> Any:
    """The layer itself, where PEFT has put a wrapper in its place."""
    return linear._modules.get("base_layer", linear)


def fresh_layer(d_in: int, d_out: int, rank: int, bases: int, generator: torch.Generator) -> Layer:
    """`S_1 = I`, the other bases orthogonal, and `B = 0`, so that it starts as the base model."""
    down = torch.randn(rank, d_in, generator=generator) / d_in**0.5
    others = torch.linalg.qr(torch.randn(bases - 1, rank, rank, generator=generator)).Q
    return Layer(down, torch.zeros(d_out, rank), torch.cat([torch.eye(rank)[None], others]))
