"""Sheets, grids and plots."""

import numpy as np
from PIL import Image

from sba_core.report.drawing import Panel, grid, plot, sheet

LONG = "a red heart in the meadow, " * 20
COLOURS = [(200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 0)]
PICTURES = [Image.new("RGB", (96, 64), colour) for colour in COLOURS]


def corners(page):
    """The top left corner of each picture, which must be there whole."""
    found = []
    for colour in COLOURS:
        ys, xs = (np.asarray(page) == colour).all(2).nonzero()
        assert len(xs) == 96 * 64
        found.append((xs.min(), ys.min()))
    return found


def test_long_labels_make_room_and_cover_no_picture():
    short, long = sheet(PICTURES, ["a"] * 4), sheet(PICTURES, [LONG] * 4)
    assert corners(short) == corners(long)
    assert long.height > short.height


def test_a_grid_keeps_its_rows_and_columns():
    page = grid([PICTURES[:2], PICTURES[2:]], [LONG, "b"], [(LONG, "one"), ("", "two")])
    (left, top), (right, top_too), (left_too, bottom), last = corners(page)
    assert left == left_too < right and top == top_too < bottom and last == (right, bottom)


def test_plots_of_prompts_that_differ_in_their_last_word_differ():
    def titled(word):
        return plot(Panel(f'Shares for "{LONG}{word}"', "steps", ["1", "2"], [[0, 1]]), ["basis"])

    assert titled("ink") != titled("neon")
