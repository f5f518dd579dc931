"""Decides where the Triton kernel is used: on cards that suit it, once it has matched torch there.

Nothing is chosen by timing, so a seed gives the same picture after a restart.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..log import log
from .factors import Factors

SWITCH = "SBA_TRITON"  # Set to 0 in the environment, it keeps all work in torch.
OLDEST_CARD = (8, 0)  # Before it, the kernel builds with no tensor cores and spills registers.
MAX_LAYERS = 3
MAX_RANK = 128  # Past it, M and a tile of A no longer fit a block's shared memory.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # TF32 included


class CheckedKernel:
    """The kernel on one device. Each variant's first launch is compared with torch."""

    def __init__(self, launch: Any) -> None:
        self.launch = launch  # `kernel.Launch`
        self.sound: dict[object, bool] = {}  # by variant

    def add(self, x: Tensor, ys: list[Tensor], factors: Factors) -> bool:
        """Adds the updates to `ys` in place. False leaves them as they were, for torch."""
        launch = self.launch(x, ys, factors)
        if launch.variant not in self.sound:
            self._check(launch.variant, x, factors)
        if not self.sound.get(launch.variant):
            return False
        launch.run()
        return True

    def _check(self, variant: object, x: Tensor, factors: Factors) -> None:
        updates = factors.updates(x)
        size = float(updates.float().norm())
        if not 0 < size < float("inf"):
            return  # This input can't tell right from wrong, so a later one decides.
        # Real outputs could be so much larger than the update that their rounding hid an error.
        before = updates.flip(-1)
        ys = [y.clone(memory_format=torch.contiguous_format) for y in before]
        try:
            self.launch(x, ys, factors).run()
            error = float((torch.stack(ys).float() - before - updates).norm()) / size
            fault = "" if error <= TOLERANCES[x.dtype] else f"its result is {error:.0%} off"
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's failures to build or load share no class.
            fault = _in_a_line(failure)
        if fault and all(self.sound.values()):
            log.warning("SBA is using torch in place of Triton: %s", fault)
        self.sound[variant] = not fault


def kernel_for(factors: Factors) -> CheckedKernel | None:
    layers, rank, _ = factors.down.shape
    return kernel_on(factors.down.device) if layers <= MAX_LAYERS and rank <= MAX_RANK else None


@cache
def kernel_on(device: torch.device) -> CheckedKernel | None:
    if device.type != "cuda" or os.environ.get(SWITCH) == "0":
        return None
    if torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return None
    try:
        from .kernel import Launch
    except Exception as failure:
        log.info("SBA is using torch, without Triton: %s", _in_a_line(failure))
        return None
    return CheckedKernel(Launch)


def _in_a_line(failure: Exception) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
