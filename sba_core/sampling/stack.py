"""Looks made ready for one model on one device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .. import formula
from ..adapter import Linears
from ..controls import Term
from ..sdxl import z_of
from .attach import Forward, swapped
from .banks import pack
from .factors import Factors
from .layers import Convolution, Group, RowMap, Siblings


class Stack:
    """Any number of looks whose updates add up, each reading the layer's own input.

    It holds their weights on the device, as `banks.Bank` packs them, for as long as it lives.
    """

    @torch.inference_mode(False)  # so that a model can also be trained with looks on it
    def __init__(
        self, terms: Sequence[Term], linears: Linears, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.terms, self.linears = list(terms), linears
        self.banks = pack(terms, device, dtype)
        self.groups: list[Group] = []  # in the order of the banks and their siblings
        for bank in self.banks:
            kind = Convolution if bank.kernel else Siblings
            for names in bank.siblings:
                self.groups.append(kind(names[0], [linears[name] for name in names]))
        self.forwards = [group.forwards() for group in self.groups]
        self.gates = {}
        for i, term in enumerate(terms):
            if term.look.gated:
                self.gates[i] = _SteeredGate(term, device)

    @contextmanager
    def adapted(
        self,
        z: Tensor,
        amounts: Sequence[Sequence[float]] | None = None,
        row_map: RowMap | None = None,
    ) -> Iterator[dict[Term, Tensor]]:
        """Adapts the model for one call. Yields each gated look's logits `[G, rows, K]`.

        z `[rows, d_z]` is what the gates read, and amounts `[rows][terms]` how much of each look
        acts, which is otherwise all of it. Where the rows are alike give only one: that is faster,
        and right for a layer that sees any number.
        """
        logits, alphas, gains = {}, {}, {}
        for i, gate in self.gates.items():
            logits[self.terms[i]], alphas[i], gain = gate.read(z)
            if gain is not None:
                gains[i] = gain
        scales = None
        if gains or any(value != 1 for row in amounts or [] for value in row):
            whole = [[1.0] * len(self.terms)] * len(z)
            scales = torch.tensor(amounts or whole, dtype=torch.float32).to(z.device)
        # Folded or not, A and B are then one kind of tensor, so `torch.compile` makes one graph.
        with torch.inference_mode(False):
            factors: list[Factors] = []
            for bank in self.banks:
                factors += bank.factors(alphas, gains, scales)
        try:
            # Triton launches on the current device.
            with swapped(self._begun(factors, row_map)), torch.cuda.device_of(z):
                yield logits
        finally:
            for group in self.groups:
                group.end()

    def _begun(
        self, factors: list[Factors], row_map: RowMap | None
    ) -> Iterator[tuple[nn.Module, Forward]]:
        """Each layer with its new forward. Of two groups on a layer, the later wraps the first."""
        for group, its_factors, forwards in zip(self.groups, factors, self.forwards, strict=True):
            group.begin(its_factors, row_map)
            yield from forwards


class _SteeredGate:
    """A look's gate with its controls, on the device."""

    def __init__(self, term: Term, device: torch.device) -> None:
        self.gate = term.look.gate.to(device)
        self.override = term.basis_override
        prompt, sliders = term.controls.gate_prompt, term.basis_sliders
        self.pooled = None if prompt is None else prompt.pooled.to(device)
        self.sliders = None if sliders is None else torch.tensor(sliders).float().to(device)

    def read(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The logits and shares `[G, rows, K]`, and the gain `[G, rows, 1]` unless it is 1."""
        if self.pooled is not None:
            z = z_of(z[:, : -len(self.pooled)], self.pooled.expand(len(z), -1))
        logits = self.gate.logits(z)
        steering = self.gate.rule, self.sliders, self.override
        alpha = formula.shares(logits, *steering)
        if self.sliders is None:
            return logits, alpha, None
        return logits, alpha, formula.gain(logits, *steering)[..., None]
