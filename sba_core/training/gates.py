"""The gate that a run starts from, and names for the bases by what it has learnt."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..formula import shares
from ..gate import Gate
from ..gate_study import STATIC, TIMESTEPS, logits_over

TIME_COMPONENTS, TEXT_COMPONENTS = 8, 24


def projected_gate(times: Tensor, pooled: Tensor, bases: int) -> Gate:
    """An even gate on the principal components of `times` `[T, d_t]` and `pooled` `[n, d_c]`.

    Raw z has a large constant part, through which one basis soon takes all the weight.
    """
    projection = torch.block_diag(
        whitening(times, TIME_COMPONENTS), whitening(pooled, TEXT_COMPONENTS)
    )
    center = torch.cat([times.mean(0), pooled.mean(0)])
    return Gate(torch.zeros(1, bases), torch.zeros(1, bases, len(projection)), projection, center)


def author_gate(z_width: int, layers: int, bases: int) -> Gate:
    return Gate(torch.zeros(layers, bases), torch.zeros(layers, bases, z_width))


def whitening(points: Tensor, count: int) -> Tensor:
    """Rows that whiten the largest `count` directions.

    A direction is never scaled up past a floor set by the embedding's size. With near-identical
    captions, the gate would otherwise be thrown about by any prompt that it hasn't seen.
    """
    _, singular, directions = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    spread = singular[:count] / len(points) ** 0.5
    floor = 0.1 * points.norm(dim=1).mean() + 1e-12
    real = spread > 1e-3 * floor  # The rest are rounding error.
    return directions[:count] * (real / spread.clamp(min=floor))[:, None]


def name_bases(gate: Gate, grid: Tensor, captions: Sequence[str]) -> dict[int, str]:
    """A name for each basis, from the earliest in sampling to the latest. See `z_grid`."""
    alpha = shares(logits_over(gate, grid), gate.rule).mean(0)
    by_time, by_prompt = alpha.mean(1), alpha.mean(0)
    lateness = (1 - TIMESTEPS / 999) @ (by_time / by_time.sum(0).clamp(min=1e-9))
    names: dict[int, str] = {}
    used: Counter[str] = Counter()
    for k in lateness.argsort(stable=True).tolist():
        time_range, prompt_range = (
            float(s[:, k].max() - s[:, k].min()) for s in (by_time, by_prompt)
        )
        word = _telling_word(by_prompt[:, k], captions)
        if prompt_range > max(time_range, STATIC) and word:
            name = f"prompts with {word}"
        elif time_range > STATIC:
            peak = int(by_time[:, k].argmax()) * 3 // len(TIMESTEPS)
            name = ("early steps", "middle steps", "late steps")[peak]
        else:
            name = "all steps"
        used[name] += 1
        names[k] = name if used[name] == 1 else f"{name} {used[name]}"
    return names


def _telling_word(share: Tensor, captions: Sequence[str]) -> str:
    """The word whose captions raise `share` `[P]` the most."""
    lift: dict[str, float] = defaultdict(float)
    for caption, extra in zip(captions, (share - share.mean()).tolist(), strict=True):
        for word in sorted(set(re.findall(r"\w{3,30}", caption.casefold()))):
            lift[word] += extra
    return max(lift, key=lambda word: round(lift[word], 4), default="")
