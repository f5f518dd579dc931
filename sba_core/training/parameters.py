"""A look while it trains: fp32 values in two flat tensors, one for each learning rate."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from ..adapter import Gate, Layer, Linears, Look
from ..formula import hidden, mix_bases, shares
from ..sampling.attach import Forward, swapped


def bases_pace(rank: int) -> float:
    """How much faster than A and B the bases learn, by being held divided by this.

    At a low rank their entries are few and large, and at the others' rate would hardly move.
    """
    return min(8, max(1, 32 / rank))


class Parameters:
    """Flat tensors make the cast, the clipping and the optimiser a few launches, not thousands."""

    def __init__(
        self,
        start: Look,
        device: torch.device,
        shared_bases: bool = False,
        paced: bool = True,
    ) -> None:
        self.start, self.fixed_gate = start, start.gate.to(device)
        assert start.gate.weight is not None
        self.names = sorted(start.layers, key=lambda name: start.layers[name].rank)
        layers = [start.layers[name] for name in self.names]
        banks = [
            torch.stack([layer.bases for layer in alike])
            for _, alike in groupby(layers, lambda layer: layer.rank)
        ]
        sizes = [len(bank) for bank in banks]
        self.paces = [bases_pace(bank.shape[-1]) if paced else 1 for bank in banks]
        banks = [bank / pace for bank, pace in zip(banks, self.paces, strict=True)]
        if shared_bases:
            banks = [bank[:1] for bank in banks]
        parts = [*(layer.down for layer in layers), *(layer.up for layer in layers), *banks]
        self.shapes = [part.shape for part in parts]
        self.weights = nn.Parameter(torch.cat([p.float().flatten() for p in parts]).to(device))
        gate = torch.cat([start.gate.weight, start.gate.bias[..., None]], -1)
        self.gate = nn.Parameter(gate.to(device))
        order = {name: g for g, name in enumerate(start.layers)}
        gates = torch.tensor([order[name] for name in self.names], device=device)
        self.gates_of_banks = gates.split(sizes)

    def unpack(self, flat: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Views: each layer's A, each layer's B, and the bases of all layers of each rank."""
        pieces = flat.split([shape.numel() for shape in self.shapes])
        parts = [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]
        n = len(self.names)
        return parts[:n], parts[n : 2 * n], parts[2 * n :]

    def live_gate(self) -> Gate:
        return replace(self.fixed_gate, weight=self.gate[..., :-1], bias=self.gate[..., -1])

    def attached(
        self, linears: Linears, z: Tensor, dtype: torch.dtype
    ) -> AbstractContextManager[None]:
        """Adapts the model for the gate inputs `z`. Keep it open through the backward pass."""
        alpha = shares(self.live_gate().logits(z), "softmax").to(dtype)
        downs, ups, banks = self.unpack(self.weights.to(dtype))
        if self.start.num_bases == 1:  # A lone basis adds nothing to A. Left at I, it is a LoRA.
            banks = [bank.detach() for bank in banks]
        mixes = self._by_layer(
            mix_bases(alpha if len(alpha) == 1 else alpha[gates], bank * pace)
            for bank, pace, gates in zip(banks, self.paces, self.gates_of_banks, strict=True)
        )

        def forward(inner: Forward, down: Tensor, mix: Tensor, up: Tensor, x: Tensor) -> Tensor:
            y, h = inner(x), hidden(x, down, mix, self.start.activation)
            return torch.addmm(y.flatten(0, -2), h.flatten(0, 1), up.T).view(y.shape)

        def forwards() -> Iterator[tuple[nn.Module, Forward]]:
            for name, *tensors in zip(self.names, downs, mixes, ups, strict=True):
                yield linears[name], partial(forward, linears[name].forward, *tensors)

        return swapped(forwards())

    def _by_layer(self, banks: Iterable[Tensor]) -> list[Tensor]:
        """A bank of one serves all its layers."""
        return [
            one
            for bank, gates in zip(banks, self.gates_of_banks, strict=True)
            for one in bank.expand(len(gates), *bank.shape[1:]).unbind()
        ]

    @torch.no_grad()
    def look(self) -> Look:
        """A copy of the present values, on the CPU."""
        downs, ups, banks = self.unpack(self.weights.to("cpu", copy=True))
        bases = self._by_layer(map(torch.mul, banks, self.paces))
        layers = dict(zip(self.names, map(Layer, downs, ups, bases), strict=True))
        values = self.gate.to("cpu", copy=True)
        gate = replace(self.start.gate, weight=values[..., :-1], bias=values[..., -1])
        return replace(self.start, layers={n: layers[n] for n in self.start.layers}, gate=gate)
