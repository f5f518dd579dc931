"""Finds pictures in a labelled grid."""

import numpy as np


def cells_of(page, side=64):
    """The page's square pictures as `[rows][columns]` arrays. They are under 300 pixels wide."""
    page, gap = np.asarray(page), 7
    left = 12 * 14 + 2 * gap
    xs = range(left, page.shape[1], side + gap)
    ys = range(page.shape[0] - side - gap, 0, -(side + gap))
    rows = [[page[y : y + side, x : x + side] for x in xs] for y in ys]
    return [row for row in reversed(rows) if (row[0] != 255).any(2).mean() > 0.9]
