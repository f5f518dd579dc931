"""What a look adds to a whole transformer block at SDXL's width and 1024 px.

`python -m benchmarks.full_width`. A CPU can't time the whole UNet at this size, and the block's own
time would drown the difference. So its layers return outputs that were computed once, and the
rest of the block is left out: what remains is all that either adapter adds.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sba_core.adapter import Adapter, linears_of
from sba_core.controls import Controls
from sba_core.sampling.stack import Stack
from sba_core.sdxl import PROMPT, input_of, select
from scripts.in_process import Comfy

from .adapters import lora_tensors, random_look
from .measuring import cpu_ms, hardware, median_and_spread, print_table
from .models import CONTEXT, weightless_model

BLOCK = "middle_block.1.transformer_blocks.0."
CPU = torch.device("cpu")
PAIRS = 21


@torch.inference_mode()
def row(rank: int) -> list[object]:
    patcher = weightless_model()
    linears = linears_of(patcher.model.diffusion_model)
    names = [name for name in select(linears, ["attention"]) if name.startswith(BLOCK)]
    inputs = {input_of(name): torch.randn(2, 1024, 1280) for name in names}
    inputs[PROMPT] = torch.randn(2, 77, CONTEXT)
    for name in names:
        output = torch.randn(*inputs[input_of(name)].shape[:2], 1280)
        linears[name].float().to_empty(device=CPU).forward = lambda _, y=output: y

    look = random_look(linears, [rank])
    look = replace(look, layers={name: look.layers[name] for name in names})
    stack = Stack(Controls(0.8).terms(Adapter((look,))), linears, CPU, torch.float32)
    load = import_module("comfy.sd").load_bypass_lora_for_models
    bypass: Any = load(patcher, None, lora_tensors(look), 0.8, 0)[0]
    z = torch.randn(1, 2560)

    def block() -> list[Tensor]:
        return [linears[name](inputs[input_of(name)]) for name in names]

    def adapted() -> None:
        with stack.adapted(z):
            block()

    peer, sba = [], []
    for _ in range(PAIRS):
        bypass.inject_model()
        peer.append(cpu_ms(block))
        bypass.eject_model()
        sba.append(cpu_ms(adapted))
    ratios = [ours / theirs for ours, theirs in zip(sba, peer, strict=True)]
    return [rank, median_and_spread(peer), median_and_spread(sba), median_and_spread(ratios, 2)]


def rows() -> Iterator[list[object]]:
    yield from map(row, (8, 16, 32, 128))


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        Comfy(Path(folder))
        print_table(["Rank", "Peer adds, ms", "SBA adds, ms", "Ratio"], rows())
