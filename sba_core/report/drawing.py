"""Labelled sheets, grids and line plots, drawn with Pillow and no plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw

from .lettering import INK as INK
from .lettering import fit, fit_all, line_height, write

PAPER, RULE = "#ffffff", "#dfe2e6"
# web/plot.js has the same list, so a basis keeps its colour from the node to the picture.
COLOURS = (
    "#4e9cf5", "#f58a3c", "#3fbf7f", "#e5579b", "#a07cf0", "#d4b021", "#2ec4cc", "#ef5a5a",
    "#8fb339", "#b5835a", "#7d8bd9", "#e09ec7", "#5aa89a", "#c9702f", "#9aa0a6", "#c15fd6",
)  # fmt: skip
LABEL_LINES = 4

# Pillow doesn't smooth lines, so a plot is drawn at twice its size. These are in those pixels.
PLOT_SIZE = 1440, 800
LEFT, TOP, RIGHT, BOTTOM = 100, 110, 1060, 660


@dataclass(frozen=True)
class Panel:
    """One plot: a curve for each basis, from 0 to 1, over evenly spaced points."""

    title: str
    axis: str
    ticks: Sequence[str]  # one for each point; empty ones are left out
    curves: Sequence[Sequence[float]]


def sheet(pictures: Sequence[Image.Image], labels: Sequence[str]) -> Image.Image:
    """Pictures of one size in rows, each above its label."""
    width, height = pictures[0].size
    rows = math.ceil(len(pictures) / (6 if width <= 512 else 3))
    columns = math.ceil(len(pictures) / rows)
    size = _text_size(width)
    gap = size // 2
    fitted = fit_all(labels, size, width, LABEL_LINES)
    cell_height = height + _height(fitted, size) + 2 * gap

    page = Image.new("RGB", (columns * (width + gap) + gap, rows * cell_height + gap), PAPER)
    pen = ImageDraw.Draw(page)
    for place, (picture, lines) in enumerate(zip(pictures, fitted, strict=True)):
        row, column = divmod(place, columns)
        x = gap + column * (width + gap)
        y = gap + row * cell_height
        page.paste(picture, (x, y))
        write(pen, (x + width / 2, y + height + gap / 2), lines, size)
    return page


def grid(
    rows: Sequence[Sequence[Image.Image]],
    column_labels: Sequence[str],
    row_labels: Sequence[tuple[str, str]],
) -> Image.Image:
    """Pictures of one size as a table. Each row's label, on its left, is a text and a footnote."""
    width, height = rows[0][0].size
    size = _text_size(width)
    gap = size // 2
    headings = fit_all(column_labels, size, width, LABEL_LINES)
    margin = 12 * size  # the row labels' width
    room = max(2, height // line_height(size) - 2)
    sides = fit_all([text for text, _ in row_labels], size, margin, room)
    left = margin + 2 * gap
    top = _height(headings, size) + 2 * gap

    page_size = left + len(headings) * (width + gap), top + len(rows) * (height + gap)
    page = Image.new("RGB", page_size, PAPER)
    pen = ImageDraw.Draw(page)
    for column, lines in enumerate(headings):
        x = left + column * (width + gap)
        write(pen, (x + width / 2, top - gap - len(lines) * line_height(size)), lines, size)
    for row, pictures in enumerate(rows):
        y = top + row * (height + gap)
        lines = sides[row] + fit(row_labels[row][1], size, margin, 1)
        write(pen, (gap, y + (height - len(lines) * line_height(size)) / 2), lines, size, "l")
        for column, picture in enumerate(pictures):
            page.paste(picture, (left + column * (width + gap), y))
    return page


def plot(panel: Panel, labels: Sequence[str]) -> Image.Image:
    """The panel's curves, with a label for each."""
    page = Image.new("RGB", PLOT_SIZE, PAPER)
    pen = ImageDraw.Draw(page)
    title = fit(panel.title, 30, PLOT_SIZE[0] - LEFT - 30, 2)
    write(pen, (LEFT, TOP / 2 - 5 - len(title) * line_height(30) / 2), title, 30, "l")
    step = (RIGHT - LEFT) / len(panel.ticks)
    xs = [LEFT + step * (place + 0.5) for place in range(len(panel.ticks))]
    _draw_axes(pen, panel, xs)
    for number, curve in enumerate(panel.curves):
        points = [(x, _level(share)) for x, share in zip(xs, curve, strict=True)]
        pen.line(points, COLOURS[number], 6, "curve")
        for x, y in points:
            pen.ellipse([x - 7, y - 7, x + 7, y + 7], COLOURS[number])
    _draw_legend(pen, labels)
    return page.reduce(2)


def _text_size(picture_width: int) -> int:
    return max(14, picture_width // 22)


def _height(labels: Sequence[Sequence[str]], size: int) -> int:
    """That of the tallest label."""
    return max(map(len, labels)) * line_height(size)


def _level(share: float) -> float:
    return BOTTOM + (TOP - BOTTOM) * share


def _draw_axes(pen: ImageDraw.ImageDraw, panel: Panel, xs: Sequence[float]) -> None:
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = _level(share)
        pen.line([(LEFT, y), (RIGHT, y)], RULE, 2)
        write(pen, (LEFT - 14, y - line_height(24) / 2), [f"{share:g}"], 24, "r")
    room = 0.9 * (RIGHT - LEFT) / max(1, sum(map(bool, panel.ticks)))
    for x, lines in zip(xs, fit_all(panel.ticks, 24, room, 2), strict=True):
        write(pen, (x, BOTTOM + 14), lines, 24)
    write(pen, ((LEFT + RIGHT) / 2, BOTTOM + 90), fit(panel.axis, 26, RIGHT - LEFT, 1), 26)


def _draw_legend(pen: ImageDraw.ImageDraw, labels: Sequence[str]) -> None:
    size = 26
    most_lines = min(3, 16 // max(1, len(labels))) or 1
    y = TOP - line_height(size) / 2
    for number, lines in enumerate(fit_all(labels, size, 290, most_lines)):
        pen.rounded_rectangle([RIGHT + 30, y + 7, RIGHT + 60, y + 27], 5, COLOURS[number])
        write(pen, (RIGHT + 74, y), lines, size, "l")
        y += max(1, len(lines)) * line_height(size) + 6
