"""What a step needs of the card's memory, and gradient checkpointing on as few blocks as fits."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import SBAError
from ..sampling.attach import Forward, swapped
from .host import Denoiser

GIB = 2**30
PROBE_SIDE = 16  # of the smaller of the two latents that are measured
BUDGET_ELSEWHERE = 4 * GIB  # for activations, on a device that can't say what it has free
HEADROOM = 3 * GIB  # for samples, graphs' launches and libraries' workspaces
# Copies of a look's fp32 values beside the values themselves: two moments, the gradient, its sum
# over a step's batches, and two more for a while in the backward pass or the optimiser.
STATE_COPIES = 6


def checkpointed(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """While it is open, `blocks` keep only their inputs, and run again in the backward pass."""
    forwards = []
    for block in blocks:
        forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
        forwards.append((block, forward))
    return swapped(forwards)


@dataclass(frozen=True)
class Activations:
    """The bytes that one batch keeps for its backward pass."""

    outside: float  # of any block
    inside: dict[nn.Module, float]  # each block, unless it is checkpointed
    inputs: dict[nn.Module, float]  # each block, if it is

    def peak(self, blocks: Sequence[nn.Module]) -> float:
        """With `blocks` checkpointed. Each of them still holds its own for a moment."""
        saved = sum(self.inside[block] - self.inputs[block] for block in blocks)
        recomputed = max((self.inside[block] for block in blocks), default=0)
        return self.outside + sum(self.inside.values()) - saved + recomputed


def estimate_activations(
    denoiser: Denoiser, forward: Callable[[int], object], pixels: int, rows: int
) -> Activations:
    """For `rows` latents of `pixels` each. `forward(side)` runs one square latent, with gradients.

    Two small sizes show how each tensor grows: not at all, with the pixels or, as the matrices of
    attention do under the math backend, with their square.
    """
    small = _kept_tensors(denoiser, partial(forward, PROBE_SIDE))
    large = _kept_tensors(denoiser, partial(forward, 2 * PROBE_SIDE))
    growth = pixels / (2 * PROBE_SIDE) ** 2

    outside = 0.0
    inside = dict.fromkeys(denoiser.blocks, 0.0)
    inputs = dict.fromkeys(denoiser.blocks, 0.0)
    for before, kept in zip(small, large, strict=False):
        power = round(math.log(kept.size / before.size, 4)) if before.size and kept.size else 1
        # What doesn't grow with the pixels is mostly the look's own weights, which all rows share.
        size = kept.size * growth**power * (rows if power else 1)
        if kept.block is None:
            outside += size
        elif kept.is_input:
            inputs[kept.block] += size
        else:
            inside[kept.block] += size
    return Activations(outside, inside, inputs)


@dataclass(frozen=True)
class Kept:
    """One tensor that a forward pass keeps."""

    size: int  # in bytes; 0 if its memory is counted elsewhere
    block: nn.Module | None
    is_input: bool = False


def _kept_tensors(denoiser: Denoiser, forward: Callable[[], object]) -> list[Kept]:
    """In the order of the pass. The model's weights and the look's count as nothing."""
    seen = {weight.untyped_storage().data_ptr(): weight for weight in denoiser.unet.parameters()}
    kept: list[Kept] = []
    running: list[nn.Module | None] = [None]

    def note(tensor: Any) -> None:
        storage = tensor.untyped_storage()
        # A view of a much larger tensor is one layer's piece of the look.
        counts = storage.data_ptr() not in seen and storage.nbytes() <= 4 * tensor.nbytes
        kept.append(Kept(storage.nbytes() if counts else 0, running[-1]))
        seen[storage.data_ptr()] = tensor.detach()  # Or another could take its address.

    def run(block: nn.Module, inner: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        kept.append(Kept(x.nbytes, block, is_input=True))
        running.append(block)
        result = inner(x, *args, **kwargs)
        running.pop()
        return result

    watched = [(block, partial(run, block, block.forward)) for block in denoiser.blocks]
    with swapped(watched), torch.autograd.graph.saved_tensors_hooks(note, torch.empty_like):
        forward()
    return kept


def free_memory(device: torch.device) -> int | None:
    """In bytes, or None on a device that shares the machine's memory or can't say."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def blocks_to_checkpoint(
    activations: Activations, mode: str, look_bytes: int, free: int | None
) -> list[nn.Module]:
    """The blocks for `mode`; under "auto", the fewest that bring a step within the budget.

    `free` is measured before the optimiser's state exists. Raises if the step can't fit.
    """
    state = STATE_COPIES * look_bytes
    # A third, because a graph's pool and its eager warm-up each hold a set of activations.
    budget = BUDGET_ELSEWHERE if free is None else (free - state - HEADROOM) / 3

    blocks: list[nn.Module] = []
    for block in sorted(activations.inside, key=activations.inside.__getitem__, reverse=True):
        if mode == "on" or (mode == "auto" and activations.peak(blocks) > budget):
            blocks.append(block)

    peak = activations.peak(blocks)
    if free is not None and state + peak > free:
        remedy = "Set checkpointing to auto, or lower" if mode == "off" else "Lower"
        raise SBAError(
            f"This run needs about {(state + peak) / GIB:.1f} GiB of VRAM beside the model, and "
            f"{free / GIB:.1f} GiB are free. The pictures take {peak / GIB:.1f} GiB and the "
            f"optimiser {state / GIB:.1f} GiB. {remedy} batch_size (accumulation gives the same "
            "effect), resolution or rank. From a LoRA, activation none halves the rank."
        )
    return blocks
