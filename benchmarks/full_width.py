"""What an adapter adds to q, k and v at SDXL's width and 1024 px: `-m benchmarks.full_width`.

A CPU can't time the whole UNet at this size, and a narrow one mostly shows Python's overhead.
"""

import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Adapter, linears_of
from sba_core.controls import Controls
from sba_core.lora.export import kohya_tensors
from sba_core.sampling.stack import Stack
from scripts.in_process import Comfy

from .adapters import random_adapter
from .measuring import hardware, print_table, wall_ms
from .models import DEVICE, randomise, weightless_model

NAMES = [f"middle_block.1.transformer_blocks.0.attn1.to_{letter}" for letter in "qkv"]


@torch.inference_mode()
def rows() -> Iterator[list[object]]:
    patcher = weightless_model()
    linears = linears_of(patcher.model.diffusion_model)
    for name in NAMES:
        randomise(linears[name].float().to_empty(device=DEVICE))
    x, z = torch.randn(2, 1024, 1280, device=DEVICE), torch.randn(2, 2560, device=DEVICE)

    def timed(scope: Any) -> float:
        with scope:
            return wall_ms(lambda: [linears[name](x) for name in NAMES])

    for rank in (8, 32, 128):
        whole = random_adapter(linears, [rank])
        adapter = Adapter({name: whole.layers[name] for name in NAMES}, whole.gate)
        stack = Stack([(adapter, Controls(0.8))], linears, DEVICE, torch.float32)
        load = import_module("comfy.sd").load_bypass_lora_for_models
        bypass, _ = load(patcher, None, kohya_tensors(adapter), 0.8, 0)
        runs = []
        for _ in range(15):
            bypass.inject_model()
            peer = timed(nullcontext())
            bypass.eject_model()
            runs.append((timed(nullcontext()), peer, timed(stack.acting(z))))
        base, peer, sba = map(min, zip(*runs, strict=True))
        ratio = (sba - base) / (peer - base)
        yield [rank, f"{base:.0f}", f"{peer - base:+.1f}", f"{sba - base:+.1f}", f"{ratio:.2f}"]


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        Comfy(Path(folder))
        print_table(["Rank", "Base ms", "Peer adds", "SBA adds", "Ratio"], rows())
