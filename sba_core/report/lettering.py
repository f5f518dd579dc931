"""Writes labels on pictures, wrapped or shortened to the room that they have.

The font comes with the pack, so that Latin, Greek, Cyrillic, Chinese, Japanese and Korean labels
look the same on every machine.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path

from PIL import ImageDraw, ImageFont

FONT_FILE = Path(__file__).with_name("font") / "wqy-microhei.woff"
INK = "#22252b"
ELLIPSIS = "…"
LINE_SPACING = 1.3
LONGEST = 600  # characters; more than any label has room for


@lru_cache(maxsize=8)
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FILE, size, layout_engine=ImageFont.Layout.BASIC)


def line_height(size: int) -> int:
    return round(size * LINE_SPACING)


def write(
    pen: ImageDraw.ImageDraw,
    at: tuple[float, float],
    lines: Sequence[str],
    size: int,
    align: str = "m",
) -> None:
    """Writes lines downwards from `at`, which is their left (l), middle (m) or right (r)."""
    x, top = at
    for number, line in enumerate(lines):
        y = top + (number + 0.5) * line_height(size)
        pen.text((x, y), line, INK, _font(size), f"{align}m")


def fit(text: str, size: int, width: float, most_lines: int) -> list[str]:
    """The text as lines of at most `width` pixels. If it is too long, its middle is left out."""
    text = _one_line(text)
    if len(text) <= LONGEST:
        lines = _wrap(text, size, width)
        if len(lines) <= most_lines:
            return lines
    fitting, too_many = 0, min(len(text), LONGEST)
    while too_many - fitting > 1:
        kept = (fitting + too_many) // 2
        if len(_wrap(_without_middle(text, kept), size, width)) <= most_lines:
            fitting = kept
        else:
            too_many = kept
    return _wrap(_without_middle(text, fitting), size, width)


def fit_all(texts: Sequence[str], size: int, width: float, most_lines: int) -> list[list[str]]:
    """Each text as `fit` gives it. Those that would then look alike show where they differ."""
    texts = [_one_line(text) for text in texts]
    fitted = [fit(text, size, width, most_lines) for text in texts]
    distinct = []
    for text, lines in zip(texts, fitted, strict=True):
        alike = {other for other, shown in zip(texts, fitted, strict=True) if shown == lines}
        others = alike - {text}
        distinct.append(
            fit(_difference(text, others), size, width, most_lines) if others else lines
        )
    return distinct


def _one_line(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _without_middle(text: str, kept: int) -> str:
    start = kept // 2
    end = len(text) - (kept - start)
    return text[:start].rstrip() + ELLIPSIS + text[end:].lstrip()


def _difference(text: str, others: set[str]) -> str:
    """The text from the word at which it parts from the most similar of the others."""
    shared = max(len(commonprefix([text, other])) for other in others)
    word_start = text.rfind(" ", max(0, shared - 12), shared) + 1
    return ELLIPSIS + text[word_start or max(0, shared - 2) :]


def _wrap(text: str, size: int, width: float) -> list[str]:
    """Breaks at spaces, and inside a word only if it is wider than a line."""
    lines = []
    while text:
        end = _characters_that_fit(text, size, width)
        space = text.rfind(" ", 0, end + 1)
        if end < len(text) and space > 0:
            end = space
        lines.append(text[:end])
        text = text[end:].lstrip()
    return lines


def _characters_that_fit(text: str, size: int, width: float) -> int:
    """At least one."""
    used = 0.0
    for count, character in enumerate(text):
        used += _advance(character, size)
        if used > width:
            return max(1, count)
    return len(text)


@lru_cache(maxsize=4096)
def _advance(character: str, size: int) -> float:
    return _font(size).getlength(character)
