"""Packs looks into a few large tensors on the device, one set for each shape of layer.

One product then mixes the bases of every layer in a bank, and looks whose ranks lie side by side
cost one pass together.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter import Layer, Look
from ..controls import Term
from ..formula import mix_bases
from ..sdxl import input_of
from .factors import Factors

# Looks share a pass through a block-diagonal M. Past this rank its zeros cost more than a second
# pass does.
MAX_JOINT_RANK = 128

Part = tuple[int, int]
"""A term's place in the stack, and its rank in one layer after padding."""


class Member(NamedTuple):
    """One gated look's part of a bank."""

    term: int  # its place in the stack
    ranks: slice  # of the bank's R
    bases: Tensor  # [L, K, r, r] or [L, K, r]
    gates: Tensor | None  # [L], the gate of each layer; None if they share one

    def by_layer(self, values: Tensor) -> Tensor:
        """From one value for each gate, to one for each layer or one for all."""
        return values if self.gates is None else values[self.gates]


class Bank:
    """L layers of one shape, which the same looks adapt. R is those looks' summed rank.

    down is A `[L, R, d_in]`, with a convolution's kernel flattened into `d_in`.
    up is B transposed `[L, R, d_out]`, times the strength.
    siblings holds the layers' names in order, grouped where they read the same tensor.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        parts: Sequence[Part],
        names: list[str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        by_input = defaultdict(list)
        for name in names:
            by_input[input_of(name)].append(name)
        self.siblings = list(by_input.values())
        names = [name for group in self.siblings for name in group]

        look = terms[parts[0][0]].look
        first = look.layers[names[0]]
        self.activation = look.activation
        self.kernel = first.down.shape[2:]
        self.members: list[Member] = []
        owners = [i for i, rank in parts for _ in range(rank)]
        self.owners = torch.tensor(owners, device=device)  # [R], the term of each direction
        size = len(names), len(owners)
        self.down = torch.zeros(*size, first.down[0].numel(), device=device, dtype=dtype)
        self.up = torch.zeros(*size, first.up.shape[0], device=device, dtype=dtype)
        for i, rank in parts:
            start = owners.index(i)
            self._fill(terms[i], i, slice(start, start + rank), names)

    def _fill(self, term: Term, place: int, ranks: slice, names: list[str]) -> None:
        """Copies one look in. Where a layer's rank is lower than the look's part, zeros remain."""
        look, device = term.look, self.down.device
        layers = [look.layers[name] for name in names]
        counts = torch.tensor([layer.rank for layer in layers])
        # One row for each direction of each layer, and its place among the bank's L · R.
        down = torch.cat([layer.down.flatten(1) for layer in layers]).to(device)
        up = torch.cat([layer.up.T for layer in layers]).to(device, self.up.dtype)
        layer_of, direction = (torch.arange(ranks.stop - ranks.start) < counts[:, None]).nonzero().T
        places = (layer_of * self.down.shape[1] + ranks.start + direction).to(device)

        scales = [term.scale(name) for name in names]
        if len(set(scales)) > 1:
            up *= torch.tensor(scales)[layer_of, None].to(device)
        elif scales[0] != 1:
            up *= scales[0]
        self.up.flatten(0, 1).index_copy_(0, places, up)
        self.down.flatten(0, 1).index_copy_(0, places, down.to(self.down.dtype))

        bases = torch.stack([_padded(layer, ranks.stop - ranks.start) for layer in layers])
        bases = bases.to(device)
        if not look.gated:
            self.down[:, ranks] = _times(bases[:, 0].float(), self.down[:, ranks])
            return
        gates = None
        if not look.gate.shared:
            order = {name: g for g, name in enumerate(look.layers)}
            gates = torch.tensor([order[name] for name in names], device=device)
        self.members.append(Member(place, ranks, bases.to(self.down.dtype), gates))

    def factors(
        self, alphas: dict[int, Tensor], gains: dict[int, Tensor], amounts: Tensor | None
    ) -> list[Factors]:
        """One for each group of siblings, for one call of the model.

        By term, alphas are `[G, rows, K]` and gains `[G, rows, 1]`. amounts are `[rows, terms]`,
        or None if they and the gains are all 1. A single row is folded into A and B.
        """
        down, up = self.down, self.up
        mix = self._mix(alphas)
        gain = None if amounts is None else self._gain(gains, amounts)
        if mix is not None and mix.shape[1] == 1:
            down, mix = _times(mix[:, 0], down), None
        if gain is not None and gain.shape[1] == 1:
            up, gain = up * gain.mT, None

        sizes = [len(group) for group in self.siblings]
        absent = [None] * len(sizes)
        columns = [absent if t is None else t.split(sizes) for t in (down, up, mix, gain)]
        return [Factors._make((*row, self.activation)) for row in zip(*columns, strict=True)]

    def _gain(self, gains: dict[int, Tensor], amounts: Tensor) -> Tensor:
        """Every layer's `amount · gain` for every row: `[L, rows, R]`."""
        gain = amounts[:, self.owners].repeat(len(self.down), 1, 1)
        for member in self.members:
            if member.term in gains:
                gain[..., member.ranks] *= member.by_layer(gains[member.term])
        return gain.to(self.up.dtype)

    def _mix(self, alphas: dict[int, Tensor]) -> Tensor | None:
        """Every layer's M for every row: `[L, rows, R, R]` or `[L, rows, R]`."""
        parts = []
        for member in self.members:
            alpha = member.by_layer(alphas[member.term])
            parts.append(mix_bases(alpha.to(member.bases.dtype), member.bases))
        if len(parts) <= 1:
            return parts[0] if parts else None
        if parts[0].ndim == 3:
            return torch.cat(parts, -1)
        rank = self.down.shape[1]
        mix = parts[0].new_zeros(*parts[0].shape[:2], rank, rank)
        for member, part in zip(self.members, parts, strict=True):
            mix[..., member.ranks, member.ranks] = part
        return mix


