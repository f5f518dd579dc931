"""Adapters and their controls, made ready for one model on one device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..adapter import Adapter, Linears
from ..controls import Controls
from ..errors import SBAError
from ..formula import Activation, mix_bases, shares, update
from .attach import Forward, swapped
from .banks import Bank, Member, pack
from .in_place import add_updates

RowMap = Callable[[str, int], Tensor | None]
"""For a layer that sees another number of rows than the call has: each one's row in the call."""


class Stack:
    """Any number of adapters whose updates add up. Each reads the layer's own input."""

    @torch.inference_mode(False)  # so that a model can also be trained with adapters on it
    def __init__(
        self,
        applied: Sequence[tuple[Adapter, Controls]],
        linears: Linears,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        adapters, controls = zip(*applied, strict=True)
        self.gates = [adapter.gate.to(device) for adapter in adapters]
        self.sliders = [torch.tensor(c.weights(a)).float().to(device) for a, c in applied]
        self.controls = [c.to(device) for c in controls]
        self.banks = [_DeviceBank(b, controls, linears, device) for b in pack(adapters, dtype)]

    @contextmanager
    def acting(
        self, z: Tensor, on: Sequence[bool] | None = None, row_map: RowMap = lambda *_: None
    ) -> Iterator[list[Tensor]]:
        """Adapts the model for one call, whose rows have the gate inputs `z` `[rows, d_z]`.

        `on` mutes some of the adapters. Yields each one's logits.
        """
        logits, alphas = [], []
        for i, (gate, controls) in enumerate(zip(self.gates, self.controls, strict=True)):
            logits.append(gate.logits(controls.gate_input(z)))
            alpha = shares(logits[i], gate.rule, self.sliders[i], controls.gate_override)
            alphas.append(alpha if on is None or on[i] else 0 * alpha)
        forwards = (pair for bank in self.banks for pair in bank.forwards(alphas, row_map))
        with swapped(forwards), torch.cuda.device_of(z):  # Triton launches on the current device.
            yield logits


class _Siblings(NamedTuple):
    """Up to three layers that, unless a patch steps in, read the very same tensor."""

    names: list[str]
    modules: list[nn.Module]
    down: Tensor  # [P, R, d_in]
    up: Tensor  # [P, R, d_out], times the strength
    activation: Activation
    parted: set[int]  # those that were once handed another tensor than the first


class _DeviceBank:
    def __init__(
        self, bank: Bank, controls: Sequence[Controls], linears: Linears, device: torch.device
    ) -> None:
        scale = torch.empty(*bank.up.shape[:2], 1)
        for member in bank.members:
            scales = [controls[member.adapter].scale(n) for names in bank.siblings for n in names]
            scale[:, member.ranks] = torch.tensor(scales).view(-1, 1, 1)
        scaled = bool((scale != 1).any())
        up = bank.up.to(device, copy=scaled)
        if scaled:
            up.mul_(scale.to(device))
        self.sizes = [len(names) for names in bank.siblings]
        downs, ups = bank.down.to(device).split(self.sizes), up.split(self.sizes)
        self.groups = [
            _Siblings(names, [linears[name] for name in names], down, up, bank.activation, set())
            for names, down, up in zip(bank.siblings, downs, ups, strict=True)
        ]
        self.members = [
            Member(i, ranks, bases.to(device), None if gates is None else gates.to(device))
            for i, ranks, bases, gates in bank.members
        ]

    def mix(self, alphas: list[Tensor]) -> Tensor:
        """Every layer's M for every row: `[L, rows, R, R]` or `[L, rows, R]`."""
        parts = [
            mix_bases((alphas[i] if gates is None else alphas[i][gates]).to(bases.dtype), bases)
            for i, _, bases, gates in self.members
        ]
        if len(parts) == 1:
            return parts[0]
        if parts[0].ndim == 3:
            return torch.cat(parts, -1)
        rank = self.members[-1].ranks.stop
        mix = parts[0].new_zeros(*parts[0].shape[:2], rank, rank)
        for member, part in zip(self.members, parts, strict=True):
            mix[..., member.ranks, member.ranks] = part
        return mix

    def forwards(
        self, alphas: list[Tensor], row_map: RowMap
    ) -> Iterator[tuple[nn.Module, Forward]]:
        for group, mix in zip(self.groups, self.mix(alphas).split(self.sizes), strict=True):
            call = _Call(group, mix, row_map)
            for i, module in enumerate(group.modules):
                yield module, call.forward_of(i)


class _Call:
    """One group of siblings during one call of the model.

    The first to be called runs the others too, so that one pass serves them all. They hand out
    that result if they are given the same tensor, and otherwise work alone from then on.
    """

    def __init__(self, group: _Siblings, mix: Tensor, row_map: RowMap) -> None:
        self.group, self.mix, self.row_map = group, mix, row_map
        self.inner = [module.forward for module in group.modules]
        self.ready: dict[int, tuple[Tensor, Tensor]] = {}

    def forward_of(self, i: int) -> Forward:
        # Dynamo knows a closure by its code. A partial it knows by identity, and would recompile.
        return lambda *args, **kwargs: self.forward(i, *args, **kwargs)

    def forward(self, i: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        group = self.group
        if (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or torch.is_autocast_enabled(x.device.type)
            or x.dtype != group.down.dtype
        ):
            y = self.inner[i](x, *args, **kwargs)
            down, up, mix = group.down[i], group.up[i].T, self.mix_for(x)[i]
            return y + update(x.to(down.dtype), down, mix, up, group.activation).to(y.dtype)

        if i in self.ready:
            seen, y = self.ready.pop(i)
            if seen is x and not args and not kwargs:
                return y
            group.parted.add(i)
        down, mix, up = group.down, self.mix_for(x), group.up
        ys = [self.inner[i](x, *args, **kwargs)]
        if i == 0 and not group.parted:
            ys += [forward(x) for forward in self.inner[1:]]
        else:
            down, mix, up = down[i : i + 1], mix[i : i + 1], up[i : i + 1]
        ys = add_updates(x, ys, down, mix, up, group.activation)
        for j in range(1, len(ys)):
            self.ready[j] = x, ys[j]
        return ys[0]

    def mix_for(self, x: Tensor) -> Tensor:
        rows = self.mix.shape[1]
        if x.shape[0] == rows:
            return self.mix
        name = self.group.names[0]
        if (index := self.row_map(name, x.shape[0])) is None:
            raise SBAError(
                f"{name} was given {x.shape[0]} rows in a call of {rows}, so SBA can't tell which "
                "prompt each belongs to. Remove the patch that changes the batch inside the model."
            )
        return self.mix[:, index]
