"""Random looks, and LoRAs of the same ranks on the same layers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sba_core.adapter import Adapter, Gate, Layer, Linears, Look, fresh_layer
from sba_core.file_format import save_adapter
from sba_core.sdxl import select
from sba_core.storage import write_tensors


def random_look(
    linears: Linears, ranks: Sequence[int], targets: str = "attention", seed: int = 0
) -> Look:
    """As the trainer saves one: fp16, four bases, one projected gate. Layers cycle the ranks."""
    generator, layers = torch.Generator().manual_seed(seed), {}
    for i, name in enumerate(select(linears, targets.split("+"))):
        sizes = linears[name].in_features, linears[name].out_features
        down, up, bases = fresh_layer(*sizes, ranks[i % len(ranks)], 4, generator)
        layers[name] = Layer(down.half(), up.normal_(0, 0.01).half(), bases.half())
    z_width = linears["middle_block.0.emb_layers.1"].in_features + 1280
    projection = torch.randn(32, z_width) / z_width**0.5
    gate = Gate(torch.zeros(1, 4), torch.randn(1, 4, 32), projection, torch.zeros(z_width))
    return Look(layers, gate)


def as_plain_lora(look: Look) -> Look:
    """The look's A and B alone, as a mix holds a LoRA."""
    layers = {}
    for name, layer in look.layers.items():
        layers[name] = layer._replace(bases=torch.ones(1, layer.rank))
    return replace(look, layers=layers, gate=Gate(torch.zeros(1, 1)), activation="none")


def lora_tensors(look: Look) -> dict[str, torch.Tensor]:
    """The look's A and B alone, under kohya's names."""
    tensors = {}
    for name, layer in look.layers.items():
        stem = f"lora_unet_{name.replace('.', '_')}"
        tensors[f"{stem}.lora_down.weight"] = layer.down
        tensors[f"{stem}.lora_up.weight"] = layer.up
    return tensors


def save_both(look: Look, models: Path, stem: str) -> str:
    """Under one name, in `sba` and, less its gate and bases, in `loras`."""
    name = f"{stem}.safetensors"
    save_adapter(Adapter((look,)), models / "sba" / name)
    write_tensors(models / "loras" / name, lora_tensors(look), {})
    return name
