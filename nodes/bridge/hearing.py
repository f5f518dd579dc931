"""Hears the prompts that a CLIP encodes, so that their words can be read back when sampling.

A conditioning is known by its values. A key in its dict would not do: Conditioning (Concat)
keeps only the first one's dict, and many packs build their own.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import comfy.sd
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...sba_core.controls import Prompt
from ...sba_core.phrasebook import Phrasebook, Signs, read, signs_of
from .sdxl import pooled_rows

Tokens = dict[str, list[list[tuple[Any, ...]]]]
"""For each text encoder, chunks of (token, weight)."""

# A pooled text that came through an ear leads back to it, whichever node has the adapter.
_ears_by_pooled = WeakIdKeyDictionary()


class Ear:
    """What one CLIP and its clones have tokenized and encoded."""

    def __init__(self) -> None:
        self.tokens = Phrasebook()
        self.contexts = Phrasebook()

    def text_of(self, tokens: Tokens) -> str | None:
        """The prompt that gave these tokens. The encoders may each have had their own."""
        texts = []
        for chunks in tokens.values():
            text = read(_signs(chunks), [self.tokens])
            if text is None:
                return None
            texts.append(text)
        return ", ".join(dict.fromkeys(texts))


class HearingClip(comfy.sd.CLIP):
    """A CLIP that tells its ear of each prompt. Its clones do too, and its siblings don't.

    An object patch on the encoder would be lost where the host clones a CLIP without dynamic VRAM.
    """

    def __init__(self, clip: Any) -> None:
        self.__dict__.update(vars(clip))

    def clone(self, *args: Any, **kwargs: Any) -> "HearingClip":
        return HearingClip(super().clone(*args, **kwargs))

    def encode_from_tokens(
        self, tokens: Tokens, return_pooled: Any = False, return_dict: bool = False
    ) -> Any:
        output = super().encode_from_tokens(tokens, return_pooled, True)
        self._note(tokens, output["cond"], output["pooled_output"])
        if return_dict:
            return output
        return (output["cond"], output["pooled_output"]) if return_pooled else output["cond"]

    def encode_from_tokens_scheduled(self, tokens: Tokens, *args: Any, **kwargs: Any) -> Any:
        conditioning = super().encode_from_tokens_scheduled(tokens, *args, **kwargs)
        if self.use_clip_schedule:  # The host then skips `encode_from_tokens`.
            for context, options in conditioning:
                self._note(tokens, context, options["pooled_output"])
        return conditioning

    def _note(self, tokens: Tokens, context: Tensor, pooled: Tensor | None) -> None:
        ear = ear_of(self)
        text = ear.text_of(tokens) if ear else None
        if ear and text is not None and pooled is not None:
            ear.contexts.add(signs_of(context[0]), text)
            _ears_by_pooled[pooled] = ear


def hearing(clip: Any) -> Any:
    """The CLIP with an ear. `clip` may be None."""
    if clip is None or isinstance(clip, HearingClip):
        return clip
    clone, ear = HearingClip(clip.clone()), Ear()
    clone.tokenizer = copy.copy(clip.tokenizer)
    clone.tokenizer.tokenize_with_weights = _tokenizing(clip.tokenizer.tokenize_with_weights, ear)
    clone.tokenizer.sba_ear = ear
    return clone


def ear_of(clip: Any) -> Ear | None:
    return None if clip is None else getattr(clip.tokenizer, "sba_ear", None)


def prompts_of(
    context: Tensor, options: dict[str, Any], ears: Iterable[Ear | None]
) -> list[Prompt]:
    """One for each row of a conditioning, which nearly always has one."""
    pooled = pooled_rows(options)
    books = [ear.contexts for ear in {*ears, _ears_by_pooled.get(pooled)} if ear]
    prompts = []
    for row in range(max(len(context), len(pooled))):
        text = read(signs_of(context[row % len(context)]), books) if books else None
        prompts.append(Prompt(text, pooled[row % len(pooled)].float().cpu()))
    return prompts


def first_prompt(conditioning: list[Any], ears: Iterable[Ear | None] = ()) -> Prompt:
    """Of a CONDITIONING."""
    context, options = conditioning[0]
    return prompts_of(context, options, ears)[0]


def _tokenizing(tokenize: Callable[..., Tokens], ear: Ear) -> Callable[..., Tokens]:
    def noting(text: str, *args: Any, **kwargs: Any) -> Tokens:
        tokens = tokenize(text, *args, **kwargs)
        for chunks in tokens.values():
            ear.tokens.add(_signs(chunks), text)
        return tokens

    return noting


def _signs(chunks: list[list[tuple[Any, ...]]]) -> Signs:
    """The tokens less their weights. A textual inversion has vectors in place of tokens."""
    tokens = [token for chunk in chunks for token, *_ in chunk]
    return tuple(token if isinstance(token, int | str) else None for token in tokens)