def pack(terms: Sequence[Term], device: torch.device, dtype: torch.dtype) -> list[Bank]:
    on_layer: dict[str, list[Part]] = defaultdict(list)
    for i, term in enumerate(terms):
        for name, rank in _few_ranks(term.look).items():
            on_layer[name].append((i, rank))
    alike = defaultdict(list)
    for name in sorted(on_layer):
        for parts in _passes(terms, name, on_layer[name]):
            layers = [terms[i].look.layers[name] for i, _ in parts]
            shape = layers[0].down.shape[1:], layers[0].up.shape[0]
            alike[tuple(parts), shape, tuple(layer.diagonal for layer in layers)].append(name)
    return [Bank(terms, parts, names, device, dtype) for (parts, *_), names in alike.items()]


def _few_ranks(look: Look) -> dict[str, int]:
    """Each layer's rank, raised to the look's largest that takes the same tile in the kernel.

    Uneven ranks would otherwise part siblings, and need a bank and a compiled kernel each.
    """
    ranks = {name: layer.rank for name, layer in look.layers.items()}
    tiles = {rank: max(15, rank - 1).bit_length() for rank in sorted(set(ranks.values()))}
    largest = {tile: rank for rank, tile in tiles.items()}
    return {name: largest[tiles[rank]] for name, rank in ranks.items()}


def _passes(terms: Sequence[Term], name: str, parts: list[Part]) -> list[list[Part]]:
    """Splits the looks on one layer into those that can be computed as one."""
    by_kind: dict[tuple[str, bool, bool], list[list[Part]]] = defaultdict(list)
    for i, rank in parts:
        look = terms[i].look
        dense = look.gated and not look.layers[name].diagonal
        passes = by_kind[look.activation, look.gated, dense]
        if not passes or (dense and rank + sum(r for _, r in passes[-1]) > MAX_JOINT_RANK):
            passes.append([])
        passes[-1].append((i, rank))
    return [one for passes in by_kind.values() for one in passes]


def _padded(layer: Layer, rank: int) -> Tensor:
    """The layer's bases at a higher rank, through zeros."""
    more = rank - layer.rank
    return F.pad(layer.bases, (0, more) * (layer.bases.ndim - 1)) if more else layer.bases


def _times(mix: Tensor, down: Tensor) -> Tensor:
    """`M A`, for M `[L, R, R]` or `[L, R]` and A `[L, R, d_in]`."""
    return mix[..., None] * down if mix.ndim == 2 else mix @ down.to(mix.dtype)
