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

from sba_core.adapter import Adapter, linears_of
from sba_core.controls import Controls
from sba_core.lora.export import kohya_tensors
from sba_core.sampling import in_place
from sba_core.sampling.stack import Stack
from scripts.in_process import Comfy

from .adapters import random_adapter
from .measuring import print_table
from .models import CONTEXT, LABEL, weightless_model

CPU = torch.device("cpu")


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

    def kernel(self, x: Any, ys: Any, *weights: Any) -> None:
        """Stands in for the Triton kernel: each layer reads x, and reads and writes its y."""
        self.note([x] * len(ys), ys, ys, weights)


def count(kind: str, adapters: list[Adapter]) -> Counting:
    patcher, counting = weightless_model(), Counting()
    unet = patcher.model.diffusion_model
    with ExitStack() as scope:
        for adapter in adapters if kind == "bypass" else []:
            load = import_module("comfy.sd").load_bypass_lora_for_models
            bypassed, _ = load(patcher, None, kohya_tensors(adapter), 0.8, 0)
            bypassed.inject_model()
            scope.callback(bypassed.eject_model)
        applied = [(adapter, Controls(0.8)) for adapter in adapters]
        stack = Stack(applied, linears_of(unet), CPU, torch.float16) if "SBA" in kind else None
        if kind == "SBA kernel":
            scope.enter_context(patch.dict(in_place._updates, {CPU: counting.kernel}))
        scope.enter_context(torch.no_grad())
        scope.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        sizes = {key: weight.shape for key, weight in unet.state_dict().items()}
        unet.load_state_dict(
            {k: torch.empty(s, dtype=torch.float16) for k, s in sizes.items()}, assign=True
        )
        x, context, y = (
            torch.empty(2, *s).half() for s in ((4, 128, 128), (77, CONTEXT), (LABEL,))
        )
        timesteps, z = torch.empty(2), torch.empty(2, 2560)
        acting: AbstractContextManager[object] = stack.acting(z) if stack else nullcontext()
        with counting, acting:
            unet(x, timesteps, context, y, transformer_options={})
    return counting


def rows() -> Iterator[list[str]]:
    linears, base = linears_of(weightless_model().model.diffusion_model), count("base", [])
    adapters = [random_adapter(linears, [8], seed=seed) for seed in range(3)]
    for kind in ("bypass", "SBA torch", "SBA kernel"):
        row = [kind]
        for counted in (count(kind, adapters[:1]), count(kind, adapters)):
            row += [
                f"{counted.launches - base.launches:,}",
                f"{(counted.moved - base.moved) / 1e9:.1f}",
            ]
        yield row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Comfy(Path(folder))
        print_table(
            ["Added at 1024 px, CFG, rank 8", "Launches", "GB", "Three stacked: launches", "GB"],
            rows(),
        )
