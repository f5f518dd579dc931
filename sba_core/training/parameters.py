"""A look while it trains: all its values in one flat fp32 tensor."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..adapter import Gate, Layer, Linears, Look, unwrapped
from ..formula import hidden, mix_bases, shares
from ..sampling.attach import Forward, swapped

Kind = Literal["factors", "bases", "gate"]


class Parameters:
    """A look's trainable values, laid out so that a step takes a few launches, not thousands.

    `values` is flat, and `split` cuts it, or any tensor like it, into these parts:

    - factors `[n, r, width]`: every A and every transposed B that has this shape;
    - bases `[L, K, r, r]` or `[L, K, r]`: those of all layers of one rank. L is 1 if they share;
    - last, the gate `[G, K, d_u + 1]`: its weight beside its bias.
    """

    def __init__(self, start: Look, device: torch.device, shared_bases: bool = False) -> None:
        self.start = start
        self.start_gate = start.gate.to(device)
        self.gate_learns = _learns(start.gate)
        self.shared_bases = shared_bases and _same_bases(start)

        factors = defaultdict(list)  # (layer's name, which factor), by shape
        alike = defaultdict(list)  # layers' names, by the shape of their bases
        for name, layer in start.layers.items():
            factors[layer.down.flatten(1).shape].append((name, "down"))
            factors[layer.up.T.shape].append((name, "up"))
            alike[layer.bases.shape].append(name)
        self.factor_groups = list(factors.values())
        self.bases_groups = list(alike.values())

        self.shapes = [torch.Size([len(group), *shape]) for shape, group in factors.items()]
        for shape, names in alike.items():
            self.shapes.append(torch.Size([1 if self.shared_bases else len(names), *shape]))
        gate = _gate_matrix(start.gate)
        self.shapes.append(gate.shape)
        self.kinds: list[Kind] = ["factors"] * len(factors)
        self.kinds += ["bases"] * len(alike)
        self.kinds.append("gate")

        values = torch.empty(sum(shape.numel() for shape in self.shapes))
        self.fill(values, start.layers, gate)
        self.values = values.to(device).requires_grad_()

        places = {name: place for place, name in enumerate(start.layers)}
        self.gate_indices = []  # for each group of bases, where the layers have a gate each
        for names in self.bases_groups:
            self.gate_indices.append(torch.tensor([places[n] for n in names], device=device))

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of the parts of `flat`, in the order of `kinds`."""
        pieces = flat.split([shape.numel() for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def layers(self, flat: Tensor) -> dict[str, Layer]:
        """Views of `flat` as the look's layers."""
        parts = self.split(flat)
        factors = self._factors(parts)
        bases = self._by_layer(self._bases(parts))
        layers = {}
        for name, layer in self.start.layers.items():
            down = factors[name, "down"].view(layer.down.shape)
            layers[name] = Layer(down, factors[name, "up"].T, bases[name])
        return layers

    def fill(self, flat: Tensor, layers: dict[str, Layer], gate: Tensor) -> None:
        """Writes `layers`, which may be only some, and the gate's matrix into `flat`."""
        places = self.layers(flat)
        for name, layer in layers.items():
            for place, tensor in zip(places[name], layer, strict=True):
                place.copy_(tensor.view_as(place))
        place = self.split(flat)[-1]
        place.copy_(gate.view_as(place))

    @torch.no_grad()
    def look(self) -> Look:
        """A copy of the present values, on the CPU."""
        flat = self.values.to("cpu", copy=True)
        gate = self._gate(self.start.gate, self.split(flat)[-1].clone())
        return replace(self.start, layers=self.layers(flat), gate=gate)

    def logits(self, z: Tensor) -> Tensor:
        """The gate's `[G, rows, K]` for z `[rows, d_z]`, with their gradient."""
        return self._gate(self.start_gate, self.split(self.values)[-1]).logits(z)

    def adapted(
        self, linears: Linears, z: Tensor, dtype: torch.dtype
    ) -> AbstractContextManager[None]:
        """Adapts the model for rows whose gate inputs are z `[rows, d_z]`.

        Keep it open through the backward pass, in which checkpointed blocks run again.
        """
        *parts, gate_matrix = self.split(self.values)
        gate = self._gate(self.start_gate, gate_matrix)
        alpha = shares(gate.logits(z), gate.rule).to(dtype)
        parts = [part.to(dtype) for part in parts]

        group_mixes = []
        for bases, gates in zip(self._bases(parts), self.gate_indices, strict=True):
            if self.start.num_bases == 1:  # A lone basis adds nothing to A. Fixed, it is a LoRA.
                bases = bases.detach()
            group_mixes.append(mix_bases(alpha if gate.shared else alpha[gates], bases))

        factors = self._factors(parts)
        forwards = []
        for name, mix in self._by_layer(group_mixes).items():
            module = linears[name]
            tensors = factors[name, "down"], mix, factors[name, "up"]
            if self.start.layers[name].down.ndim == 2:
                forward = partial(self._linear, module.forward, *tensors)
            else:
                forward = partial(self._convolution, unwrapped(module), module.forward, *tensors)
            forwards.append((module, forward))
        return swapped(forwards)

    def state(self) -> dict[str, Tensor]:
        """What `restore` needs. Another machine may give the gate's components other signs."""
        state = {"values": self.values.detach()}
        gate = self.start.gate
        if gate.projection is not None and gate.center is not None:
            state |= {"projection": gate.projection, "center": gate.center}
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        self.values.copy_(state["values"])
        if self.start.gate.projection is not None:
            gate = replace(self.start.gate, projection=state["projection"], center=state["center"])
            self.start = replace(self.start, gate=gate)
            self.start_gate = gate.to(self.values.device)

    def _linear(self, inner: Forward, down: Tensor, mix: Tensor, up: Tensor, x: Tensor) -> Tensor:
        y = inner(x)
        h = hidden(x, down, mix, self.start.activation)
        return torch.addmm(y.flatten(0, -2), h.flatten(0, 1), up).view(y.shape)

    def _convolution(
        self, layer: Any, inner: Forward, down: Tensor, mix: Tensor, up: Tensor, x: Tensor
    ) -> Tensor:
        """A has the layer's kernel, stride and padding. The rest works on each pixel."""
        y = inner(x)
        kernel = down.unflatten(1, (-1, *layer.kernel_size))
        pixels = nn.Conv2d._conv_forward(layer, x, kernel, None).flatten(2).mT
        identity = torch.eye(len(down), dtype=x.dtype, device=x.device)
        h = hidden(pixels, identity, mix, self.start.activation)
        return y + (h @ up).mT.reshape(y.shape)

    def _gate(self, start: Gate, matrix: Tensor) -> Gate:
        if not self.gate_learns:
            return start
        return replace(start, weight=matrix[..., :-1], bias=matrix[..., -1])

    def _factors(self, parts: Sequence[Tensor]) -> dict[tuple[str, str], Tensor]:
        """Each `[r, width]`, by its layer's name and "down" or "up"."""
        factors: dict[tuple[str, str], Tensor] = {}
        for group, part in zip(self.factor_groups, parts, strict=False):
            factors.update(zip(group, part.unbind(), strict=True))
        return factors

    def _bases(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        first = len(self.factor_groups)
        return parts[first : first + len(self.bases_groups)]

    def _by_layer(self, groups: Sequence[Tensor]) -> dict[str, Tensor]:
        """Hands out one tensor `[L or 1, ...]` for each group of bases to the group's layers."""
        by_layer: dict[str, Tensor] = {}
        for names, group in zip(self.bases_groups, groups, strict=True):
            each = group.expand(len(names), *group.shape[1:]).unbind()
            by_layer.update(zip(names, each, strict=True))
        return by_layer


def _learns(gate: Gate) -> bool:
    """False for the gates that version 1 fitted to words, which training would make forget them."""
    fitted = gate.rule == "independent" or (gate.shared and gate.projection is None)
    return gate.weight is not None and not fitted


def _gate_matrix(gate: Gate) -> Tensor:
    bias = gate.bias[..., None]
    return bias if gate.weight is None else torch.cat([gate.weight, bias], -1)


def _same_bases(look: Look) -> bool:
    """Whether the layers of each rank can share their bases, and the look stay what it is."""
    firsts: dict[torch.Size, Tensor] = {}
    for layer in look.layers.values():
        first = firsts.setdefault(layer.bases.shape, layer.bases)
        if not torch.equal(layer.bases, first):
            return False
    return True
