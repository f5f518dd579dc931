"""Fits a mix's gate, so that each LoRA acts in its part of the schedule or on its prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..errors import SBAError
from ..gates.fit import PLAIN_PROMPTS, fit_gate
from ..gates.study import TIMESTEPS, EmbedTime, logits_over, summary, z_grid
from .mixing import Mix


@dataclass(frozen=True)
class Cue:
    """When one LoRA acts. `fade` is the width of the hand-over, centred on `start` and `end`."""

    start: float = 0.0
    end: float = 1.0
    fade: float = 0.2
    prompt: str = ""

    def __post_init__(self) -> None:
        if self.start >= self.end:
            raise SBAError(f"A LoRA's start_percent, {self.start}, must be below its end_percent.")

    @property
    def timed(self) -> bool:
        return self.start > 0 or self.end < 1

    def window(self, timesteps: Tensor) -> Tensor:
        percent = 1 - timesteps / 999
        rise = torch.sigmoid(6 * (percent - self.start) / self.fade)
        fall = torch.sigmoid(6 * (self.end - percent) / self.fade)
        return (rise if self.start > 0 else 0 * rise + 1) * (fall if self.end < 1 else 1)


def with_cues(
    mix: Mix, cues: Sequence[Cue], embed_time: EmbedTime, pool_text: Callable[[str], Tensor]
) -> tuple[Mix, list[float]]:
    """Also returns each LoRA's mean miss in share, on timesteps and prompts not fitted to."""
    if not any(cue.timed or cue.prompt for cue in cues):
        return mix, [0.0] * len(cues)
    pooled = cache(lambda text: pool_text(text).float().cpu())
    words = sorted({cue.prompt for cue in cues} - {""})

    def cases(cue: Cue, timesteps: Tensor, plain: Sequence[str]) -> tuple[Tensor, Tensor]:
        """A grid of z, and the wanted share at each point."""
        texts = [""]
        if cue.prompt:
            texts += [*plain, *words]
            texts += [
                f"{w}, {p}" if i % 2 else f"{p}, {w}" for w in words for i, p in enumerate(plain)
            ]
        rows = torch.stack([*map(pooled, texts), 0 * pooled("")])
        called = torch.tensor([cue.prompt.casefold() in t.casefold() for t in (*texts, "")])
        return z_grid(embed_time(timesteps), rows), cue.window(timesteps)[:, None] * called

    time_width = embed_time(TIMESTEPS).shape[1]
    weight = torch.zeros(1, len(cues), time_width + len(pooled("")))
    gate = replace(mix.gate, weight=weight, bias=mix.gate.bias.clone())
    fitted = [prompt for i, prompt in enumerate(PLAIN_PROMPTS) if i % 4]
    misses = []
    for k, cue in enumerate(cues):
        if cue.timed or cue.prompt:
            count = 1 if not cue.timed else 40 if cue.prompt else 250
            grid, wanted = cases(cue, torch.linspace(0, 999, count).round(), fitted)
            # What the cue doesn't mention gets no weight, so that it can't disturb the gate.
            read = slice(0 if cue.timed else time_width, None if cue.prompt else time_width)
            one = fit_gate(grid.flatten(0, 1)[:, read], wanted.reshape(-1, 1), "independent", 1e-5)
            assert one.weight is not None
            weight[0, k, read], gate.bias[0, k] = one.weight[0, 0], one.bias[0, 0]
        grid, wanted = cases(cue, TIMESTEPS, PLAIN_PROMPTS[::4])
        misses.append(float((logits_over(gate, grid)[0, ..., k].sigmoid() - wanted).abs().mean()))

    grid = z_grid(embed_time(TIMESTEPS), torch.stack([pooled(text) for text in ("", *words)]))
    metadata = mix.metadata | summary(gate, grid) | {"modelspec.trigger_phrase": ", ".join(words)}
    return replace(mix, gate=gate, metadata=metadata), misses
