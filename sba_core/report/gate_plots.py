"""Pictures of a gate's shares: over the schedule, by block, and prompt against prompt."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ..adapter import Adapter
from ..formula import shares
from ..gates.study import TIMESTEPS, logits_over
from ..sdxl import block_of
from .drawing import Panel, plot

BLOCK_NAMES = {"input_blocks": "in", "middle_block": "mid", "output_blocks": "out"}


def gate_plots(adapter: Adapter, grid: Tensor, prompts: Sequence[str]) -> list[Image.Image]:
    """`grid` is the `z_grid` of `TIMESTEPS` and the prompts."""
    alpha = shares(logits_over(adapter.gate, grid), adapter.gate.rule)  # [G, T, P, K]
    ticks = [f"{t:.0f}" if i % 4 == 0 else "" for i, t in enumerate(TIMESTEPS.tolist())]
    panels = [
        Panel(f'Shares for "{text}"', "timestep, from noise to picture", ticks, curves.tolist())
        for text, curves in zip(prompts, alpha.mean(0).permute(1, 2, 0), strict=True)
    ]
    panels.append(_by_block(adapter, alpha[:, :, 0].mean(1)))
    if len(prompts) > 1:
        curves = alpha.mean((0, 1)).T.tolist()
        panels.append(
            Panel("One prompt against another", "mean over the schedule", prompts, curves)
        )
    return [plot(panel, adapter.labels) for panel in panels]


def _by_block(adapter: Adapter, alpha: Tensor) -> Panel:
    blocks = defaultdict(list)
    for g, name in enumerate(adapter.layers):
        path, _, number = block_of(name).partition(".")
        blocks[BLOCK_NAMES.get(path, path), number.zfill(2)].append(alpha[g % len(alpha)])
    order = sorted(blocks)
    curves = torch.stack([torch.stack(blocks[block]).mean(0) for block in order]).T
    ticks = [path if path == "mid" else f"{path} {int(number)}" for path, number in order]
    title = "Shares by block" + (" (one gate serves them all)" if adapter.gate.shared else "")
    return Panel(title, "block, for the first prompt", ticks, curves.tolist())
