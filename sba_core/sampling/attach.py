"""Puts new behaviour on a model's modules for a while, and leaves them as they were."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


@contextmanager
def swapped(forwards: Iterable[tuple[nn.Module, Forward]]) -> Iterator[None]:
    """Gives each module another `forward`, and restores them in reverse however the block ends.

    Pairs are installed as they are drawn, so a generator that reads `module.forward` wraps what
    is there by then, be it ours or another pack's. Hooks would not do: `torch.compile` misses
    those added after it has run.
    """
    previous = []
    try:
        for module, forward in forwards:
            slots = module.__dict__
            previous.append((slots, slots.get("forward")))
            slots["forward"] = forward
        yield
    finally:
        for slots, old in reversed(previous):
            if old is None:
                slots.pop("forward", None)
            else:
                slots["forward"] = old
