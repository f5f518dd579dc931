"""Adds the update to layers' outputs in place: by the Triton kernel where it runs, or by torch."""

import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formula import Activation

MAX_KERNEL_RANK = 128  # Past it, M and a tile of A no longer fit a block's shared memory.

Update = Callable[[Tensor, list[Tensor], Tensor, Tensor, Tensor, Activation], None]
_updates: dict[torch.device, Update] = {}


def add_updates(
    x: Tensor, ys: list[Tensor], down: Tensor, mix: Tensor, up: Tensor, activation: Activation
) -> list[Tensor]:
    """`y += B SiLU(M A x)` for P layers that read x `[rows, ..., d_in]`.

    down `[P, R, d_in]`, mix `[P, rows, R, R]` or `[P, rows, R]`, up `[P, R, d_out]`.
    """
    ys = [y if y.dtype == x.dtype and y.is_contiguous() else y.to(x).contiguous() for y in ys]
    update = _updates.get(x.device) or _updates.setdefault(x.device, _best_for(x.device))
    if down.shape[1] > MAX_KERNEL_RANK:
        update = torch_update
    try:
        update(x, ys, down, mix, up, activation)
    except Exception as error:  # Triton's failures to build or load share no class.
        if update is torch_update or isinstance(error, torch.cuda.OutOfMemoryError):
            raise
        _updates[x.device] = _without_triton(error)
        torch_update(x, ys, down, mix, up, activation)
    return ys


def torch_update(
    x: Tensor, ys: list[Tensor], down: Tensor, mix: Tensor, up: Tensor, activation: Activation
) -> None:
    (layers, rank, _), mix = down.shape, mix.flatten(0, 1)
    h = F.linear(x, down.flatten(0, 1)).view(x.shape[0], -1, layers, rank)
    h = h.permute(2, 0, 1, 3).flatten(0, 1)  # [layers * rows, tokens, R]
    h = h.mul_(mix[:, None]) if mix.ndim == 2 else torch.bmm(h, mix.mT)
    h = (F.silu(h, inplace=True) if activation == "silu" else h).reshape(layers, -1, rank)
    for i, y in enumerate(ys):
        y.view(-1, y.shape[-1]).addmm_(h[i], up[i])


def _best_for(device: torch.device) -> Update:
    if device.type != "cuda":
        return torch_update
    try:
        from .kernel import triton_update
    except Exception as error:
        return _without_triton(error)
    return triton_update


def _without_triton(error: Exception) -> Update:
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    logging.getLogger("sba").info("SBA is using torch, as Triton is not usable here (%s)", reason)
    return torch_update
