"""What a gate does over timesteps and prompts: its typical curve, and how far it moves."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import metadata as keys
from ..adapter import Gate
from ..formula import Rule, shares
from ..sdxl import LAST_TIMESTEP, z_of

TIMESTEPS = torch.linspace(LAST_TIMESTEP, 0, 21).round()  # in the order of sampling
STATIC = 0.05  # A gate that moves less than this makes no visible difference.
UNUSED = 0.05  # A basis whose share stays below this doesn't show, whatever its slider.

EmbedTime = Callable[[Tensor], Tensor]


class Movement(NamedTuple):
    """The most that any basis's share changes, from 0 to 1, along one axis."""

    timestep: float
    prompt: float

    @property
    def verdict(self) -> str:
        shifts = f"{self.timestep:.0%} between steps and {self.prompt:.0%} between prompts"
        if max(self) < STATIC:
            return f"The look is static, like a LoRA: its blend of bases shifts by only {shifts}."
        return f"The look's blend of bases shifts by up to {shifts}."


def z_grid(times: Tensor, pooled: Tensor) -> Tensor:
    """`[T, P, d_z]`: every time embedding `[T, d_t]` beside every pooled text `[P, d_c]`."""
    t = times.cpu()[:, None].expand(-1, len(pooled), -1)
    return z_of(t, pooled.expand(len(times), -1, -1))


def logits_over(gate: Gate, grid: Tensor) -> Tensor:
    """`[G, T, P, K]`."""
    return gate.logits(grid.flatten(0, 1)).unflatten(1, grid.shape[:2])


def movement(gate: Gate, grid: Tensor) -> Movement:
    """Of the mean over layers, which is all that a slider can steer."""
    alpha = shares(logits_over(gate, grid), gate.rule).mean(0)
    return Movement(*(float((alpha.amax(d) - alpha.amin(d)).amax(-1).mean()) for d in (0, 1)))


def typical_logits(logits: Tensor, rule: Rule) -> Tensor:
    """`[K]` logits whose shares are the mean of the shares of `logits` `[..., K]`."""
    flat = logits.flatten(0, -2)
    if rule == "softmax":
        return flat.log_softmax(-1).logsumexp(0)
    return flat.sigmoid().mean(0).logit(1e-6)


def unused_bases(logits: list[list[float]], rule: Rule) -> list[int]:
    """The bases, counted from 0, that the gate leaves out at every step of a curve `[T][K]`."""
    peaks = shares(torch.tensor(logits), rule).amax(0)
    return (peaks < UNUSED).nonzero().flatten().tolist()


def summary(gate: Gate, grid: Tensor) -> dict[str, str]:
    """Metadata from which the gate can be plotted and judged with no model at hand."""
    curve = [typical_logits(at, gate.rule) for at in logits_over(gate, grid).unbind(1)]
    facts: dict[str, Any] = {
        "timesteps": TIMESTEPS.tolist(),
        "logits": [[round(value, 3) for value in row.tolist()] for row in curve],
        "movement": [round(value, 3) for value in movement(gate, grid)],
    }
    return {keys.GATE_SUMMARY: json.dumps(facts)}
