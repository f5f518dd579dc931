"""What a user sets when applying an adapter, and which of its looks a prompt then calls."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from . import formula
from .adapter import Adapter, Look
from .errors import SBAError
from .sdxl import block_of, progress_at
from .words import phrases, says

MAX_SLIDER = 4.0


class Prompt(NamedTuple):
    """A prompt as an adapter reads it."""

    text: str | None  # None where its words are unknown
    pooled: Tensor  # [d_c], which gates read


class UnknownWords(SBAError):
    """No look can act, as each waits for words and the prompt's are unknown."""


@dataclass(frozen=True, eq=False)
class Controls:
    strength: float = 1.0
    gate_override: float = 0.0
    sliders: Sequence[float] = ()  # Missing ones are 1, and spare ones are ignored.
    block_weights: Mapping[str, float] = field(default_factory=dict)  # by `sdxl.block_of`
    gate_prompt: Prompt | None = None  # read in place of every prompt
    always_on: Collection[int] = ()  # numbers of looks, from 1; spare ones are ignored

    def slider_values(self, adapter: Adapter) -> list[float]:
        count = len(adapter.slider_names)
        return [*self.sliders, *[1.0] * count][:count]

    def is_silent(self, adapter: Adapter) -> bool:
        return self.strength == 0 or not any(self.slider_values(adapter))

    def check(self, adapter: Adapter) -> None:
        if not all(map(math.isfinite, [self.strength, *self.block_weights.values()])):
            raise SBAError(f"{adapter.name}: strength and block weights must be finite numbers.")
        if not 0 <= self.gate_override <= 1:
            raise SBAError(f"{adapter.name}: gate_override is {self.gate_override}, not 0 to 1.")
        for name, value in zip(adapter.slider_names, self.slider_values(adapter), strict=True):
            if not abs(value) <= MAX_SLIDER:
                raise SBAError(f"{adapter.name}: the slider {name} is {value}, not -4 to 4.")

    def terms(self, adapter: Adapter) -> list["Term"]:
        """One for each look, in order."""
        sliders = self.slider_values(adapter)
        if len(adapter.looks) > 1:
            pairs = zip(adapter.looks, sliders, strict=True)
            return [Term(look, self, self.strength * slider) for look, slider in pairs]
        (look,) = adapter.looks
        if look.gate.rule == "softmax" and len(set(sliders)) == 1:  # They only scale it.
            return [Term(look, self, self.strength * sliders[0], None, self.gate_override)]
        return [Term(look, self, self.strength * any(sliders), tuple(sliders), self.gate_override)]

    def called(self, adapter: Adapter, positive: str | None, negative: str = "") -> list[bool]:
        """Which looks act on a prompt. For the negative prompt's rows, give both texts.

        Those rows follow the positive prompt, or guidance would multiply the difference.
        """
        if self.gate_prompt and self.gate_prompt.text is not None:
            positive, negative = self.gate_prompt.text, ""
        if positive is None and len(adapter.looks) == 1:
            return [True]  # as a LoRA would
        spoken = f"{positive or ''}, {negative}"
        called = []
        for number, look in enumerate(adapter.looks, 1):
            needs_words = bool(phrases(look.words)) and number not in self.always_on
            called.append(not needs_words or says(spoken, look.words))
        if positive is None and not any(called) and not self.gate_override:
            raise UnknownWords(
                f"Every look in {adapter.name} waits for its words, and the prompt's are unknown."
            )
        return called


@dataclass(frozen=True, eq=False)
class Term:
    """One look as the controls have set it: one term of the formula's sum."""

    look: Look
    controls: Controls
    strength: float  # the controls' strength, times the look's slider
    basis_sliders: tuple[float, ...] | None = None  # None where they are all alike
    basis_override: float = 0.0  # `gate_override`, where the sliders are the look's bases

    def scale(self, layer: str) -> float:
        return self.strength * self.controls.block_weights.get(block_of(layer), 1.0)

    def amount(self, called: bool, timestep: float) -> float:
        window = self.look.window.at(progress_at(timestep))
        return formula.amount(called, window, self.controls.gate_override)

    def may_act(self, called: bool) -> bool:
        """Whether it acts at any step."""
        return self.strength != 0 and (called or self.controls.gate_override > 0)


def called_anywhere(rows: Iterable[Sequence[bool]]) -> list[bool]:
    """For each look, whether any of these results of `Controls.called` calls it."""
    return [any(column) for column in zip(*rows, strict=True)]


def alone(adapter: Adapter, *chosen: int, strength: float = 1.0) -> Controls:
    """The controls that show only these sliders, counted from 0, whatever the prompt."""
    sliders = [float(k in chosen) for k in range(len(adapter.slider_names))]
    if len(adapter.looks) == 1:
        return Controls(strength, 1.0, sliders)
    return Controls(strength, 0.0, sliders, always_on=[k + 1 for k in chosen])


def look_numbers(text: str) -> frozenset[int]:
    """`always_on` as people type it, such as `1, 3`."""
    parts = text.replace(",", " ").split()
    if not all(re.fullmatch(r"[1-9][0-9]?", part) for part in parts):
        raise SBAError(f"always_on is {text[:40]!r}. It takes the numbers of looks, such as 1, 3.")
    return frozenset(map(int, parts))
