"""Names for a look's bases, by what its gate has learnt."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import Tensor

from ..adapter import Gate
from ..formula import shares
from .study import STATIC, TIMESTEPS, logits_over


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
