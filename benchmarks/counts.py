"""Launches and bytes that an adapter adds to one call of full-size SDXL: `-m benchmarks.counts`.

Tensors here have sizes but no values, so it runs anywhere. A launch is a torch operation that
isn't a view, and its bytes are those of its inputs and outputs, as if no cache kept any.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sba_core.adapter import Adapter, Look, linears_of
from sba_core.controls import Controls
from sba_core.sampling import fused
from sba_core.sampling.factors import Factors
from sba_core.sampling.stack import Stack
from scripts.in_process import Comfy

from .adapters import as_plain_lora, lora_tensors, random_look
from .measuring import print_table
from .models import CONTEXT, LABEL, weightless_model

CPU = torch.device("cpu")
PEER, TORCH, TRITON = "Bypass LoRA", "SBA in torch", "SBA in Triton"


class Counting(TorchDispatchMode):
    launches = moved = 0

    def note(self, *tensors: Any) -> None:
        self.launches += 1
        self.moved += sum(
            t.numel() * t.element_size() for t in tree_leaves(tensors) if torch.is_tensor(t)
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not op.is_view and "_unsafe_view" not in op.name():
            self.note(args, result)
        return result

    def add(self, x: Any, ys: Any, factors: Factors) -> bool:
        """Stands in for the Triton kernel: each layer reads x, and reads and writes its y."""
        self.note([x] * len(ys), ys, ys, tuple(factors))
        return True


def count(kind: str, looks: list[Look]) -> Counting:
    patcher, counting = weightless_model(), Counting()
    unet = patcher.model.diffusion_model
    with ExitStack() as scope:
        for look in looks if kind == PEER else []:
            load = import_module("comfy.sd").load_bypass_lora_for_models
            bypassed, _ = load(patcher, None, lora_tensors(look), 0.8, 0)
            bypassed.inject_model()
            scope.callback(bypassed.eject_model)
        stack = None
        if kind in (TORCH, TRITON):
            terms = Controls(0.8).terms(Adapter(tuple(looks)))
            stack = Stack(terms, linears_of(unet), CPU, torch.float16)
        if kind == TRITON:
            scope.enter_context(patch.object(fused, "kernel_on", lambda _: counting))
        scope.enter_context(torch.no_grad())
        scope.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        sizes = {key: weight.shape for key, weight in unet.state_dict().items()}
        unet.load_state_dict(
            {k: torch.empty(s, dtype=torch.float16) for k, s in sizes.items()}, assign=True
        )
        x, context, y = (
            torch.empty(2, *s).half() for s in ((4, 128, 128), (77, CONTEXT), (LABEL,))
        )
        timesteps, z = torch.empty(2), torch.empty(1, 2560)
        adapted: AbstractContextManager[object] = stack.adapted(z) if stack else nullcontext()
        with counting, adapted:
            unet(x, timesteps, context, y, transformer_options={})
    return counting


def rows() -> Iterator[list[str]]:
    linears, base = linears_of(weightless_model().model.diffusion_model), count("base", [])
    looks = [random_look(linears, [8], seed=seed) for seed in range(3)]
    cases = {
        "one look": looks[:1],
        "ranks 1 to 16, as adaptive rank leaves them": [random_look(linears, range(1, 17))],
        "three looks": looks,
        "a mix of three LoRAs": [as_plain_lora(look) for look in looks],
    }
    for name, chosen in cases.items():
        row = [name]
        for kind in (PEER, TORCH, TRITON):
            counted = count(kind, chosen)
            launches, moved = counted.launches - base.launches, counted.moved - base.moved
            row.append(f"{launches:,} and {moved / 1e9:.1f} GB")
        yield row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Comfy(Path(folder))
        print_table(["Launches and bytes added", PEER, TORCH, TRITON], rows())
