"""SBA on the attention of a causal language model, as the family `causal_lm`.

z is the mean of the prompt's token embeddings. It is taken once, from the prompt alone, so no
generated or target token can reach the gate, and the KV cache stays valid.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..adapter import Adapter, Gate, Look, linears_of
from ..controls import Controls
from ..errors import SBAError
from ..gates.start import whitening
from ..sampling.stack import Stack
from ..training.start import new_layer

FAMILY = "causal_lm"
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
COMPONENTS = 32  # of z, that the gate reads


@torch.no_grad()
def prompt_z(model: Any, input_ids: Tensor, prompt_mask: Tensor | None = None) -> Tensor:
    """`[rows, d]`. `prompt_mask` is 1 on the prompt's tokens, and 0 on padding and targets."""
    mask = (torch.ones_like(input_ids) if prompt_mask is None else prompt_mask)[..., None]
    embeddings = model.get_input_embeddings()(input_ids).float()
    return (embeddings * mask).sum(1) / mask.sum(1).clamp(min=1)


def fresh_look(model: Any, z: Tensor, rank: int = 4, bases: int = 4, seed: int = 0) -> Look:
    """A look that changes nothing yet. z `[n, d]` is of some typical prompts.

    Train it with `training.parameters.Parameters` and `training.optimizer.Optimizer`.
    """
    generator = torch.Generator().manual_seed(seed)
    layers = {}
    for name, linear in linears_of(model).items():
        if name.endswith(TARGETS):
            layers[name] = new_layer(linear, rank, bases, generator)
    if not layers:
        raise SBAError(f"{type(model).__name__} has no linear layers named {', '.join(TARGETS)}.")
    projection = whitening(z.cpu(), COMPONENTS)
    weight = torch.zeros(1, bases, len(projection))
    return Look(layers, Gate(torch.zeros(1, bases), weight, projection, z.cpu().mean(0)))


@contextmanager
def adapted(
    model: Any, adapter: Adapter, z: Tensor, controls: Controls | None = None
) -> Iterator[None]:
    """Adapts any number of calls, `generate` too, for the prompts that gave `z`.

    It sees no text, so every look acts, whatever its words.
    """
    controls = controls or Controls()
    linears = linears_of(model)
    controls.check(adapter)
    adapter.check_fits(FAMILY, linears, z.shape[1])

    def beams(_: str, rows: int) -> Tensor | None:
        """Beam search and `num_return_sequences` repeat each row in place."""
        return None if rows % len(z) else torch.arange(rows, device=z.device) // (rows // len(z))

    terms = [term for term in controls.terms(adapter) if term.strength]
    stack = Stack(terms, linears, model.device, model.dtype)
    with stack.adapted(z, row_map=beams):
        yield
