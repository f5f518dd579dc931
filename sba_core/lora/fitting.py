"""The LoRA that comes closest to a look on the inputs that its layers really see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from .. import formula
from ..adapter import WHOLE, Gate, Layer, Linears, Look, Window, unwrapped
from ..controls import Controls, Term
from ..errors import SBAError
from ..sampling.attach import Forward, swapped
from ..sampling.stack import Stack
from ..sdxl import progress_at, z_of

ROUNDS = 4
STEPS = 12  # of each picture that is sampled
UNSEEN_SEED = 1000  # The loss is measured on other pictures than the fit.

Predict = Callable[[], Tensor]
"""One step's guided prediction, from the model as it is at that moment."""

Watcher = Callable[[Predict, Tensor, float], Tensor]
"""Given that, z `[1, d_z]` and the timestep, it returns what the sampler goes on with."""


@dataclass(frozen=True)
class Sampler:
    """A host's model without the look, and a way to sample a prompt and a seed on it."""

    linears: Linears
    dtype: torch.dtype
    cfg: float
    sample: Callable[[str, int, Watcher], object]


@dataclass(frozen=True, eq=False)
class Target:
    """A look as the user has set it, and the prompts on which it acts."""

    term: Term
    prompts: list[str]
    called: bool = True  # Otherwise it acts through `gate_override` alone.
    window: Window = WHOLE  # the whole adapter's

    def amount(self, timestep: float) -> float:
        return self.window.at(progress_at(timestep)) * self.term.amount(self.called, timestep)

    @property
    def is_lora(self) -> bool:
        """Whether it is the same linear map at every step and for every prompt."""
        look, overridden = self.term.look, self.term.controls.gate_override == 1
        steady_gate = self.term.basis_override == 1 or not look.gated or look.gate.weight is None
        steady_amount = self.window.whole and (look.window.whole or overridden or not self.called)
        return not look.layers or (look.activation == "none" and steady_gate and steady_amount)

    def mixes(self, z: Tensor, timestep: float) -> Iterator[tuple[str, Tensor, float]]:
        """For each layer, its name, its M `[1, r, r]` or `[1, r]`, and its `amount · gain`."""
        look = self.term.look
        values = self.term.basis_sliders
        sliders = None if values is None else torch.tensor(values).float()
        steering = look.gate.logits(z), look.gate.rule, sliders, self.term.basis_override
        alphas = formula.shares(*steering)
        gains = (formula.gain(*steering)[:, 0] * self.amount(timestep)).tolist()
        for place, (name, layer) in enumerate(look.layers.items()):
            g = 0 if look.gate.shared else place
            yield name, formula.mix_bases(alphas[g, None], layer.bases[None].float())[0], gains[g]


def closest_lora(target: Target, sampler: Sampler) -> tuple[Look, float]:
    """The LoRA, as a look with one basis, and the share of the look's effect that it misses."""
    if target.is_lora:
        return _as_it_is(target), 0.0
    fit = _Fit(target, sampler.linears)
    for _ in range(ROUNDS):
        for seed, prompt in enumerate(target.prompts):
            sampler.sample(prompt, seed, fit.watch)
        fit.end_round()
    lora = fit.lora()
    comparison = _MissMeter(target, lora, sampler)
    for seed, prompt in enumerate(target.prompts, UNSEEN_SEED):
        sampler.sample(prompt, seed, comparison.watch)
    return lora, comparison.lost()


def _as_it_is(target: Target) -> Look:
    term = target.term
    z = torch.zeros(1, term.look.gate.z_width or 0)
    layers = {}
    for name, mix, gain in target.mixes(z, 0):
        layers[name] = term.look.layers[name]._replace(bases=mix * gain * term.scale(name))
    return Look(layers, Gate(torch.zeros(1, 1)), "none")


