"""Names for a look's bases, by what its gate has learnt. They hold no word of any caption."""

from collections import Counter

from torch import Tensor

from ..adapter import Gate
from ..formula import shares
from ..sdxl import LAST_TIMESTEP
from .study import STATIC, TIMESTEPS, UNUSED, logits_over

STAGES = ("early steps", "middle steps", "late steps")
PROGRESS = 1 - TIMESTEPS / LAST_TIMESTEP


def name_bases(gate: Gate, grid: Tensor) -> dict[int, str]:
    """A name for each basis, from the earliest in sampling to the latest. See `z_grid`.

    Bases that would share a name get more and more detail, until they differ.
    """
    alpha = shares(logits_over(gate, grid), gate.rule).mean(0)  # [T, P, K]
    by_time = alpha.mean(1)
    lateness = PROGRESS @ (by_time / by_time.sum(0).clamp(min=1e-9))
    order = lateness.argsort(stable=True).tolist()
    choices = {k: _names_for(alpha[..., k], place + 1) for place, k in enumerate(order)}
    counts = Counter(name for names in choices.values() for name in names)
    chosen = {}
    for k, names in choices.items():
        chosen[k] = next(name for name in names if counts[name] == 1)
    return chosen


def _names_for(share: Tensor, number: int) -> list[str]:
    """For one basis's share `[T, P]`, from the plainest name to one that is its own for sure."""
    over_time, over_prompts = share.mean(1), share.mean(0)
    with_time = float(over_time.max() - over_time.min())
    with_prompt = float(over_prompts.max() - over_prompts.min())
    peak = f"{float(over_time.max()):.0%} share"
    if share.max() < UNUSED:
        return ["unused", f"unused {number}"]
    if with_time <= STATIC:
        name = "some prompts" if with_prompt > STATIC else "all steps"
        return [name, f"{name} ({peak})", f"{name} {number}"]

    high = over_time >= over_time.max() - with_time / 4
    first = last = int(over_time.argmax())
    while first > 0 and high[first - 1]:
        first -= 1
    while last < len(high) - 1 and high[last + 1]:
        last += 1
    stage = STAGES[(first + last) * len(STAGES) // (2 * len(high))]
    end = min(last + 1, len(high) - 1)
    stretch = f"steps {100 * PROGRESS[min(first, end - 1)]:.0f}-{100 * PROGRESS[end]:.0f}%"
    return [stage, stretch, f"{stretch} ({peak})", f"{stretch} {number}"]
