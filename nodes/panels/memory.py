"""Keeps each look's sliders and switch with it, when looks come, go or change places.

Widgets hold values by place, so the workflow also stores whose they are: one record for each
look, in order. A look that has gone keeps its values in its record, in case it comes back.
"""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ...sba_core.adapter import MAX_LOOKS
from ...sba_core.controls import MAX_SLIDER


class Seat(NamedTuple):
    """A look's identity, and how many sliders it has."""

    name: str
    origin: str  # the id of the node that brings it, which tells apart looks of one name
    sliders: int


class Widgets(NamedTuple):
    """What the widgets hold, and the records that go with them."""

    sliders: list[float]
    always_on: Collection[int]
    memory: Any


class _Remembered(NamedTuple):
    name: str
    origin: str
    values: list[float]
    on: bool


def reseated(now: Widgets, seats: Sequence[Seat]) -> Widgets:
    """The widgets' values for these looks. With no sound memory, values stay where they are."""
    records = [seat._asdict() for seat in seats]
    try:
        kept = _recalled(now)
    except (TypeError, KeyError, ValueError):  # The workflow is from 0.1.0, or damaged.
        return now._replace(memory=records)

    found: dict[int, _Remembered] = {}
    for same_origin in (True, False):  # Pasting nodes gives them new ids.
        for i, seat in enumerate(seats):
            for look in kept:
                fits = look.name == seat.name and (look.origin == seat.origin or not same_origin)
                if fits and i not in found:
                    found[i] = look
                    kept.remove(look)
                    break

    sliders: list[float] = []
    for i, seat in enumerate(seats):
        values = found[i].values if i in found else [1.0]
        # A look has one slider among others, and one for each basis when it is alone.
        sliders += values if len(values) == seat.sliders else [fmean(values)] * seat.sliders
    sliders += [1.0] * (len(now.sliders) - len(sliders))
    always_on = {i + 1 for i, look in found.items() if look.on}
    gone = [look._asdict() for look in kept if look.on or set(look.values) != {1}]
    return Widgets(sliders, always_on, records + gone[:MAX_LOOKS])


def _recalled(now: Widgets) -> list[_Remembered]:
    kept = []
    rest = now.sliders
    for number, record in enumerate(now.memory[: 2 * MAX_LOOKS], 1):
        if "values" in record:
            values, on = [float(value) for value in record["values"]], bool(record["on"])
        else:
            values, rest = rest[: record["sliders"]], rest[record["sliders"] :]
            on = number in now.always_on
        if not values or not all(abs(value) <= MAX_SLIDER for value in values):
            raise ValueError("These are no sliders.")
        kept.append(_Remembered(str(record["name"]), str(record["origin"]), values, on))
    if not kept:
        raise ValueError("No look is remembered.")
    return kept
