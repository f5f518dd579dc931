"""Packs a stack of adapters into a few large tensors, one set for each shape of layer."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter import Adapter, Layer
from ..formula import Activation

# Stacked adapters share a pass through a block-diagonal M. Past this rank its zeros cost more
# than a second pass does.
MAX_JOINT_RANK = 128
SAME_INPUT = re.compile(r"(?<=attn1\.to_)[qkv]$|(?<=attn2\.to_)[kv]$")


class Member(NamedTuple):
    """One adapter's part of a bank."""

    adapter: int  # its place in the stack
    ranks: slice
    bases: Tensor  # [L, K, r, r] or [L, K, r]
    gates: Tensor | None  # [L], the gate of each layer; None if they share one


@dataclass(frozen=True)
class Bank:
    """L layers of one shape. R is the summed rank of the adapters that share the pass."""

    siblings: list[list[str]]  # the layers in order, grouped where they read the same input
    down: Tensor  # [L, R, d_in]
    up: Tensor  # [L, R, d_out]
    members: list[Member]
    activation: Activation


@lru_cache(maxsize=2)  # so that moving a slider packs nothing again
def pack(adapters: tuple[Adapter, ...], dtype: torch.dtype) -> list[Bank]:
    adapters, by_shape = tuple(map(_with_few_ranks, adapters)), defaultdict(list)
    for name in {name for adapter in adapters for name in adapter.layers}:
        for indices in _passes(adapters, name):
            layers = [adapters[i].layers[name] for i in indices]
            by_shape[indices, tuple(t.shape for layer in layers for t in layer)].append(name)
    return [_bank(adapters, key[0], names, dtype) for key, names in sorted(by_shape.items())]


def _with_few_ranks(adapter: Adapter) -> Adapter:
    """Pads each layer with zeros to the largest rank that takes the same tile in the kernel.

    Uneven ranks would otherwise part siblings, and need a bank and a compiled kernel each.
    """

    def tile(layer: Layer) -> int:
        return max(15, layer.rank - 1).bit_length()

    def padded(layer: Layer) -> Layer:
        if not (more := largest[tile(layer)] - layer.rank):
            return layer
        bases = F.pad(layer.bases, (0, more) * (layer.bases.ndim - 1))
        return Layer(F.pad(layer.down, (0, 0, 0, more)), F.pad(layer.up, (0, more)), bases)

    by_rank = sorted(adapter.layers.values(), key=lambda layer: layer.rank)
    largest = {tile(layer): layer.rank for layer in by_rank}
    return replace(adapter, layers={name: padded(layer) for name, layer in adapter.layers.items()})


def _passes(adapters: tuple[Adapter, ...], name: str) -> list[tuple[int, ...]]:
    """Splits the adapters on one layer into those that can be computed as one."""
    passes: dict[tuple[str, bool], list[list[int]]] = defaultdict(list)
    for i, adapter in enumerate(adapters):
        if layer := adapter.layers.get(name):
            alike = passes[adapter.activation, layer.diagonal]
            joint = sum(adapters[j].layers[name].rank for j in [*alike[-1], i]) if alike else 0
            if alike and (layer.diagonal or joint <= MAX_JOINT_RANK):
                alike[-1].append(i)
            else:
                alike.append([i])
    return [tuple(indices) for alike in passes.values() for indices in alike]


def _bank(
    adapters: tuple[Adapter, ...], indices: tuple[int, ...], names: list[str], dtype: torch.dtype
) -> Bank:
    def input_of(name: str) -> str:
        return SAME_INPUT.sub("", name)

    names = sorted(names, key=lambda name: (input_of(name), "qkv".find(name[-1])))  # as called
    first = [adapters[i].layers[names[0]] for i in indices]
    rank = sum(layer.rank for layer in first)
    down = torch.empty(len(names), rank, first[0].down.shape[1], dtype=dtype)
    up = torch.empty(len(names), rank, len(first[0].up), dtype=dtype)
    members, start = [], 0
    for i in indices:
        adapter = adapters[i]
        part = Layer(*map(torch.stack, zip(*(adapter.layers[n] for n in names), strict=True)))
        ranks = slice(start, start := start + part.down.shape[1])
        down[:, ranks], up[:, ranks] = part.down, part.up.mT
        order = {name: g for g, name in enumerate(adapter.layers)}
        gates = None if adapter.gate.shared else torch.tensor([order[name] for name in names])
        members.append(Member(i, ranks, part.bases.to(dtype), gates))
    siblings = [list(group) for _, group in groupby(names, input_of)]
    return Bank(siblings, down, up, members, adapters[indices[0]].activation)
