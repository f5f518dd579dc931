"""Looks' host parts on a model: merged as Load LoRA merges them, for the runs that call them."""

from collections.abc import Sequence
from typing import Any

from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from ...sba_core.adapter import Adapter, Look
from ...sba_core.controls import Controls, Term
from ...sba_core.errors import SBAError
from ...sba_core.log import log
from ...sba_core.lora.host_parts import (
    amount_of,
    merged_kinds,
    text_strengths,
    unet_strengths,
)
from . import results, text_parts, weight_patches
from .applied import Applied
from .guidance import Cond, Cue
from .patching import RUN

KEY = "sba_host_parts"  # of our wrapper, and of the `_TakenOff` in `transformer_options`


class _TakenOff(tuple[Adapter, ...]):
    """Adapters that have left the model, or were put on again, since a CLIP parted from it."""

    def __deepcopy__(self, memo: object) -> "_TakenOff":
        return self  # ComfyUI 0.3.75 deep-copies a model's options at every clone.


def add(model: Any, applied: Applied) -> list[str]:
    """Patches a fresh clone. Returns the layers that it doesn't have."""
    missing = []
    for i, term in enumerate(applied.controls.terms(applied.adapter)):
        missing += weight_patches.add(model, term.look, unet_strengths(term), (applied, i))
    _wrap(model, applied.adapter)
    return missing


def remove(model: Any, adapter: Adapter, gone: Sequence[Applied]) -> None:
    """Takes these settings' patches off a fresh clone."""
    weight_patches.remove(model, gone)
    if any(look.host_part for look in adapter.looks):
        options = model.model_options["transformer_options"]
        options[KEY] = _TakenOff((*options.get(KEY, ()), adapter))
    _wrap(model, adapter)


def was_taken_off(model: Any, adapter: Adapter) -> bool:
    return adapter in model.model_options["transformer_options"].get(KEY, ())


def merged_for_training(model: Any, clip: Any, look: Look) -> tuple[Any, Any]:
    """The model and CLIP with the look's host part in their weights, for every prompt."""
    term = Term(look, Controls(), 1.0)
    model, clip = model.clone(), clip.clone()
    weight_patches.add(model, look, unet_strengths(term), None)
    weight_patches.add(clip.patcher, look, text_strengths(term), None)
    return model, clip


def _wrap(model: Any, adapter: Adapter) -> None:
    """Puts our wrapper last, so that it runs inside the one that makes the `SamplerRun`."""
    options = model.model_options["transformer_options"]
    was_there = options.get("wrappers", {}).get(WrappersMP.OUTER_SAMPLE, {}).pop(KEY, None)
    if was_there or any(look.host_part for look in adapter.looks):
        add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _around_run, options)


def _around_run(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    options = guider.model_options["transformer_options"]
    cues = options[RUN].guidance.cues if RUN in options else {}
    conds = [cond for kind in guider.conds.values() for cond in kind]
    every_cue = [cue for its_cues in cues.values() for cue in its_cues]
    model = guider.model_patcher
    amounts = {}
    for applied, i in weight_patches.owners(model):
        amounts[applied, i] = _amount(applied, i, every_cue)

    _report_unused_clip(conds, every_cue)
    for cond in conds:
        its_cues = cues.get(cond["uuid"])
        on_model = its_cues[0].called if its_cues else {}
        text_parts.follow(cond, on_model, options.get(KEY, ()))
    if any(amount != 1 for amount in amounts.values()):
        guider.model_patcher = model.clone()
        weight_patches.scale(guider.model_patcher, amounts)
    try:
        return executor(*args, **kwargs)
    finally:
        guider.model_patcher = model


def _amount(applied: Applied, look: int, cues: list[Cue]) -> float:
    """Weights are the same for all of a run's prompts, so these must agree on a merged look."""
    term = applied.controls.terms(applied.adapter)[look]
    amounts = {amount_of(term, cue.called[applied][look]) for cue in cues if applied in cue.called}
    if len(amounts) > 1:
        raise SBAError(
            f"{term.look.name} is merged into the model's weights ({merged_kinds(term.look)}), so "
            "it can't act on one region or on the negative prompt alone. Put its words in every "
            "positive prompt or in no prompt, or switch it to always on."
        )
    return amounts.pop() if amounts else 1.0


def _report_unused_clip(conds: list[Cond], cues: list[Cue]) -> None:
    """Says which called looks' text-encoder parts reached none of the prompts."""
    if not cues:
        return
    reached = {adapter for cond in conds for adapter in text_parts.adapters_in(cond)}
    for applied, called in cues[0].called.items():
        if applied.adapter in reached:
            continue
        terms = zip(applied.controls.terms(applied.adapter), called, strict=True)
        names = [term.look.name for term, on in terms if term.may_act(on) and text_strengths(term)]
        if names:
            note = (
                f"Left out: the text encoder part of {', '.join(names)}. The prompts weren't "
                "encoded with the SBA node's CLIP output."
            )
            log.warning(note)
            if applied.ear and applied.node_id:  # A node without CLIP has said so itself.
                results.keep("text", [note], applied.node_id)
