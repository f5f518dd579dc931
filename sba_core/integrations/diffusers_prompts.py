"""Hears the prompts that a Diffusers pipeline encodes, and finds them among a call's rows."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..adapter import Adapter
from ..controls import Controls, Prompt
from ..phrasebook import Phrasebook, read, signs_of
from .diffusers_text import TextBatch, adapted_encoders, report_unheard

Adapters = Callable[[], list[tuple[Adapter, Controls]]]
"""The adapters that are attached now."""


class Row(NamedTuple):
    """One row of a call. A negative row has the positive prompt that it follows, and its text."""

    positive: Prompt
    negative: str = ""


class Listener:
    """Wraps `encode_prompt`, which a pipeline calls for each picture, even with embeddings."""

    def __init__(self) -> None:
        self.contexts = Phrasebook()
        self.positives: list[Prompt] = []
        self.negatives: list[Prompt] = []
        self.pipelines: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def listen_to(self, pipeline: Any, adapters: Adapters) -> None:
        if pipeline in self.pipelines:
            return
        encode = pipeline.encode_prompt

        @functools.wraps(encode)
        def noting(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(encode).bind(*args, **kwargs).arguments
            with adapted_encoders(adapters(), pipeline, self._batches(given)):
                output = encode(*args, **kwargs)
            context, negative_context, pooled, negative_pooled = output
            self.positives = self._prompts(given, "prompt", context, pooled)
            self.negatives = self._prompts(
                given, "negative_prompt", negative_context, negative_pooled
            )
            if any(prompt.text is None for prompt in self.positives):
                report_unheard(adapters())
            return output

        self.pipelines[pipeline] = vars(pipeline).get("encode_prompt")
        pipeline.encode_prompt = noting

    def stop(self) -> None:
        for pipeline, earlier in self.pipelines.items():
            del pipeline.encode_prompt
            if earlier:
                pipeline.encode_prompt = earlier
        self.pipelines.clear()

    def rows(self, pooled: Tensor) -> list[Row]:
        """For a call's pooled texts. Pipelines lay whole batches of either kind side by side."""
        rows = []
        for i, text in enumerate(pooled.cpu()):
            row = Row(Prompt(None, text.float()))
            if self.positives:
                positive = self.positives[i % len(self.positives)]
                negative = self.negatives[i % len(self.negatives)] if self.negatives else None
                if positive.pooled.to(text).equal(text):
                    row = Row(positive)
                elif negative and negative.pooled.to(text).equal(text):
                    row = Row(positive, negative.text or "")
            rows.append(row)
        return rows

    def _batches(self, given: dict[str, Any]) -> list[TextBatch]:
        """What each text encoder is about to be given: the positives, and then the negatives."""
        contexts = given.get("prompt_embeds")
        if contexts is None:
            count = len(given["prompt"]) if isinstance(given.get("prompt"), list) else 1
            known: list[str | None] = [_text_of(given, "prompt", i / count) for i in range(count)]
            batches: list[TextBatch] = [[(positive, "") for positive in known]]
        else:
            batches = []
            known = [read(signs_of(context), [self.contexts]) for context in contexts]
        negatives = []
        for i, positive in enumerate(known):
            negatives.append((positive, _text_of(given, "negative_prompt", i / len(known))))
        return [*batches, negatives]

    def _prompts(
        self, given: dict[str, Any], kind: str, contexts: Tensor | None, pooled: Tensor | None
    ) -> list[Prompt]:
        if contexts is None or pooled is None:
            return []
        encoded_here = given.get(f"{kind}_embeds") is None
        prompts = []
        for i, context in enumerate(contexts):
            signs = signs_of(context)
            if encoded_here:
                self.contexts.add(signs, _text_of(given, kind, i / len(contexts)))
            prompts.append(Prompt(read(signs, [self.contexts]), pooled[i].detach().float().cpu()))
        return prompts


def _text_of(given: dict[str, Any], kind: str, place: float) -> str:
    """Both encoders' texts of one prompt."""
    return ", ".join(_text_at(given.get(key), place) for key in (kind, f"{kind}_2"))


def _text_at(texts: str | list[str] | None, place: float) -> str:
    """The prompt at this share of the batch, in which each is repeated for its pictures."""
    if isinstance(texts, list):
        return texts[int(place * len(texts) + 1e-6)]
    return texts or ""
