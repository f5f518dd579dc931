"""Looks' text-encoder parts, which act on the prompts that call their look.

A prompt is encoded before anyone knows whether it will be the negative, which follows the
positive's looks. So each encoding is remembered, and a run can ask for it again under its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...sba_core.adapter import Adapter
from ...sba_core.controls import UnknownWords
from ...sba_core.lora.host_parts import amount_of, text_strengths
from . import weight_patches
from .applied import Applied
from .guidance import Cond
from .hearing import HearingClip, Tokens, ear_of

CHUNK = 77  # tokens
MAX_VARIANTS = 20  # that are kept of one prompt; a Basis Sheet may need 18

Called = Mapping[Applied, Sequence[bool]]
"""The adapters that a prompt is encoded under, and which looks of each it calls."""

_encodings = WeakIdKeyDictionary()  # by the pooled text that each gave


class _ClipWithParts(HearingClip):
    """Its patcher has every look's part. Each prompt gets a clone that has only those it calls."""

    def __init__(self, clip: Any, applied: Sequence[Applied]) -> None:
        super().__init__(clip)
        self.sba_applied = tuple(applied)

    def clone(self, *args: Any, **kwargs: Any) -> "_ClipWithParts":
        return _ClipWithParts(super().clone(*args, **kwargs), self.sba_applied)

    def encode_from_tokens(
        self, tokens: Tokens, return_pooled: Any = False, return_dict: bool = False
    ) -> Any:
        called = self.called_by(tokens)
        output = self.under(called).encode_from_tokens(tokens, return_pooled, return_dict)
        if return_pooled is True:
            context, pooled = (output["cond"], output["pooled_output"]) if return_dict else output
            if pooled is not None:
                _encodings[pooled] = _Encoding(self, tokens, context)
        return output

    def encode_from_tokens_scheduled(self, tokens: Tokens, *args: Any, **kwargs: Any) -> Any:
        if not self.use_clip_schedule:  # The host then goes on to `encode_from_tokens`.
            return super().encode_from_tokens_scheduled(tokens, *args, **kwargs)
        clip = self.under(self.called_by(tokens))
        return clip.encode_from_tokens_scheduled(tokens, *args, **kwargs)

    def called_by(self, tokens: Tokens) -> dict[Applied, list[bool]]:
        ear = ear_of(self)
        text = ear.text_of(tokens) if ear else None
        called = {}
        for applied in self.sba_applied:
            try:
                called[applied] = applied.controls.called(applied.adapter, text)
            except UnknownWords:  # The sampler says so, if this prompt turns out to be a positive.
                called[applied] = [False] * len(applied.adapter.looks)
        return called

    def under(self, called: Called) -> Any:
        """A CLIP with just these looks' parts."""
        clip = super().clone()
        amounts = dict.fromkeys(weight_patches.owners(clip.patcher), 0.0)
        for applied, looks in called.items():
            if applied not in self.sba_applied:
                _add(clip, applied)
            for i, term in enumerate(applied.controls.terms(applied.adapter)):
                amounts[applied, i] = amount_of(term, looks[i])
        weight_patches.scale(clip.patcher, amounts)
        return clip


@dataclass(eq=False)
class _Encoding:
    """One prompt as a `_ClipWithParts` encoded it."""

    clip: _ClipWithParts
    tokens: Tokens
    context: Tensor
    variants: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def again(self, on_model: Called, taken_off: Sequence[Adapter]) -> tuple[Tensor, Tensor] | None:
        """Its context and pooled text as a run wants them, or None if they are so already."""
        own = self.clip.called_by(self.tokens)
        wanted: dict[Applied, Sequence[bool]] = {}
        for applied, looks in own.items():
            if applied.adapter in taken_off:
                wanted |= {a: on_model[a] for a in on_model if a.adapter is applied.adapter}
            else:
                wanted[applied] = on_model.get(applied, looks)
        acting = _acting(wanted)
        if acting == _acting(own):
            return None
        if acting not in self.variants:
            if len(self.variants) == MAX_VARIANTS:
                self.variants.clear()
            self.variants[acting] = self.clip.under(wanted).encode_from_tokens(self.tokens, True)
        return self.variants[acting]


def with_parts(clip: Any, applied: Applied) -> tuple[Any, list[str]]:
    """The CLIP with the adapter's parts, and the layers of them that it doesn't have."""
    carried = getattr(clip, "sba_applied", ())
    replaced = [a for a in carried if a.provisional and a.adapter is applied.adapter]
    clone = _ClipWithParts(clip.clone(), [*(a for a in carried if a not in replaced), applied])
    weight_patches.remove(clone.patcher, replaced)
    return clone, _add(clone, applied)


def follow(cond: Cond, on_model: Called, taken_off: Sequence[Adapter]) -> None:
    """Gives a run's conditioning the parts of the looks that act on it in the UNet.

    The adapters in `taken_off` have changed their settings, or gone, since the prompt's CLIP.
    """
    first = _encoding_of(cond)
    if first is None:
        return
    pieces: list[Tensor] = []
    for encoding, context in _joined_from(cond["cross_attn"], first):
        variant = encoding and encoding.again(on_model, taken_off)
        if variant and not pieces:
            cond["pooled_output"] = variant[1]
        pieces.append(variant[0] if variant else context)
    cond["cross_attn"] = torch.cat(pieces, 1)


def adapters_in(cond: Cond) -> list[Adapter]:
    """Those whose parts its CLIP had."""
    encoding = _encoding_of(cond)
    return [applied.adapter for applied in encoding.clip.sba_applied] if encoding else []


def _encoding_of(cond: Cond) -> _Encoding | None:
    pooled = cond.get("pooled_output")
    return None if pooled is None else _encodings.get(pooled)


def _joined_from(context: Tensor, first: _Encoding) -> list[tuple[_Encoding | None, Tensor]]:
    """The prompts that Conditioning (Concat) has joined. A chunk of no known prompt has None."""
    known = [first]
    known += [e for e in _encodings.values() if e.clip.sba_applied == first.clip.sba_applied]
    found = []
    while context.shape[1]:
        opening = _opening(context, known)
        length = opening.context.shape[1] if opening else CHUNK
        found.append((opening, context[:, :length]))
        context = context[:, length:]
    return found


def _opening(context: Tensor, known: list[_Encoding]) -> _Encoding | None:
    for encoding in known:
        if encoding.context.equal(context[:, : encoding.context.shape[1]].to(encoding.context)):
            return encoding
    return None


def _add(clip: Any, applied: Applied) -> list[str]:
    missing = []
    for i, term in enumerate(applied.controls.terms(applied.adapter)):
        missing += weight_patches.add(clip.patcher, term.look, text_strengths(term), (applied, i))
    return missing


def _acting(called: Called) -> tuple[tuple[object, float], ...]:
    """Each part that acts, with its strength."""
    acting = []
    for applied, looks in called.items():
        for term, is_called in zip(applied.controls.terms(applied.adapter), looks, strict=True):
            strength = max(text_strengths(term).values(), default=0) * amount_of(term, is_called)
            if strength:
                acting.append((term.look.host_part, strength))
    return tuple(acting)
