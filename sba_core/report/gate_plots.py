"""Plots of what an adapter does over the schedule, and for one prompt against another."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ..adapter import Adapter, Look
from ..controls import Controls
from ..formula import shares
from ..gates.study import TIMESTEPS, logits_over, movement
from ..sdxl import block_of
from .calls import reasons
from .drawing import Panel, plot

BLOCK_NAMES = {"input_blocks": "in", "middle_block": "mid", "output_blocks": "out"}
SCHEDULE = "timestep, from noise to picture"
TICKS = [f"{t:.0f}" if i % 4 == 0 else "" for i, t in enumerate(TIMESTEPS.tolist())]


def gate_plots(adapter: Adapter, grid: Tensor, prompts: Sequence[str]) -> list[Image.Image]:
    """`grid` is the `z_grid` of `TIMESTEPS` and the prompts."""
    titles = [text or "(empty)" for text in prompts]
    if len(adapter.looks) == 1 and adapter.looks[0].gated:
        (look,) = adapter.looks
        alpha = _shares(look, grid)
        panels = [_over_time(f'Shares for "{text}"', alpha, p) for p, text in enumerate(titles)]
        panels.append(_by_block(look, alpha[:, :, 0].mean(1)))
        means = alpha.mean((0, 1)).T.tolist()
        panels.append(Panel("One prompt against another", "mean over the schedule", titles, means))
        return [plot(panel, look.basis_labels) for panel in panels]

    plots = []
    for text, title in zip(prompts, titles, strict=True):
        panel = Panel(f'Looks for "{title}"', SCHEDULE, TICKS, _amounts(adapter, text))
        plots.append(plot(panel, adapter.slider_names))
    for look in adapter.looks:
        if look.gated:
            panel = _over_time(f"Shares within {look.name}", _shares(look, grid), 0)
            plots.append(plot(panel, look.basis_labels))
    return plots


def verdict(adapter: Adapter, grid: Tensor, prompts: Sequence[str]) -> str:
    """Which looks each prompt calls, and how far each gate moves."""
    lines = []
    for which, text in zip(("Prompt", "Other prompt"), prompts, strict=True):
        called = Controls().called(adapter, text)
        whys = reasons(adapter, Controls(), [text], called)
        for look, why in zip(adapter.looks, whys, strict=True):
            if look.words:
                lines.append(f"{which}, {look.name}. {why}")
    for look in adapter.looks:
        if look.gated:
            owner = f"{look.name}: " if len(adapter.looks) > 1 else ""
            lines.append(owner + movement(look.gate, grid).verdict)
    return "\n".join(lines) or "Every look acts on any prompt, and has no gate."


def _shares(look: Look, grid: Tensor) -> Tensor:
    """`[G, T, P, K]`."""
    return shares(logits_over(look.gate, grid), look.gate.rule)


def _amounts(adapter: Adapter, text: str) -> list[list[float]]:
    controls = Controls()
    curves = []
    for term, called in zip(controls.terms(adapter), controls.called(adapter, text), strict=True):
        curves.append([term.amount(called, t) for t in TIMESTEPS.tolist()])
    return curves


def _over_time(title: str, alpha: Tensor, prompt: int) -> Panel:
    return Panel(title, SCHEDULE, TICKS, alpha[:, :, prompt].mean(0).T.tolist())


def _by_block(look: Look, alpha: Tensor) -> Panel:
    """From each gate's shares `[G, K]`."""
    blocks = defaultdict(list)
    for g, name in enumerate(look.layers):
        path, _, number = block_of(name).partition(".")
        if path in BLOCK_NAMES:
            blocks[BLOCK_NAMES[path], number.zfill(2)].append(alpha[g % len(alpha)])
    ticks, means = [], []
    for path, number in sorted(blocks):
        ticks.append(path if path == "mid" else f"{path} {int(number)}")
        means.append(torch.stack(blocks[path, number]).mean(0))
    if not blocks:
        ticks, means = [""], [alpha.mean(0)]
    title = "Shares by block" + (" (one gate serves them all)" if look.gate.shared else "")
    return Panel(title, "block, for the first prompt", ticks, torch.stack(means).T.tolist())
