"""Random adapters, and LoRAs of the same ranks on the same layers."""

from collections.abc import Sequence
from pathlib import Path

import torch

from sba_core.adapter import Adapter, Gate, Layer, Linears, fresh_layer
from sba_core.file_format import save_adapter
from sba_core.lora.export import kohya_tensors
from sba_core.sdxl import select
from sba_core.storage import write_tensors


def random_adapter(
    linears: Linears, ranks: Sequence[int], targets: str = "attention", seed: int = 0
) -> Adapter:
    """As the trainer saves one: fp16, four bases, one projected gate. Blocks cycle the ranks."""
    generator, layers = torch.Generator().manual_seed(seed), {}
    for i, name in enumerate(select(linears, targets.split("+"))):
        sizes = linears[name].in_features, linears[name].out_features
        down, up, bases = fresh_layer(*sizes, ranks[i % len(ranks)], 4, generator)
        layers[name] = Layer(down.half(), up.normal_(0, 0.01).half(), bases.half())
    z_width = linears["middle_block.0.emb_layers.1"].in_features + 1280
    projection = torch.randn(32, z_width) / z_width**0.5
    return Adapter(
        layers, Gate(torch.zeros(1, 4), torch.randn(1, 4, 32), projection, torch.zeros(z_width))
    )


def save_both(adapter: Adapter, models: Path, stem: str) -> str:
    """Under one name, in `sba` and, less its gate and bases, in `loras`."""
    name = f"{stem}.safetensors"
    save_adapter(adapter, models / "sba" / name)
    write_tensors(models / "loras" / name, kohya_tensors(adapter), {})
    return name
