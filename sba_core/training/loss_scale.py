"""Loss scaling, which keeps small gradients from rounding to zero in fp16."""

import torch

FIRST_SCALE = 2.0**14
GROWTH_INTERVAL = 500


class LossScale:
    """The loss's multiplier: halved at each overflow, and doubled now and then. 1 outside fp16."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.needed = dtype == torch.float16
        self.value = FIRST_SCALE if self.needed else 1.0

    def update(self, step: int, finite: bool) -> None:
        """Call this after each step, counted from 1."""
        if not self.needed:
            return
        if not finite:
            self.value /= 2
        elif step % GROWTH_INTERVAL == 0:
            self.value *= 2

    def restore(self, value: float) -> None:
        """A saved 1 is from a part of the run in another precision, and says nothing of fp16."""
        if self.needed and value != 1:
            self.value = value
