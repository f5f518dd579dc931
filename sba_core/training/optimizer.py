"""The optimiser: Muon for A and B and Adam for the rest, or Adam for everything.

Muon (Keller Jordan and others, 2024) steps along a matrix's momentum with all its singular values
made equal, so that the weak directions of a low-rank update learn as fast as the strong ones.
That evens out the few rows of A and Bᵀ. In a pretrained model their many columns are uneven too,
as some channels are far larger than the rest, so those are weighed as Adam would weigh them.
"""

import torch
from torch import Tensor

from .parameters import Parameters

ADAM_MOMENTUM, MUON_MOMENTUM = 0.9, 0.8
VARIANCE_DECAY, EPSILON = 0.99, 1e-8
LEAST_VARIANCE = 1e-4  # of a column, as a share of its matrix's mean
MUON_SIZE = 0.4  # root mean square of a step at a rate of 1; near Adam's, so that rates carry over
QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's; five rounds lift values from 0.002 to about 1
# Rounds between fresh Gram matrices. Under TF32 its rounding errors would explode in five.
STAGES = (3, 2)


def muon_direction(momentum: Tensor, variance: Tensor) -> Tensor:
    """The step for factors `[n, rank, width]`, from their momentum and their gradient's variance.

    Columns are divided by the root of their spread before orthogonalising, and again after it.
    """
    columns = variance.mean(1, keepdim=True)
    relative = columns / columns.mean(2, keepdim=True).clamp(min=1e-30)
    weights = relative.clamp(min=LEAST_VARIANCE) ** -0.25
    even = orthogonalised(momentum * weights)
    weighted = even * weights
    return weighted.mul_(_norms(even) / _norms(weighted))


def orthogonalised(stack: Tensor) -> Tensor:
    """Each matrix of `[n, rank, width]` with its singular values brought to between 0.7 and 1.2.

    This is a Newton-Schulz iteration: unlike an SVD it needs no sync, and runs on any device.
    Rows of zeros stay zero.
    """
    x = stack / _norms(stack)
    for rounds in STAGES:
        x = _evening(x @ x.mT, rounds) @ x
    return x


def _norms(stack: Tensor) -> Tensor:
    """Each matrix's length `[n, 1, 1]`, which is safe to divide by."""
    return stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)


def _evening(gram: Tensor, rounds: int) -> Tensor:
    """What these rounds multiply X by, `[n, rank, rank]`, from `X Xᵀ` alone.

    A round is `X ← p(X Xᵀ) X`. On the small Gram matrix it needs no pass over the wide X.
    """
    product = step = _polynomial(gram)
    for _ in range(rounds - 1):
        gram = step @ gram @ step
        step = _polynomial(gram)
        product = step @ product
    return product


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = QUINTIC
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def bases_pace(rank: int) -> float:
    """How many times faster than A and B the bases learn.

    At a low rank their entries are few and large, and at the others' rate would hardly move.
    """
    return min(8, max(1, 32 / rank))


class Optimizer:
    """Steps a `Parameters`. Both of Adam's moments are flat tensors laid out as its values are."""

    def __init__(self, parameters: Parameters, gate_pace: float = 3.0) -> None:
        self.parameters, self.gate_pace = parameters, gate_pace
        self.momentum = torch.zeros_like(parameters.values)
        self.variance = torch.zeros_like(parameters.values)
        self.steps = 0

    @torch.no_grad()
    def step(self, gradient: Tensor, lr: float, muon: bool = True) -> None:
        """`gradient` is flat, like the values, and is overwritten."""
        self.steps += 1
        decay = MUON_MOMENTUM if muon else ADAM_MOMENTUM
        self.momentum.lerp_(gradient, 1 - decay)
        self.variance.mul_(VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - VARIANCE_DECAY)

        parameters = self.parameters
        flats = parameters.values, gradient, self.momentum, self.variance
        parts = zip(parameters.kinds, *map(parameters.split, flats), strict=True)
        for kind, values, direction, momentum, variance in parts:
            if kind == "factors" and muon:
                direction.lerp_(momentum, decay)  # Nesterov's look ahead
                size = MUON_SIZE * max(values.shape[1:]) ** 0.5
                values.sub_(muon_direction(direction, variance), alpha=lr * size)
            else:
                spread = (variance / (1 - VARIANCE_DECAY**self.steps)).sqrt_().add_(EPSILON)
                rate = lr * self._pace(kind, values) / (1 - decay**self.steps)
                values.addcdiv_(momentum, spread, value=-rate)

    def state(self) -> dict[str, Tensor]:
        return {"momentum": self.momentum, "variance": self.variance}

    def restore(self, state: dict[str, Tensor], steps: int) -> None:
        self.momentum.copy_(state["momentum"])
        self.variance.copy_(state["variance"])
        self.steps = steps

    def _pace(self, kind: str, values: Tensor) -> float:
        if kind == "gate":
            return self.gate_pace
        if kind == "bases" and self.parameters.start.gate.shared:  # The author's recipe has none.
            return bases_pace(values.shape[-1])
        return 1
