"""Labelled sheets and line plots, drawn with Pillow so that the pack needs no plotting library."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

PAPER, INK, RULE = "#ffffff", "#22252b", "#dfe2e6"
# web/plot.js has the same list, so a basis keeps its colour from the node to the picture.
COLOURS = (
    "#4e9cf5", "#f58a3c", "#3fbf7f", "#e5579b", "#a07cf0", "#d4b021", "#2ec4cc", "#ef5a5a",
    "#8fb339", "#b5835a", "#7d8bd9", "#e09ec7", "#5aa89a", "#c9702f", "#9aa0a6", "#c15fd6",
)  # fmt: skip


@dataclass(frozen=True)
class Panel:
    """One curve for each basis, from 0 to 1, over evenly spaced points."""

    title: str
    axis: str
    ticks: Sequence[str]  # one for each point; empty ones are left out
    curves: Sequence[Sequence[float]]


def _write(pen: ImageDraw.ImageDraw, at: tuple[float, float], text: str, size: int, room: float,
           anchor: str = "lm") -> float:  # fmt: skip
    """Writes one line, cut to `room` pixels, and returns its width."""
    font, text = ImageFont.load_default(size), " ".join(text[:300].split())
    while len(text) > 4 and pen.textlength(text, font) > room:
        text = text[:-4] + "..."
    pen.text(at, text, INK, font, anchor)
    return pen.textlength(text, font)


def sheet(pictures: Sequence[Image.Image], labels: Sequence[str]) -> Image.Image:
    """Pictures of one size in rows, each above its label."""
    width, height = pictures[0].size
    most = 6 if width <= 512 else 3
    rows = -(-len(pictures) // most)
    columns = -(-len(pictures) // rows)
    size = max(14, width // 22)
    gap, cell = size // 2, height + 2 * size
    page = Image.new("RGB", (columns * (width + gap) + gap, rows * cell + gap), PAPER)
    pen = ImageDraw.Draw(page)
    for i, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        x, y = gap + i % columns * (width + gap), gap + i // columns * cell
        page.paste(picture, (x, y))
        _write(pen, (x + width / 2, y + height + size), label, size, width, "mm")
    return page


def plot(panel: Panel, labels: Sequence[str]) -> Image.Image:
    # Pillow doesn't smooth lines, so this is drawn at twice the size.
    page = Image.new("RGB", (1440, 800), PAPER)
    pen = ImageDraw.Draw(page)
    left, top, right, bottom = 100, 100, 1060, 680
    _write(pen, (left, 45), panel.title, 32, 1300)
    _write(pen, ((left + right) / 2, 765), panel.axis, 26, 900, "mm")
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = bottom + (top - bottom) * share
        pen.line([(left, y), (right, y)], RULE, 2)
        _write(pen, (left - 14, y), f"{share:g}", 24, 80, "rm")
    count = len(panel.ticks)
    xs = [left + (right - left) * (i + 0.5) / count for i in range(count)]
    for x, tick in zip(xs, panel.ticks, strict=True):
        _write(pen, (x, bottom + 30), tick, 24, (right - left) / sum(map(bool, panel.ticks)), "mm")
    for k, (curve, label) in enumerate(zip(panel.curves, labels, strict=True)):
        points = [(x, bottom + (top - bottom) * v) for x, v in zip(xs, curve, strict=True)]
        pen.line(points, COLOURS[k], 6, "curve")
        for x, y in points:
            pen.ellipse([x - 7, y - 7, x + 7, y + 7], COLOURS[k])
        pen.rounded_rectangle(
            [right + 30, top + 38 * k - 10, right + 60, top + 38 * k + 10], 5, COLOURS[k]
        )
        _write(pen, (right + 74, top + 38 * k), label, 26, 290)
    return page.reduce(2)
