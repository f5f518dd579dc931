"""Puts a whole adapter on a MODEL and a CLIP, and takes it off again. Nodes start here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...sba_core.adapter import Adapter
from ...sba_core.errors import SBAError, some_of
from ...sba_core.log import log
from ...sba_core.lora.host_parts import (
    merged_kinds,
    schedule_notes,
    sides_of,
    text_strengths,
    unet_strengths,
)
from ...sba_core.lora.mixing import remainder_notes
from . import host_parts, results, text_parts
from .applied import Applied
from .hearing import ear_of, hearing
from .patching import as_hooks, settings_on, with_adapter, without


def put_on(model: Any, clip: Any, applied: Applied, notes: Sequence[str] = ()) -> tuple[Any, Any]:
    """The model with the adapter, and a CLIP whose prompts it hears. `clip` may be None.

    What is left out is said on the running node and in the log, after the caller's `notes`.
    """
    adapter = applied.adapter
    notes = [*notes, *remainder_notes(adapter)]
    notes += schedule_notes(applied.controls.terms(adapter), applied.window)
    notes += _unheard_gate_prompt(applied)
    clip = hearing(clip)
    applied = replace(applied, ear=ear_of(clip) or applied.ear)
    replaced = [other for other in settings_on(model, adapter) if other.provisional]
    model = with_adapter(model, applied)
    if replaced:
        host_parts.remove(model, adapter, replaced)
    missing = host_parts.add(model, applied)

    if clip is None and not host_parts.was_taken_off(model, adapter):
        notes += _text_left_out(applied, "Connect CLIP through this node, as with Load LoRA.")
    elif clip is not None and any(sides_of(look).text for look in adapter.looks):
        clip, missing_in_clip = text_parts.with_parts(clip, applied)
        missing += missing_in_clip
    if missing:
        notes.append(f"Left out, as this model or CLIP has no such layer: {some_of(set(missing))}.")
    _say(notes)
    return model, clip


def taken_off(model: Any, adapter: Adapter) -> Any:
    """The model with no part of this adapter. It also takes it off the prompts that it is given."""
    clone = without(model, adapter)
    host_parts.remove(clone, adapter, settings_on(model, adapter))
    return clone


def hooks_for(applied: Applied) -> Any:
    """HOOKS with the adapter. They can carry no host part."""
    notes = remainder_notes(applied.adapter)
    notes += _text_left_out(applied, "A hook has no CLIP; Load SBA Adapter has.")
    notes += _unheard_gate_prompt(applied)
    for term in applied.controls.terms(applied.adapter):
        if not unet_strengths(term):
            continue
        name, kinds = term.look.name, merged_kinds(term.look)
        if not term.look.layers:
            raise SBAError(
                f"{name} must be merged into the model's weights ({kinds}), which an SBA hook "
                "can't do. Set its slider to 0, or use Load SBA Adapter or Create Hook LoRA."
            )
        notes.append(f"Left out: a part of {name} ({kinds}), which a hook can't merge.")
    _say(notes)
    return as_hooks(applied)


def _unheard_gate_prompt(applied: Applied) -> list[str]:
    prompt = applied.controls.gate_prompt
    if not prompt or prompt.text is not None or not any(k.words for k in applied.adapter.looks):
        return []
    return [
        "gate_prompt's words are unknown, so the sampler's own prompts call the looks. "
        "Connect it straight from a CLIP Text Encode with typed text."
    ]


def _text_left_out(applied: Applied, remedy: str) -> list[str]:
    terms = applied.controls.terms(applied.adapter)
    names = [term.look.name for term in terms if text_strengths(term)]
    return [f"Left out: the text encoder part of {', '.join(names)}. {remedy}"] if names else []


def _say(notes: list[str]) -> None:
    for note in notes:
        log.warning(note)
    if notes:
        results.text(notes)
