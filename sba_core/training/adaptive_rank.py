"""Moves rank to the layers that need it: start at twice the rank, and prune back to the budget.

A direction is one row of A with its column of B. A pruned one is zero in A, S and B. Its gradients
are then zero too, so it stays pruned with no mask, in the saved state as well.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapter import MAX_RANK, Layer, Look
from .optimizer import Optimizer
from .settings import Settings

GROWTH = 2
ROUNDS = (0.15, 0.2, 0.25, 0.3, 0.35, 0.4)  # when to prune, as parts of the run


def starting_rank(settings: Settings) -> int:
    """The rank of each layer of a new look."""
    grown = settings.rank * GROWTH
    if settings.adaptive_rank and not settings.shared_bases and grown <= MAX_RANK:
        return grown
    return settings.rank


def is_grown(start: Look, settings: Settings) -> bool:
    """Whether `start` is a new look with rank to prune. One that has learnt keeps its ranks."""
    rank = starting_rank(settings)
    for layer in start.layers.values():
        if layer.rank != rank or layer.up.any():
            return False
    return rank > settings.rank


def rounds_due(step: int, steps: int) -> int:
    """How many rounds of pruning lie behind a run of `steps` once it has taken `step`."""
    return sum(step >= max(1, round(part * steps)) for part in ROUNDS)


@torch.no_grad()
def prune(optimizer: Optimizer, rounds: int) -> None:
    """Brings the look down to its size after `rounds` rounds, whichever were done before."""
    parameters = optimizer.parameters
    values = parameters.values.detach()
    layers = list(parameters.layers(values).values())

    # Adam's second moment is a diagonal Fisher matrix, so this estimates what removal would cost.
    costs = parameters.layers(optimizer.variance * values.square()).values()
    worth = torch.stack([cost.down.sum(1) + cost.up.sum(0) for cost in costs])
    alive = torch.stack([layer.down.any(1) for layer in layers])
    kept = _survivors(layers, worth.cpu(), alive.cpu(), rounds).to(values.device)

    mask = torch.ones_like(values)
    for layer, keep in zip(parameters.layers(mask).values(), kept, strict=True):
        layer.down.mul_(keep[:, None])
        layer.up.mul_(keep)
        layer.bases.mul_(keep[:, None] * keep)
    for flat in (values, optimizer.momentum, optimizer.variance):
        flat.mul_(mask)


def _survivors(layers: list[Layer], worth: Tensor, alive: Tensor, rounds: int) -> Tensor:
    """`alive` `[layers, r]` less the directions of least `worth` for their size, to the budget."""
    bases, full_rank = layers[0].bases.shape[:2]
    widths = [layer.down.shape[1] + len(layer.up) for layer in layers]

    def size(width: int, rank: float) -> float:
        return rank * width + bases * rank**2

    mean_rank = full_rank - (full_rank - full_rank / GROWTH) * rounds / len(ROUNDS)
    ranks = alive.sum(1).tolist()
    excess = 0.0
    for width, rank in zip(widths, ranks, strict=True):
        excess += size(width, rank) - size(width, mean_rank)

    kept = alive.tolist()
    worth_per_value = worth / torch.tensor(widths)[:, None]
    for index in worth_per_value.flatten().argsort(stable=True).tolist():
        if excess <= 0:
            break
        i, direction = divmod(index, full_rank)
        if kept[i][direction] and ranks[i] > 1:
            kept[i][direction] = False
            excess -= size(widths[i], ranks[i]) - size(widths[i], ranks[i] - 1)
            ranks[i] -= 1
    return torch.tensor(kept)


def without_pruned(look: Look) -> Look:
    """The same function, with each layer at the rank that it has left."""
    layers = {}
    for name, (down, up, bases) in look.layers.items():
        alive = down.any(1)
        layers[name] = Layer(down[alive], up[:, alive], bases[:, alive][..., alive])
    return replace(look, layers=layers)