class _Regression:
    """Least squares for `A' x ≈ h` in one layer, within a subspace that grows each round.

    The full normal equations would take gigabytes for SDXL. Each round instead adds the
    directions in which the error still correlates with x, as conjugate gradients would.
    """

    def __init__(self, layer: Layer, module: Any) -> None:
        self.layer = layer
        self.module = unwrapped(module)
        self.down = layer.down.flatten(1).float()  # A' [r, d_in]
        self.directions = self.down  # F [m, d_in]
        self.moments: Tensor | None = None  # the sum of [F x; h] xᵀ, [m + r, d_in]

    def projected(self, x: Tensor, matrix: Tensor) -> Tensor:
        """`[tokens, m]`, by a matrix `[m, d_in]`. A convolution's pixels count as tokens."""
        if self.layer.down.ndim == 4:
            kernels = matrix.view(-1, *self.layer.down.shape[1:])
            return self.module._conv_forward(x, kernels, None).movedim(1, -1).flatten(0, -2)
        return F.linear(x, matrix).flatten(0, -2)

    def observe(self, x: Tensor, h: Tensor, y_shape: torch.Size) -> None:
        self.directions = self.directions.to(x.device)
        seen = torch.cat([self.projected(x, self.directions), h], 1)
        if self.layer.down.ndim == 4:  # Its patches, laid out, would be nine times the size of x.
            pixels = seen.view(len(x), *y_shape[2:], -1).movedim(-1, 1)
            size = seen.shape[1], *self.layer.down.shape[1:]
            geometry = self.module.stride, self.module.padding
            moments = conv2d_weight(x, size, pixels, *geometry).flatten(1)
        else:
            moments = seen.T @ x.flatten(0, -2)
        self.moments = moments if self.moments is None else self.moments + moments

    def end_round(self) -> None:
        """In fp64, and so on the CPU: Apple's GPUs have none."""
        if self.moments is None:
            return  # The model never called this layer.
        directions = self.directions.cpu().double()
        own, wanted = self.moments.cpu().double().split([len(directions), len(self.down)])
        gram = own @ directions.T
        weights = wanted @ directions.T @ torch.linalg.pinv(gram, rtol=1e-6, hermitian=True)
        self.down = (weights @ directions).float()
        grown = torch.cat([directions, wanted - weights @ own])
        self.directions = torch.linalg.qr(grown.T).Q.T.float().contiguous()
        self.moments = None


class _Fit:
    """Applies the look while pictures are sampled, and fits A' to what goes through each layer."""

    def __init__(self, target: Target, linears: Linears) -> None:
        self.target = target
        self.linears = linears
        self.regressions = {}
        for name, layer in target.term.look.layers.items():
            self.regressions[name] = _Regression(layer, linears[name])

    def watch(self, predict: Predict, z: Tensor, timestep: float) -> Tensor:
        z, gate_prompt = z.cpu(), self.target.term.controls.gate_prompt
        if gate_prompt:
            z = z_of(z[:, : -len(gate_prompt.pooled)], gate_prompt.pooled[None])
        forwards = []
        for name, mix, gain in self.target.mixes(z, timestep):
            module = self.linears[name]
            forwards.append((module, partial(self._forward, name, mix, gain, module.forward)))
        with swapped(forwards):
            return predict()

    def _forward(self, name: str, mix: Tensor, gain: float, inner: Forward, x: Tensor) -> Tensor:
        term, regression = self.target.term, self.regressions[name]
        y, x = inner(x), x.float()
        down, up = regression.layer.down.flatten(1).to(x), regression.layer.up.to(x)
        down = mix[0, :, None].to(x) * down if mix.ndim == 2 else mix[0].to(x) @ down
        h = regression.projected(x, down)
        h = gain * (F.silu(h) if term.look.activation == "silu" else h)
        regression.observe(x, h, y.shape)
        update = (term.scale(name) * h @ up.T).to(y.dtype)
        if regression.layer.down.ndim == 4:
            return y + update.view(len(y), *y.shape[2:], -1).movedim(-1, 1)
        return y + update.view(y.shape)

    def end_round(self) -> None:
        for name, regression in self.regressions.items():
            if regression.moments is not None and not regression.moments.isfinite().all():
                look = self.target.term.look.name
                raise SBAError(f"{look} overflows in {name}. Lower its strength.")
            regression.end_round()

    def lora(self) -> Look:
        layers = {}
        for name, regression in self.regressions.items():
            layer = regression.layer
            scale = torch.full((1, layer.rank), self.target.term.scale(name))
            layers[name] = Layer(
                regression.down.view(layer.down.shape).half(), layer.up.half(), scale
            )
        return Look(layers, Gate(torch.zeros(1, 1)), "none")


class _MissMeter:
    """Measures `|LoRA − look| / |look − base|` at each step of the look's own pictures."""

    def __init__(self, target: Target, lora: Look, sampler: Sampler) -> None:
        self.target = target
        self.sampler = sampler
        self.terms = [target.term, Term(lora, Controls(), 1.0)]
        self.stacks: list[Stack] = []
        self.missed = 0.0
        self.wanted = 0.0

    def watch(self, predict: Predict, z: Tensor, timestep: float) -> Tensor:
        if not self.stacks:
            for term in self.terms:
                self.stacks.append(
                    Stack([term], self.sampler.linears, z.device, self.sampler.dtype)
                )
        look, lora = self.stacks

        def adapted(stack: Stack, amount: float) -> Tensor:
            with stack.adapted(z, [[amount]]):
                return predict()

        # Outside its window a look has no effect to compare with, so all count by its full one.
        amount = self.target.amount(timestep)
        seen = adapted(look, amount)
        full = seen if amount == 1 else adapted(look, 1.0)
        effect = float((full - predict()).norm())
        if effect:
            self.missed += float((adapted(lora, 1.0) - seen).norm()) / effect
            self.wanted += amount
        return seen

    def lost(self) -> float:
        if not self.wanted:
            raise SBAError(
                f"{self.target.term.look.name} changed nothing in {STEPS} steps of these prompts, "
                "so there is nothing to export."
            )
        return self.missed / self.wanted
