"""Moves rank to the layers that need it: start at twice the rank, and prune back to the budget.

A pruned direction is zero in A, S and B. Its gradients are then zero too, so it stays pruned
with no mask, in the saved state as well.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapter import Layer, Look
from .parameters import Parameters

GROWTH = 2
ROUNDS = (0.15, 0.2, 0.25, 0.3, 0.35, 0.4)  # when to prune, as parts of the run


@torch.no_grad()
def prune(parameters: Parameters, moments: list[Tensor], step: int, steps: int) -> None:
    """After `step` steps. `moments` are Adam's two for the weights."""
    due = [max(1, round(at * steps)) for at in ROUNDS]
    if step not in due:
        return
    rounds_done = sum(step >= at for at in due)
    downs, ups, _ = parameters.unpack(parameters.weights)
    count, full = parameters.start.num_bases, len(downs[0])
    widths = [down.shape[1] + len(up) for down, up in zip(downs, ups, strict=True)]

    def size(layer: int, rank: float) -> float:
        return rank * widths[layer] + count * rank**2

    allowed_rank = full - (full - full / GROWTH) * rounds_done / len(ROUNDS)
    budget = sum(size(i, allowed_rank) for i in range(len(downs)))

    # Adam's second moment is a diagonal Fisher matrix, so this estimates what removal would cost.
    on_down, on_up, _ = parameters.unpack(moments[1] * parameters.weights.square())
    worth = torch.stack([a.sum(1) + b.sum(0) for a, b in zip(on_down, on_up, strict=True)]).cpu()
    alive = torch.stack([down.any(1) for down in downs]).cpu()
    ranks = alive.sum(1).tolist()
    total = sum(size(i, rank) for i, rank in enumerate(ranks))
    for index in (worth / torch.tensor(widths)[:, None]).flatten().argsort(stable=True).tolist():
        i, j = divmod(index, full)
        if total > budget and alive[i, j] and ranks[i] > 1:
            alive[i, j] = False
            total -= size(i, ranks[i]) - size(i, ranks[i] - 1)
            ranks[i] -= 1

    alive = alive.to(parameters.weights.device)
    for flat in (parameters.weights, *moments):
        downs, ups, (bases,) = parameters.unpack(flat)
        bases *= alive[:, None, :, None] * alive[:, None, None, :]
        for down, up, keep in zip(downs, ups, alive, strict=True):
            down *= keep[:, None]
            up *= keep


def without_pruned(look: Look) -> Look:
    def kept(layer: Layer) -> Layer:
        alive = layer.down.any(1)
        return Layer(layer.down[alive], layer.up[:, alive], layer.bases[:, alive][..., alive])

    return replace(look, layers={name: kept(layer) for name, layer in look.layers.items()})
