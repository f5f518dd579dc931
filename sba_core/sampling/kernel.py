"""The update as one Triton kernel, for up to three layers that read the same x."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .factors import Factors

BLOCK_T = 16
_compiled: dict[tuple[Any, ...], Any] = {}


# Nothing is specialised on the batch or the resolution, so a new one never compiles.
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["mix", "gain"])
def fused_update(  # type: ignore[no-untyped-def]
    x, y0, y1, y2, down, up, mix, gain, tokens,
    D_IN: tl.constexpr, D_OUT: tl.constexpr, RANK: tl.constexpr,
    DENSE: tl.constexpr, DIAGONAL: tl.constexpr, SILU: tl.constexpr, GAIN: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Adds `B (gain · SiLU(M A x))` to the outputs y0, y1 and y2 of up to three layers.

    x is `[rows, tokens, D_IN]` and each y `[rows, tokens, D_OUT]`; the rest are as in `Factors`.
    The grid is (tokens / BLOCK_T, rows, layers). One program takes BLOCK_T tokens of one row
    through one layer, and their hidden values `[BLOCK_T, RANK]` never leave its registers.
    """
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
    if DENSE:
        m = tl.load(mix + m_rows[None, :] * RANK + r[:, None], in_r[:, None] & in_r[None, :], 0.0)
        h = tl.dot(h.to(dtype), m, input_precision="ieee")
    if SILU:
        h /= 1 + tl.exp(-h)
    if GAIN:
        h *= tl.load(gain + m_rows, in_r, 0.0).to(tl.float32)[None, :]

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


class Launch:
    """The kernel's arguments for one x `[rows, ..., d_in]` and its layers' contiguous outputs."""

    def __init__(self, x: Tensor, ys: list[Tensor], factors: Factors) -> None:
        down, up, mix, gain, _ = factors
        layers, _, d_in = down.shape
        rows = factors.rows or 1
        tokens = x.numel() // (rows * d_in)
        aligned = (x.contiguous(), ys[0], ys[layers // 2], ys[-1], down, up)
        # A in place of a factor that is absent: the kernel doesn't read it.
        mix = down if mix is None else mix.contiguous()
        gain = down if gain is None else gain.contiguous()
        fixed = constants(factors)
        self.arguments = (*aligned, mix, gain, tokens, *fixed)
        self.grid = (-(-tokens // BLOCK_T), rows, layers)
        # All that Triton specialises on: launches of one variant run the same machine code.
        self.variant = (x.device, x.dtype, fixed, *[t.data_ptr() % 16 for t in aligned])

    def run(self) -> None:
        """Launching the compiled kernel directly skips Triton's look-up, at half the cost."""
        compiled = _compiled.get(self.variant)
        if compiled:
            compiled[self.grid](*self.arguments)
        else:
            _compiled[self.variant] = fused_update[self.grid](*self.arguments)


def constants(factors: Factors) -> tuple[int, ...]:
    """The kernel's constexpr arguments. Tiles of A and B are kept to 8 KiB, for small cards."""
    down, up, mix, gain, activation = factors
    _, rank, d_in = down.shape
    block_r = max(16, 1 << (rank - 1).bit_length())
    block_d = min(128, 8192 // (block_r * down.itemsize))
    dense = mix is not None and mix.ndim == 4
    diagonal = mix is not None and mix.ndim == 3
    steps = dense, diagonal, activation == "silu", gain is not None
    return d_in, up.shape[2], rank, *steps, BLOCK_T, block_r, block_d
