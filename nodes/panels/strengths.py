"""The plot on a node with sliders: how strongly each slider's look or basis acts at each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...sba_core import formula
from ...sba_core.adapter import Adapter, Window
from ...sba_core.controls import Controls, Term
from ...sba_core.sdxl import LAST_TIMESTEP, progress_at

PLACES = np.linspace(0, 1, 101)  # in the schedule, from noise to picture


def strengths(
    adapter: Adapter,
    controls: Controls,
    window: Window,
    called: Sequence[bool],
    gate_curve: dict[str, Any] | None,
) -> list[list[list[float]]]:
    """A curve for each slider. `window` is the node's, and `gate_curve` a lone look's."""
    curves = []
    for term, is_called in zip(controls.terms(adapter), called, strict=True):
        amounts = []
        for place in PLACES:
            amount = term.amount(is_called, (1 - place) * LAST_TIMESTEP)
            amounts.append(term.strength * window.at(place) * amount)
        if len(adapter.looks) > 1:
            curves.append(np.array(amounts))
        elif gate_curve:
            curves += list(np.array(amounts) * _by_basis(term, gate_curve))
    return [np.stack([PLACES, curve], 1).round(3).tolist() for curve in curves]


def _by_basis(term: Term, gate_curve: dict[str, Any]) -> np.ndarray:
    """Each basis's part of the look's gain, `[K, places]`."""
    logits = torch.tensor(gate_curve["logits"])
    sliders = torch.tensor(term.basis_sliders) if term.basis_sliders else None
    rule = term.look.gate.rule, sliders, term.basis_override
    parts = formula.shares(logits, *rule) * formula.gain(logits, *rule)[:, None]
    places = [progress_at(timestep) for timestep in gate_curve["timesteps"]]
    return np.stack([np.interp(PLACES, places, part) for part in parts.nan_to_num().T.numpy()])
