"""Gradient checkpointing, on no more blocks than memory demands."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..sampling.attach import swapped
from .host import Denoiser

CPU_BUDGET = 4 * 2**30


def checkpointed(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    wrap = partial(partial, checkpoint, use_reentrant=False, preserve_rng_state=False)
    return swapped((block, wrap(block.forward)) for block in blocks)


def activation_bytes(denoiser: Denoiser, forward: Callable[[], object]) -> int:
    """What `forward` keeps for its backward pass, apart from the model's weights."""
    weights = {p.untyped_storage().data_ptr() for p in denoiser.unet.parameters()}
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            kept[address] = tensor.detach()  # Holding it stops another from taking its address.

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def blocks_to_checkpoint(denoiser: Denoiser, mode: str, needed: float) -> list[nn.Module]:
    """Evenly spread blocks, enough to bring `needed` bytes of activations within the budget."""
    share = float(mode == "on")
    if mode == "auto":
        share = 1 - _budget(denoiser.device) / needed
    blocks = denoiser.blocks
    count = math.ceil(max(0, share) * len(blocks))
    return [blocks[i * len(blocks) // count] for i in range(count)]


def _budget(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_BUDGET
    torch.cuda.empty_cache()
    # A third: a graph's pool and its eager warm-up each hold a set, and samples need room too.
    return max(0, torch.cuda.mem_get_info(device)[0] - 3 * 2**30) / 3
