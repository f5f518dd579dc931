"""The method in plain PyTorch. This defines the answer; every faster path has to match it.

z     = [t ‖ c]
alpha = softmax(W_g z + b_g)
M     = sum_k alpha_k S_k
y     = W0 x + strength · sum over looks of  amount · gain · B SiLU(M A x)
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "none"]
Rule = Literal["softmax", "independent"]


def update(
    x: Tensor,
    logits: Tensor,
    down: Tensor,
    bases: Tensor,
    up: Tensor,
    activation: Activation = "silu",
    rule: Rule = "softmax",
    sliders: Tensor | None = None,
    override: float = 0,
) -> Tensor:
    """All that one look adds to one layer: `gain · B SiLU(M A x)`, `[rows, tokens, d_out]`.

    x is `[rows, tokens, d_in]`, and the gate's logits `W_g z + b_g` are `[rows, K]`.
    A is `down` `[r, d_in]`, S is `bases` `[K, r, r]` or `[K, r]`, and B is `up` `[d_out, r]`.
    """
    alpha = shares(logits, rule, sliders, override)
    mix = mix_bases(alpha, bases[None])[0]
    h = hidden(x, down, mix, activation)
    return gain(logits, rule, sliders, override)[:, None, None] * F.linear(h, up)


def shares(logits: Tensor, rule: Rule, w: Tensor | None = None, override: float = 0) -> Tensor:
    """alpha `[..., K]`, from the gate's logits `[..., K]` and the sliders `w` `[K]`.

    Under softmax the sliders only tilt the choice of bases. Their size and sign go to `gain`.
    """
    if w is None:
        w = logits.new_ones(logits.shape[-1])
    if rule == "independent":
        return w * ((1 - override) * logits.sigmoid() + override)
    tilted = (logits + w.abs().log()).softmax(-1)
    return (1 - override) * tilted + override * w.abs() / w.abs().sum()


def gain(logits: Tensor, rule: Rule, w: Tensor | None = None, override: float = 0) -> Tensor:
    """A look's strength `[...]`: the mean of its sliders, each counted as its basis is used."""
    if w is None or rule == "independent":
        return torch.ones_like(logits[..., 0])
    use = (1 - override) * logits.softmax(-1) + override * w.abs() / w.abs().sum()
    return (w * use).sum(-1)


def amount(called: bool, window: float, override: float) -> float:
    """How much of a look acts, from 0 to 1, given its words and its part of the schedule."""
    return (1 - override) * called * window + override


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
