"""Which looks act on each conditioning of a run. The negative prompt follows the positive.

CFG multiplies whatever differs between the two, so a look on only one side burns the picture.
Where positives differ in their looks, as regions do, each gets its own copy of the negative.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from ...sba_core.controls import Prompt
from .applied import Applied
from .hearing import prompts_of

Cond = dict[str, Any]
"""One conditioning, as the host's guider holds it."""

PLACE = ("area", "mask", "mask_strength", "set_area_to_bounds", "default")
STARTS, ENDS = ("start_percent", "clip_start_percent"), ("end_percent", "clip_end_percent")


@dataclass(frozen=True, eq=False)
class Cue:
    """What the adapters do on one row of a conditioning."""

    prompt: Prompt  # that the gates read
    called: dict[Applied, list[bool]]  # by look, for each adapter that is on this conditioning
    hooks: dict[Applied, Any]  # the hook of each that came by one, for its keyframes

    def acts_as(self, other: "Cue") -> bool:
        if self.called != other.called or self.hooks.keys() != other.hooks.keys():
            return False
        for applied, hook in self.hooks.items():
            if hook.hook_keyframe is not other.hooks[applied].hook_keyframe:
                return False
        return not self._reads_pooled() or self.prompt.pooled.equal(other.prompt.pooled)

    def _reads_pooled(self) -> bool:
        for applied, called in self.called.items():
            controls = applied.controls
            for term, is_called in zip(controls.terms(applied.adapter), called, strict=True):
                learnt = term.look.gated and term.look.gate.weight is not None
                if learnt and term.may_act(is_called) and not controls.gate_prompt:
                    return True
        return False


class Guidance:
    """The cues of a run, by conditioning. Making it may add negatives to `conds`."""

    def __init__(self, conds: dict[str, list[Cond]], on_model: Sequence[Applied]) -> None:
        everything = list(chain.from_iterable(conds.values()))
        hooked = chain.from_iterable(map(_hooks_on, everything))
        self.on_model = on_model
        self.applied = list(dict.fromkeys([*on_model, *hooked]))
        ears = [applied.ear for applied in self.applied]
        self._prompts = {}
        for cond in everything:
            self._prompts[cond["uuid"]] = prompts_of(cond["cross_attn"], cond, ears)

        positives = conds.get("positive") or everything  # A custom guider may have other names.
        self._second = self._text_of(conds.get("middle", []))  # DualCFGGuider's other positive
        self.cues = {cond["uuid"]: self._leading(cond) for cond in positives}
        self.positives = list(chain.from_iterable(self.cues.values()))
        if not conds.get("positive"):
            return
        for kind in conds.keys() - {"positive"}:
            negatives, conds[kind] = conds[kind], []
            unmatched = [cond for cond in positives if not _has_own(cond, negatives)]
            for negative in negatives:
                conds[kind] += self._follow(negative, positives, unmatched or positives)

    def _text_of(self, conds: list[Cond]) -> str:
        texts = []
        for cond in conds:
            for prompt in self._prompts[cond["uuid"]]:
                texts.append(prompt.text)
        return ", ".join(filter(None, texts))

    def _cue_for(self, prompt: Prompt, hooks: dict[Applied, Any], negative: str = "") -> Cue:
        called = {a: a.called(prompt.text, negative) for a in (*self.on_model, *hooks)}
        return Cue(prompt, called, hooks)

    def _leading(self, positive: Cond) -> list[Cue]:
        cues = []
        for prompt in self._prompts[positive["uuid"]]:
            if prompt.text is not None and self._second:
                prompt = prompt._replace(text=f"{prompt.text}, {self._second}")
            cues.append(self._cue_for(prompt, _hooks_on(positive)))
        return cues

    def _following(self, negative: Cond, positive: Cond) -> list[Cue]:
        leading, own = self.cues[positive["uuid"]], self._prompts[negative["uuid"]]
        cues = []
        for row in range(max(len(leading), len(own))):
            lead = leading[row % len(leading)]
            hooks = lead.hooks | _hooks_on(negative)
            cues.append(self._cue_for(lead.prompt, hooks, own[row % len(own)].text or ""))
        return cues

    def _follow(self, negative: Cond, positives: list[Cond], unmatched: list[Cond]) -> list[Cond]:
        """Gives a negative its cues. Returns it, or the copies that take its place.

        `unmatched` are the positives whose region has no negative of its own.
        """
        if _has_place(negative):
            positives = [max(positives, key=partial(_same_place, negative))]
        else:
            positives = unmatched
        cues = [self._following(negative, positive) for positive in positives]
        if _has_place(negative) or not self._needs_copies(cues, positives):
            self.cues[negative["uuid"]] = cues[0]
            return [negative]
        copies = [_placed_as(negative, positive) for positive in positives]
        for copy, its_cues in zip(copies, cues, strict=True):
            self.cues[copy["uuid"]] = its_cues
        return copies

    def _needs_copies(self, cues: list[list[Cue]], positives: list[Cond]) -> bool:
        for its_cues, positive in zip(cues, positives, strict=True):
            if not _alike(its_cues, cues[0]):
                return True
            # The host would copy the negative into this area itself, under the positive's uuid.
            if _has_area(positive) and not _alike(its_cues, self.cues[positive["uuid"]]):
                return True
        return False


def _alike(cues: list[Cue], others: list[Cue]) -> bool:
    return len(cues) == len(others) and all(map(Cue.acts_as, cues, others))


def _hooks_on(cond: Cond) -> dict[Applied, Any]:
    hooks = cond["hooks"].hooks if cond.get("hooks") else []
    return {hook.sba_applied: hook for hook in hooks if hasattr(hook, "sba_applied")}


def _has_area(cond: Cond) -> bool:
    return "area" in cond or bool(cond.get("set_area_to_bounds"))


def _has_place(cond: Cond) -> bool:
    return "area" in cond or "mask" in cond or "default" in cond


def _has_own(positive: Cond, negatives: list[Cond]) -> bool:
    """Whether it has an area, to which the host would add no copy of the negative."""
    return _has_area(positive) and any(_same_place(cond, positive)[0] for cond in negatives)


def _same_place(negative: Cond, positive: Cond) -> tuple[bool, bool]:
    """Orders positives for a negative with a region: the same region, and then the whole."""
    same = all(_equal(negative.get(key), positive.get(key)) for key in ("area", "mask", "default"))
    return same, not _has_place(positive)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.cpu().equal(other.cpu())
    return type(one) is type(other) and one == other


def _placed_as(negative: Cond, positive: Cond) -> Cond:
    """A copy of the negative that counts just where, when and as much as the positive does."""
    taken = list(PLACE)
    if _has_area(positive):  # as in the host's own copies
        taken += ["control", "hooks"]
    elif positive.get("control_apply_to_uncond") and not negative.get("control"):
        taken.append("control")
    copy = negative | {"uuid": uuid.uuid4()}
    for key in taken:
        copy.pop(key, None)
        if key in positive:
            copy[key] = positive[key]
    copy["strength"] = negative.get("strength", 1.0) * positive.get("strength", 1.0)
    for cond in (negative, positive):
        for key in cond.keys() & STARTS:
            copy["start_percent"] = max(copy.get("start_percent", 0.0), cond[key])
        for key in cond.keys() & ENDS:
            copy["end_percent"] = min(copy.get("end_percent", 1.0), cond[key])
    return copy
