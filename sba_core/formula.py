"""The method in plain PyTorch. This defines the answer; every faster path has to match it.

z     = [t ‖ c]
alpha = softmax(W_g P (z − mu) + b_g)
M     = sum_k alpha_k S_k
y     = W0 x + strength · B SiLU(M A x)
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "none"]
Rule = Literal["softmax", "independent"]


def shares(logits: Tensor, rule: Rule, w: Tensor | None = None, override: float = 0) -> Tensor:
    """alpha `[..., K]`, from the gate's logits `[..., K]` and the sliders `w` `[K]`."""
    if w is None:
        w = logits.new_ones(logits.shape[-1])
    if rule == "independent":
        return w * ((1 - override) * logits.sigmoid() + override)
    return (1 - override) * (logits + w.log()).softmax(-1) + override * w / w.sum()


def mix_bases(alpha: Tensor, bases: Tensor) -> Tensor:
    """M for many layers at once: alpha `[L or 1, rows, K]`, bases `[L, K, r, r]` or `[L, K, r]`.

    Returns `[L, rows, r, r]`, or `[L, rows, r]` for diagonal bases.
    """
    return (alpha @ bases.flatten(2)).unflatten(2, bases.shape[2:])


def hidden(x: Tensor, down: Tensor, mix: Tensor, activation: Activation) -> Tensor:
    """SiLU(M A x) `[rows, tokens, r]`: x `[rows, ..., d_in]`, A `[r, d_in]`, one layer's M."""
    h = F.linear(x, down).reshape(len(x), -1, len(down))
    h = h * mix[:, None] if mix.ndim == 2 else torch.bmm(h, mix.mT)
    return F.silu(h) if activation == "silu" else h


def update(x: Tensor, down: Tensor, mix: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """B SiLU(M A x) `[rows, ..., d_out]`, with B `[d_out, r]`."""
    return F.linear(hidden(x, down, mix, activation), up).reshape(*x.shape[:-1], -1)
