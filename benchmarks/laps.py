"""Timing a UNet's call in laps, one for each of its blocks.

On a shared CPU, a whole step varies by as much as an adapter adds to it. A disturbance seldom hits
the same block in every step, so each lap's fastest time, summed, is far steadier.
"""

import time
from collections.abc import Callable, Iterable
from itertools import pairwise

from torch import nn

from .measuring import CUDA

Work = Callable[[], object]
Laps = list[float]  # in ms
Clock = Callable[[Work], Laps]

_marks: list[float] = []


def mark_blocks(unet: nn.Module) -> None:
    """Makes each of the UNet's transformer blocks end a lap of `cpu_laps`, unless on a card."""
    if CUDA:
        return
    for module in unet.modules():
        if type(module).__name__ == "BasicTransformerBlock" and not module._forward_hooks:
            module.register_forward_hook(_mark)


def cpu_laps(work: Work) -> Laps:
    _marks.clear()
    _mark()
    work()
    _mark()
    return [end - start for start, end in pairwise(_marks)]


def one_lap(timer: Callable[[Work], float]) -> Clock:
    """A clock for a card, which runs ahead of Python and so can't be read between blocks."""
    return lambda work: [timer(work)]


def fastest(calls: Iterable[Laps]) -> float:
    """The time of a call whose every lap was as fast as in any of these."""
    return sum(map(min, zip(*calls, strict=True)))


def _mark(*_: object) -> None:
    _marks.append(time.process_time() * 1e3)
