"""What the layers that read one tensor add during one call, and how torch computes it."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..formula import Activation


class Factors(NamedTuple):
    """`y += B (gain · SiLU(M A x))` for P layers. R is the summed rank of their looks.

    An M or a gain of one row serves all rows. They are None where they are folded into A and B.
    """

    down: Tensor  # A [P, R, d_in]
    up: Tensor  # B transposed [P, R, d_out]
    mix: Tensor | None  # M [P, rows, R, R], or [P, rows, R] if diagonal
    gain: Tensor | None  # [P, rows, R]
    activation: Activation

    @property
    def rows(self) -> int | None:
        """How many rows it is for, or None if it is right for any number."""
        by_row = self.gain if self.mix is None else self.mix
        return None if by_row is None or by_row.shape[1] == 1 else by_row.shape[1]

    def of_layer(self, i: int) -> "Factors":
        if self.down.shape[0] == 1:
            return self
        one = slice(i, i + 1)
        mix = None if self.mix is None else self.mix[one]
        gain = None if self.gain is None else self.gain[one]
        return Factors(self.down[one], self.up[one], mix, gain, self.activation)

    def of_rows(self, index: Tensor) -> "Factors":
        mix = None if self.mix is None else self.mix[:, index]
        gain = None if self.gain is None else self.gain[:, index]
        return Factors(self.down, self.up, mix, gain, self.activation)

    def hidden(self, x: Tensor) -> Tensor:
        """`gain · SiLU(M A x)` `[P, rows · tokens, R]`, from x `[rows, ..., d_in]`."""
        return self.activated(F.linear(x, self.down.flatten(0, 1)))

    def activated(self, h: Tensor) -> Tensor:
        """`hidden`, from `A x` `[rows, ..., P · R]`, which it may overwrite."""
        layers, rank, _ = self.down.shape
        by_row = self.mix is not None or self.gain is not None
        h = h.reshape(-1, layers, rank).transpose(0, 1)
        if by_row:
            h = h.unflatten(1, (self.rows or 1, -1))
        if self.mix is not None:
            h = h * self.mix[:, :, None] if self.mix.ndim == 3 else h @ self.mix.mT
        if self.activation == "silu":
            h = F.silu(h, inplace=True)
        if self.gain is not None:
            h = h * self.gain[:, :, None]
        return h.flatten(1, 2) if by_row else h

    def updates(self, x: Tensor) -> Tensor:
        """What each layer adds: `[P, rows · tokens, d_out]`."""
        return self.hidden(x) @ self.up
