"""Packs looks into a few large tensors on the device, one set for each shape of layer.

One product then mixes the bases of every layer in a bank, and looks whose ranks lie side by side
cost one pass together.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter import Layer, Look
from ..controls import Term
from ..formula import mix_bases
from ..sdxl import PROMPT, input_of
from .factors import Factors

# Looks share a pass through a block-diagonal M. Past this rank its zeros cost more than a second
# pass does.
MAX_JOINT_RANK = 128
LAYERS_AT_ONCE = 32  # in one copy to the device: few copies, and little RAM for each


class Occupant(NamedTuple):
    """One look on one layer."""

    term: int  # its place in the stack
    rank: int  # after padding
    diagonal: bool


class Member(NamedTuple):
    """One gated look in a bank."""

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
        occupants: Sequence[Occupant],
        names: list[str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        by_input = defaultdict(list)
        for name in names:
            by_input[input_of(name)].append(name)
        self.siblings = list(by_input.values())
        names = list(chain.from_iterable(self.siblings))
        owners: list[int] = []
        for occupant in occupants:
            owners += [occupant.term] * occupant.rank
        self.owners = torch.tensor(owners, device=device)  # [R], the term of each direction
        # The prompt has far fewer tokens than A has columns, so M costs less on it than on A.
        self.folds_mix = list(by_input) != [PROMPT]

        look = terms[occupants[0].term].look
        self.activation = look.activation
        first = look.layers[names[0]]
        self.kernel = first.down.shape[2:]

        size = len(names), len(owners)
        self.down = torch.empty(*size, first.down[0].numel(), device=device, dtype=dtype)
        self.up = torch.empty(*size, len(first.up), device=device, dtype=dtype)
        self.members: list[Member] = []
        start = 0
        for occupant in occupants:
            ranks = slice(start, start + occupant.rank)
            self._copy_in(terms[occupant.term], ranks, names)
            self._take_bases(terms[occupant.term].look, occupant, ranks, names)
            start = ranks.stop

    def _copy_in(self, term: Term, ranks: slice, names: list[str]) -> None:
        """One look's A, and its B times each layer's strength."""
        rank = ranks.stop - ranks.start
        for start in range(0, len(names), LAYERS_AT_ONCE):
            some = slice(start, start + LAYERS_AT_ONCE)
            downs, ups, scales = [], [], []
            for name in names[some]:
                layer = term.look.layers[name]
                downs += _with_zeros(layer.down.flatten(1), rank)
                ups += _with_zeros(layer.up.T, rank)
                scales.append(term.scale(name))
            down, up = self.down[some, ranks], self.up[some, ranks]
            down.copy_(torch.cat(downs).view(down.shape))
            up.copy_(torch.cat(ups).view(up.shape))
            if len(set(scales)) > 1:
                up *= torch.tensor(scales, device=up.device)[:, None, None]
            elif scales[0] != 1:
                up *= scales[0]

    def _take_bases(self, look: Look, occupant: Occupant, ranks: slice, names: list[str]) -> None:
        """A gated look keeps its bases, to mix at each call. A lone basis goes into A now."""
        device = self.down.device
        padded = [_padded_bases(look.layers[name], occupant.rank) for name in names]
        bases = torch.stack(padded).to(device)
        if not look.gated:
            self.down[:, ranks] = _times(bases[:, 0].float(), self.down[:, ranks])
            return
        gates = None
        if not look.gate.shared:
            order = {name: g for g, name in enumerate(look.layers)}
            gates = torch.tensor([order[name] for name in names], device=device)
        self.members.append(Member(occupant.term, ranks, bases.to(self.down.dtype), gates))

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
        if mix is not None and mix.shape[1] == 1 and self.folds_mix:
            down, mix = _times(mix[:, 0], down), None
        if gain is not None and gain.shape[1] == 1:
            up, gain = up * gain.mT, None

        sizes = list(map(len, self.siblings))
        absent = [None] * len(sizes)
        mixes = absent if mix is None else mix.split(sizes)
        each_gain = absent if gain is None else gain.split(sizes)
        activations = [self.activation] * len(sizes)
        return list(map(Factors, down.split(sizes), up.split(sizes), mixes, each_gain, activations))

    def _gain(self, gains: dict[int, Tensor], amounts: Tensor) -> Tensor:
        """Every layer's `amount · gain` for every row: `[L, rows, R]`."""
        gain = amounts[:, self.owners].repeat(len(self.down), 1, 1)
        for member in self.members:
            if member.term in gains:
                gain[..., member.ranks] *= member.by_layer(gains[member.term])
        return gain.to(self.up.dtype)

    def _mix(self, alphas: dict[int, Tensor]) -> Tensor | None:
        """Every layer's M for every row: `[L, rows, R, R]` or `[L, rows, R]`."""
        blocks = []
        for member in self.members:
            alpha = member.by_layer(alphas[member.term])
            blocks.append(mix_bases(alpha.to(member.bases.dtype), member.bases))
        if len(blocks) <= 1:
            return blocks[0] if blocks else None
        if blocks[0].ndim == 3:
            return torch.cat(blocks, -1)
        rank = self.down.shape[1]
        mix = blocks[0].new_zeros(*blocks[0].shape[:2], rank, rank)
        for member, block in zip(self.members, blocks, strict=True):
            mix[..., member.ranks, member.ranks] = block
        return mix


