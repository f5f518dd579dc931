"""The elements that a view is made of, as web/panel.js draws them."""

from collections.abc import Sequence
from typing import Any, Literal

from ...sba_core.report.drawing import COLOURS

MAX_LINE = 2000  # characters

Element = dict[str, Any]
Points = Sequence[Sequence[float]]


def line(text: str, kind: Literal["text", "quiet", "error"] = "text", **more: Any) -> Element:
    return {"text": text.strip()[:MAX_LINE], "kind": kind, **more}


def button(words: str, title: str, values: dict[str, Any], colour: str | None = None) -> Element:
    """Pressing it gives the widgets these values."""
    return {"words": words, "title": title, "values": values, "colour": colour}


def plot(
    curves: Sequence[Points], ends: tuple[str, str], caption: str = "", keys: Sequence[str] = ()
) -> Element | None:
    """Each curve is a list of (x, y), with x from 0 to 1. `keys` name the first curves."""
    heights = [y for curve in curves for _, y in curve]
    if not heights:
        return None
    low, high = min(0, *heights), max(0, *heights)
    drawn = []
    for k, points in enumerate(curves):
        key = keys[k] if k < len(keys) and points else None
        drawn.append({"points": points, "colour": COLOURS[k], "key": key})
    high = high if high > low else 1
    return {"curves": drawn, "low": low, "high": high, "ends": ends, "caption": caption}
