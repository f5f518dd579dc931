"""`y += B SiLU(M A x)` as one Triton kernel, for up to three layers that read the same x."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formula import Activation

BLOCK_T = 16
_compiled: dict[tuple[Any, ...], Any] = {}


# Nothing is specialised on the batch or the resolution, so a new one never compiles.
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["mix"])
def fused_update(  # type: ignore[no-untyped-def]
    x, y0, y1, y2, down, mix, up, tokens,
    D_IN: tl.constexpr, D_OUT: tl.constexpr, RANK: tl.constexpr,
    DIAGONAL: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program takes BLOCK_T tokens of one row through one layer."""
    row, layer = tl.program_id(1), tl.program_id(2)
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    r, d = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_D)
    in_t, in_r = t < tokens, r < RANK
    token = (row.to(tl.int64) * tokens + t)[:, None]
    ranks = layer * RANK + r
    dtype = x.dtype.element_ty

    h = tl.full((BLOCK_T, BLOCK_R), 0, tl.float32)
    for start in range(0, D_IN, BLOCK_D):
        i = start + d
        x_tile = tl.load(x + token * D_IN + i[None, :], in_t[:, None] & (i < D_IN)[None, :], 0.0)
        a_mask = (i < D_IN)[:, None] & in_r[None, :]
        a = tl.load(down + ranks[None, :] * D_IN + i[:, None], a_mask, 0.0)
        h = tl.dot(x_tile, a, h, input_precision="ieee")

    m_rows = (layer * tl.num_programs(1) + row) * RANK + r
    if DIAGONAL:
        h *= tl.load(mix + m_rows, in_r, 0.0).to(tl.float32)[None, :]
    else:
        m = tl.load(mix + m_rows[None, :] * RANK + r[:, None], in_r[:, None] & in_r[None, :], 0.0)
        h = tl.dot(h.to(dtype), m, input_precision="ieee")
    if SILU:
        h /= 1 + tl.exp(-h)

    y = y0
    if layer == 1:
        y = y1
    if layer == 2:
        y = y2
    for start in range(0, D_OUT, BLOCK_D):
        o = start + d
        b_mask = in_r[:, None] & (o < D_OUT)[None, :]
        b = tl.load(up + ranks[:, None] * D_OUT + o[None, :], b_mask, 0.0)
        out, mask = y + token * D_OUT + o[None, :], in_t[:, None] & (o < D_OUT)[None, :]
        base = tl.load(out, mask, 0.0).to(tl.float32)
        tl.store(out, tl.dot(h.to(dtype), b, base, input_precision="ieee").to(dtype), mask)


@cache
def constants(
    d_in: int, d_out: int, rank: int, diagonal: bool, silu: bool, dtype: torch.dtype
) -> tuple[int, ...]:
    """The kernel's constexpr arguments. Tiles of A and B are kept to 8 KiB, for small cards."""
    block_r = max(16, triton.next_power_of_2(rank))
    block_d = min(128, 8192 // (block_r * dtype.itemsize))
    return d_in, d_out, rank, diagonal, silu, BLOCK_T, block_r, block_d


def triton_update(
    x: Tensor, ys: list[Tensor], down: Tensor, mix: Tensor, up: Tensor, activation: Activation
) -> None:
    """As `in_place.torch_update`. All but x and mix are contiguous."""
    x, (layers, rank, d_in), rows = x.contiguous(), down.shape, x.shape[0]
    tokens = x.numel() // (rows * d_in)
    fixed = constants(d_in, up.shape[2], rank, mix.ndim == 3, activation == "silu", x.dtype)
    pointers = (x, ys[0], ys[layers // 2], ys[-1], down)
    arguments = (*pointers, mix.contiguous(), up, tokens, *fixed)
    grid = (-(-tokens // BLOCK_T), rows, layers)
    # Launching the compiled kernel directly halves the host's time for each layer. It skips
    # Triton's look-up, so the key holds all that Triton specialises on.
    key = (x.device, x.dtype, fixed, *[t.data_ptr() % 16 for t in (*pointers, up)])
    if compiled := _compiled.get(key):
        compiled[grid](*arguments)
    else:
        _compiled[key] = fused_update[grid](*arguments)