def pack(terms: Sequence[Term], device: torch.device, dtype: torch.dtype) -> list[Bank]:
    """The banks of these looks. Layers share one if their shapes and occupants are the same."""
    on_layer: dict[str, list[Occupant]] = defaultdict(list)
    for i, term in enumerate(terms):
        padded = _few_ranks(term.look)
        for name, layer in term.look.layers.items():
            on_layer[name].append(Occupant(i, padded[layer.rank], layer.diagonal))
    alike = defaultdict(list)
    for name in sorted(on_layer):
        for occupants in _passes(terms, on_layer[name]):
            layer = terms[occupants[0].term].look.layers[name]
            alike[tuple(occupants), layer.down.shape[1:], layer.up.shape[0]].append(name)
    return [Bank(terms, key[0], names, device, dtype) for key, names in alike.items()]


def _few_ranks(look: Look) -> dict[int, int]:
    """For each of the look's ranks, its largest that takes the same tile in the kernel.

    Uneven ranks would otherwise part siblings, and need a bank and a compiled kernel each.
    """
    padded: dict[int, int] = {}
    largest_in_tile: dict[int, int] = {}
    for rank in sorted({layer.rank for layer in look.layers.values()}, reverse=True):
        tile = max(15, rank - 1).bit_length()
        padded[rank] = largest_in_tile.setdefault(tile, rank)
    return padded


def _passes(terms: Sequence[Term], occupants: list[Occupant]) -> list[list[Occupant]]:
    """Splits the looks on one layer into those that can be computed as one."""
    if len(occupants) == 1:
        return [occupants]
    passes: list[list[Occupant]] = []
    open_pass: dict[tuple[str, bool, bool], list[Occupant]] = {}  # the last of each kind
    for occupant in occupants:
        look = terms[occupant.term].look
        dense = look.gated and not occupant.diagonal
        kind = look.activation, look.gated, dense
        joined = open_pass.get(kind, [])
        joint_rank = occupant.rank + sum(other.rank for other in joined)
        if not joined or (dense and joint_rank > MAX_JOINT_RANK):
            open_pass[kind] = joined = []
            passes.append(joined)
        joined.append(occupant)
    return passes


def _with_zeros(factor: Tensor, rank: int) -> list[Tensor]:
    """A factor `[r, width]`, and the rows of zeros that bring it to a higher rank."""
    own_rank, width = factor.shape
    return [factor] if own_rank == rank else [factor, factor.new_zeros(rank - own_rank, width)]


def _padded_bases(layer: Layer, rank: int) -> Tensor:
    """The layer's bases at a higher rank, through zeros."""
    more = rank - layer.rank
    return F.pad(layer.bases, (0, more) * (layer.bases.ndim - 1)) if more else layer.bases


def _times(mix: Tensor, down: Tensor) -> Tensor:
    """`M A`, for M `[L, R, R]` or `[L, R]` and A `[L, R, d_in]`."""
    return mix[..., None] * down if mix.ndim == 2 else mix @ down.to(mix.dtype)
