"""The LoRA that comes closest to an adapter on the inputs that its layers really see."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from ..adapter import Gate, Layer, Linears, Look
from ..controls import Term
from ..formula import gain, hidden, mix_bases, shares
from ..sampling.attach import Forward, swapped


class _Regression:
    """Least squares for `A' x ≈ h`, within a subspace that grows towards the full answer.

    The full normal equations would take gigabytes for SDXL. Each round instead adds the
    directions in which the error still correlates with x, as conjugate gradients would.
    """

    def __init__(self, down: Tensor) -> None:
        self.directions = down.float()  # F [m, d_in]
        self.down = self.directions  # A', until the first round ends
        self.moments: Tensor | None = None  # the sum of [F x; h] xᵀ

    def observe(self, x: Tensor, h: Tensor) -> None:
        x = x.flatten(0, -2).float()
        seen = torch.cat([x @ self.directions.to(x.device).T, h.flatten(0, -2).float()], 1).T @ x
        self.moments = seen if self.moments is None else self.moments + seen

    def end_round(self) -> None:
        assert self.moments is not None
        directions = self.directions.double().cpu()
        own, wanted = self.moments.double().cpu().split([len(directions), len(self.down)])
        gram = own @ directions.T
        weights = wanted @ directions.T @ torch.linalg.pinv(gram, rtol=1e-6, hermitian=True)
        self.down = (weights @ directions).float()
        grown = torch.cat([directions, wanted - weights @ own])
        self.directions = torch.linalg.qr(grown.T).Q.T.float().to(self.moments.device)
        self.moments = None


class StaticFit:
    """Run the model under `observing`, call `end_round`, and repeat a few times."""

    def __init__(self, term: Term) -> None:
        self.term, self.look = term, term.look
        self.regressions = {
            name: _Regression(layer.down) for name, layer in term.look.layers.items()
        }

    def observing(self, linears: Linears, z: Tensor) -> AbstractContextManager[None]:
        """Applies the adapter for one call, and notes what goes through each layer."""
        look, term = self.look, self.term
        sliders = torch.tensor(term.basis_sliders).float() if term.basis_sliders else None
        steering = look.gate.logits(z.cpu()), look.gate.rule, sliders, term.controls.gate_override
        alpha, gains = shares(*steering), gain(*steering).mean(0)[:, None, None]

        def forward(name: str, mix: Tensor, inner: Forward, x: Tensor) -> Tensor:
            layer, y = look.layers[name], inner(x)
            h = hidden(x, layer.down.to(x), mix.to(x), look.activation) * gains.to(x)
            self.regressions[name].observe(x, h)
            return y + term.scale(name) * (h @ layer.up.to(x).T).view(y.shape)

        def forwards() -> Iterator[tuple[nn.Module, Forward]]:
            for g, (name, layer) in enumerate(look.layers.items()):
                mix = mix_bases(alpha[g % len(alpha), None], layer.bases[None].float())[0]
                yield linears[name], partial(forward, name, mix, linears[name].forward)

        return swapped(forwards())

    def end_round(self) -> None:
        for regression in self.regressions.values():
            regression.end_round()

    def lora(self) -> Look:
        """As a look with one basis and no activation."""
        layers = {
            name: Layer(
                self.regressions[name].down,
                layer.up.float() * self.term.scale(name),
                torch.ones(1, layer.rank),
            )
            for name, layer in self.look.layers.items()
        }
        return Look(layers, Gate(torch.zeros(1, 1)), "none")


def kohya_tensors(lora: Look) -> dict[str, Tensor]:
    tensors = {}
    for name, layer in lora.layers.items():
        stem = f"lora_unet_{name.replace('.', '_')}"
        tensors[f"{stem}.lora_down.weight"] = layer.down.half()
        tensors[f"{stem}.lora_up.weight"] = layer.up.half()
        tensors[f"{stem}.alpha"] = torch.tensor(float(layer.rank))
    return tensors
