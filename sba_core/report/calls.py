"""What a run did with each look, in words for the node and the log."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapter import Adapter, Look
from ..controls import Controls, Term
from ..gates.study import typical_logits, unused_bases
from ..log import log
from ..words import phrases, says


def run_report(
    adapter: Adapter,
    controls: Controls,
    positives: Sequence[str | None],
    called: Sequence[bool],
    logits: Mapping[float, Tensor],
) -> dict[str, Any]:
    """Plain values that JSON can carry.

    `called` says for each look whether any row called it. `logits` are the gate's `[G, K]` at
    each timestep, and are shown only for a lone look, whose bases are the sliders.
    """
    curve = _curve(adapter.looks[0], logits) if len(adapter.looks) == 1 else None
    unused = unused_bases(curve["logits"], adapter.looks[0].gate.rule) if curve else []
    whys = reasons(adapter, controls, positives, called)
    looks = [{"called": on, "why": why} for on, why in zip(called, whys, strict=True)]
    return {"looks": looks, "curve": curve, "unused": unused}


def log_looks(
    adapter: Adapter, controls: Controls, positives: Sequence[str | None], called: Sequence[bool]
) -> None:
    """Logs one line for each look."""
    whys = reasons(adapter, controls, positives, called)
    for look, why in zip(adapter.looks, whys, strict=True):
        line = f"SBA: {adapter.name}, {look.name}. {why}"
        log.info(" ".join(line.split()))


def reasons(
    adapter: Adapter, controls: Controls, positives: Sequence[str | None], called: Sequence[bool]
) -> list[str]:
    """For each look, one sentence on whether it acts and why."""
    if controls.gate_prompt and controls.gate_prompt.text is not None:
        positives = [controls.gate_prompt.text]
    lone = len(adapter.looks) == 1
    terms = controls.terms(adapter)
    return [_why(term, i + 1, positives, called[i], lone) for i, term in enumerate(terms)]


def _why(term: Term, number: int, positives: Sequence[str | None], called: bool, lone: bool) -> str:
    alternatives = phrases(term.look.words)
    if term.strength == 0:
        return "Off: its slider is at 0."
    if not alternatives:
        return "On: it needs no word."
    if number in term.controls.always_on:
        return "On: it is set to always on."
    for phrase in alternatives:
        if any(says(text or "", phrase) for text in positives):
            return f'On: the prompt has "{phrase}".'

    unknown = "the prompt's words are unknown (CLIP went round SBA, or a node altered the prompt)"
    if None in positives and lone:
        return f"On, as a LoRA would be: {unknown}."
    wanted = " or ".join(f'"{phrase}"' for phrase in alternatives)
    if called:
        return f"Pushed away: only the negative prompt has {wanted}."
    cause = unknown if None in positives else f"the prompt doesn't have {wanted}"
    if term.controls.gate_override:
        return f"On at {term.controls.gate_override:.0%} by gate_override, though {cause}."
    return f"Off: {cause}."


def _curve(look: Look, logits: Mapping[float, Tensor]) -> dict[str, Any] | None:
    if not logits:
        return None
    timesteps = sorted(logits, reverse=True)
    typical = [typical_logits(logits[t].cpu(), look.gate.rule) for t in timesteps]
    return {"timesteps": timesteps, "logits": torch.stack(typical).nan_to_num().tolist()}
