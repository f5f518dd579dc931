"""The labelled grid of saves × strengths × prompts, from which the best save is picked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from .. import metadata as keys
from ..adapter import Adapter
from ..controls import Controls
from ..errors import SBAError
from ..file_format import load_adapter, load_outline
from ..training.saves import saves_of
from .drawing import grid

MAX_PICTURES = 400
MAX_STRENGTH = 100
MAX_PIXELS = 32_000_000  # in all of a grid's pictures; a larger one is scaled down

Draw = Callable[[Adapter | None, float, str], Image.Image]
"""A host's sampler: one picture from an adapter, its strength and a prompt, always on one seed."""


@dataclass(frozen=True)
class Comparison:
    """A column for the base model and for each file, and a row for each prompt and strength."""

    files: Sequence[Path]
    strengths: Sequence[float]
    prompts: Sequence[str]
    negative: str = ""

    def __post_init__(self) -> None:
        if not (self.files and self.strengths and self.prompts):
            raise SBAError("A grid needs at least one adapter, one strength and one prompt.")
        for strength in self.strengths:
            if not abs(strength) <= MAX_STRENGTH:
                raise SBAError(f"A strength is {strength}, not -{MAX_STRENGTH} to {MAX_STRENGTH}.")
        if self.cells > MAX_PICTURES:
            raise SBAError(
                f"This grid has {self.cells} pictures; the limit is {MAX_PICTURES}. "
                "Give fewer saves, strengths or prompts."
            )

    @property
    def cells(self) -> int:
        return (1 + len(self.files)) * len(self.strengths) * len(self.prompts)

    @cached_property
    def outlines(self) -> list[Adapter]:
        """The files without their weights, for checks that must come before the wait."""
        return [load_outline(file) for file in self.files]

    def remarks(self) -> list[str]:
        """A line for each prompt that calls no look, and so shows the base model."""
        lines = []
        for prompt in self.prompts:
            idle = [outline for outline in self.outlines if not self._calls_a_look(outline, prompt)]
            if idle:
                words = ", ".join(look.words for look in idle[-1].looks)
                lines.append(
                    f'"{prompt}" calls no look in {len(idle)} of {len(self.files)} files, which '
                    f"then show the base model. Their words: {words}"
                )
        return lines

    def draw(self, draw: Draw, count: Callable[[int, int], None]) -> Image.Image:
        """Samples the grid, with one file in memory at a time and no picture drawn twice."""
        rows = [(prompt, strength) for prompt in self.prompts for strength in self.strengths]
        base = {}
        for prompt in self.prompts:
            base[prompt] = self._scaled(draw(None, 0.0, prompt))
            count(len(base), self.cells)

        table = [[base[prompt]] for prompt, _ in rows]
        for file in self.files:
            adapter = load_adapter(file)
            for pictures, (prompt, strength) in zip(table, rows, strict=True):
                if strength and self._calls_a_look(adapter, prompt):
                    pictures.append(self._scaled(draw(adapter, strength, prompt)))
                else:
                    pictures.append(base[prompt])
                count(sum(map(len, table)), self.cells)
        labels = [(prompt, f"strength {strength:g}") for prompt, strength in rows]
        return grid(table, ["base model", *self._headings()], labels)

    def _headings(self) -> list[str]:
        """Each file's name, with its step if it is known, and its folder if the name is shared."""
        names = [file.stem for file in self.files]
        headings = []
        for file, outline in zip(self.files, self.outlines, strict=True):
            name = file.stem if names.count(file.stem) == 1 else f"{file.parent.name}/{file.stem}"
            step = outline.metadata.get(keys.STEPS)
            headings.append(f"step {step}: {name}" if step else name)
        return headings

    def _scaled(self, picture: Image.Image) -> Image.Image:
        scale = math.sqrt(MAX_PIXELS / (self.cells * picture.width * picture.height))
        if scale >= 1:
            return picture
        size = int(picture.width * scale), int(picture.height * scale)
        return picture.resize(size, Image.Resampling.LANCZOS)

    def _calls_a_look(self, adapter: Adapter, prompt: str) -> bool:
        """Whether any look acts on the prompt, or on the negative one."""
        return any(Controls().called(adapter, prompt, self.negative))


def with_saves(file: Path) -> list[Path]:
    """An adapter or any one of its saves, with the rest of its latest run, from first to last."""
    is_save = file.parent.suffix == ".saves"
    output = file.parent.with_suffix(".safetensors") if is_save else file
    run = saves_of(output)
    if output.exists():
        run.append(output)
    return run if file in run else [file, *run]
