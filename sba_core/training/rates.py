"""The learning rate: its default for a model and a run, and its schedule."""

import math

from ..adapter import Linears, weight_shape
from .settings import Settings

ADAMW_RATE, MUON_RATE = 4e-4, 1e-3  # at the reference width, and Muon's at its rank and length
REFERENCE_WIDTH, REFERENCE_RANK, REFERENCE_STEPS = 1280, 8, 500
SHORTEST_RUN = 100  # A shorter one takes no higher rate.


def model_width(linears: Linears) -> int:
    """The width of an SDXL-like UNet's widest transformer."""
    return max(weight_shape(layer)[0] for name, layer in linears.items() if "proj_in" in name)


def full_rate(settings: Settings, width: int, rank: float) -> float:
    """The learning rate at the top of the schedule: `settings.lr`, or else the default.

    Both optimisers move each weight by about the rate, so a wider layer's output moves further.
    Muon's steps never shrink as the gradient does, so more of them, or more directions in each,
    need a lower rate. docs/quality.md has the measurements behind the powers.
    """
    if settings.lr:
        return settings.lr
    if settings.optimizer == "adamw":
        return ADAMW_RATE * REFERENCE_WIDTH / width
    for_width = (REFERENCE_WIDTH / width) ** 0.75
    for_rank = (REFERENCE_RANK / rank) ** 0.25
    for_length = (REFERENCE_STEPS / max(settings.steps, SHORTEST_RUN)) ** 0.5
    return MUON_RATE * for_width * for_rank * for_length


def rate_at(step: int, settings: Settings) -> float:
    """The share of the full rate that a step takes, counted from 0."""
    rising = min(1, (step + 1) / max(1, settings.warmup * settings.steps))
    done = step / settings.steps
    falling = {"cosine": math.cos(done * math.pi / 2) ** 2, "linear": 1 - done, "none": 1}
    return rising * falling[settings.decay]
