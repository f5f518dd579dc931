"""Adapters to and from `.safetensors`, as docs/file-format.md sets out. Loading is strict."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from .adapter import MAX_BASES, MAX_DIAGONAL_RANK, MAX_RANK, Adapter, Gate, Layer
from .errors import SBAError, some_of
from .formula import Activation, Rule
from .storage import parse_json, read_tensors, write_tensors

VERSION = 1
FAMILIES = ("sdxl", "causal_lm")
MAX_LABEL = 200
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LORA_KEY = re.compile(r"lora[._](up|down|A|B)|_lora\.|\.(hada|lokr)_")


def load_adapter(path: str | PathLike[str]) -> Adapter:
    path = Path(path)
    tensors, metadata = read_tensors(path)
    try:
        return _parse(tensors, metadata, path.name)
    except SBAError as error:
        raise SBAError(f"{path.name}: {error}") from None


def save_adapter(adapter: Adapter, path: str | PathLike[str]) -> None:
    """Replaces `path` atomically. Refuses an adapter that would not load again."""
    gate = adapter.gate
    tensors = {
        f"{name}.sba_{part}": tensor
        for name, layer in adapter.layers.items()
        for part, tensor in layer._asdict().items()
    }
    prefixes = ["gate."] if gate.shared else [f"{name}.sba_gate_" for name in adapter.layers]
    for i, prefix in enumerate(prefixes):
        tensors[f"{prefix}bias"] = gate.bias[i]
        if gate.weight is not None:
            tensors[f"{prefix}weight"] = gate.weight[i]
    if gate.projection is not None and gate.center is not None:
        tensors |= {"gate_input.weight": gate.projection, "gate_input.center": gate.center}
    metadata = adapter.metadata | {
        "sba.version": str(VERSION),
        "sba.family": adapter.family,
        "sba.activation": adapter.activation,
        "sba.gate": gate.rule,
    }
    if adapter.basis_names:
        metadata["sba.basis_names"] = json.dumps(adapter.basis_names)
    path = Path(path)
    try:
        _parse(dict(tensors), dict(metadata), path.name)
    except SBAError as error:
        raise SBAError(f"{path.name} was not saved: {error}") from None
    write_tensors(path, tensors, metadata)


def _parse(tensors: dict[str, Tensor], metadata: dict[str, str], name: str) -> Adapter:
    """Takes what it knows out of both dicts. Tensors left over are an error; metadata is kept."""
    _check_version(metadata.pop("sba.version", None), tensors)
    family = _take_choice(metadata, "sba.family", FAMILIES)
    activation = _take_choice(metadata, "sba.activation", get_args(Activation))
    rule = _take_choice(metadata, "sba.gate", get_args(Rule))

    names = sorted({key.rpartition(".sba_")[0] for key in tensors} - {""})
    if not names:
        raise SBAError("it has no layers.")
    gate = _take_gate(tensors, names, rule)
    count = gate.bias.shape[1]
    layers = {layer: _take_layer(tensors, layer, count) for layer in names}
    if tensors:
        raise SBAError(f"unknown tensor {some_of(tensors)}.")
    return Adapter(layers, gate, activation, family, _take_labels(metadata, count), metadata, name)


def _check_version(version: str | None, tensors: dict[str, Tensor]) -> None:
    if version is None and any(map(LORA_KEY.search, tensors)):
        raise SBAError(
            "this is a LoRA, not an SBA adapter. Put it in models/loras and use Load LoRA, "
            "or make an adapter of it with Mix LoRAs as SBA or `sba import-lora`."
        )
    if version is None:
        raise SBAError("this is not an SBA adapter: its metadata has no sba.version.")
    if version != str(VERSION):
        raise SBAError(
            f"its format version is {version[:20]!r} and this release reads version {VERSION}. "
            "If it is from a newer version, update the SBA pack."
        )


def _take_choice(metadata: dict[str, str], key: str, choices: tuple[str, ...]) -> Any:
    value = metadata.pop(key, "")
    if value not in choices:
        raise SBAError(f"{key} is {value[:40]!r}, not {' or '.join(choices)}.")
    return value


def _take_labels(metadata: dict[str, str], count: int) -> tuple[str, ...]:
    if "sba.basis_names" not in metadata:
        return ()
    labels = parse_json(metadata.pop("sba.basis_names"))
    if not isinstance(labels, list) or len(labels) != count:
        raise SBAError(f"sba.basis_names must list {count} labels, one for each basis.")
    if not all(isinstance(label, str) and len(label) <= MAX_LABEL for label in labels):
        raise SBAError(f"sba.basis_names must hold texts of at most {MAX_LABEL} characters.")
    return tuple(labels)


def _take(tensors: dict[str, Tensor], key: str, *shape: int | None) -> Tensor:
    """Removes and checks one tensor. None in `shape` stands for any size but 0."""
    if key not in tensors:
        raise SBAError(f"tensor {key} is missing.")
    tensor = tensors.pop(key)
    if tensor.ndim != len(shape) or any(
        size == 0 or wanted not in (None, size)
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        expected = ", ".join("n" if size is None else str(size) for size in shape)
        raise SBAError(f"tensor {key} has shape {list(tensor.shape)}, not [{expected}].")
    if tensor.dtype not in DTYPES:
        raise SBAError(f"tensor {key} is {tensor.dtype}, not fp32, fp16 or bf16.")
    if not float(tensor.abs().max()) < float("inf"):  # several times as fast as `isfinite`
        raise SBAError(f"tensor {key} has values that are not finite.")
    return tensor


def _take_layer(tensors: dict[str, Tensor], name: str, count: int) -> Layer:
    down = _take(tensors, f"{name}.sba_down", None, None)
    rank, key = len(down), f"{name}.sba_bases"
    diagonal = key in tensors and tensors[key].ndim == 2
    if rank > (limit := MAX_DIAGONAL_RANK if diagonal else MAX_RANK):
        raise SBAError(f"layer {name} has rank {rank}; the limit is {limit}.")
    up = _take(tensors, f"{name}.sba_up", None, rank)
    return Layer(down, up, _take(tensors, key, count, *[rank] * (1 if diagonal else 2)))


def _take_gate(tensors: dict[str, Tensor], layers: list[str], rule: Rule) -> Gate:
    def take_all(keys: list[str], *shape: int | None) -> Tensor:
        first = _take(tensors, keys[0], *shape)
        return torch.stack([first, *(_take(tensors, k, *first.shape) for k in keys[1:])]).float()

    projection = center = weight = None
    if "gate_input.weight" in tensors or "gate_input.center" in tensors:
        projection = _take(tensors, "gate_input.weight", None, None).float()
        center = _take(tensors, "gate_input.center", projection.shape[1]).float()

    shared = "gate.bias" in tensors or not any(".sba_gate_" in key for key in tensors)
    prefixes = ["gate."] if shared else [f"{name}.sba_gate_" for name in layers]
    bias = take_all([f"{prefix}bias" for prefix in prefixes], None)
    if bias.shape[1] > MAX_BASES:
        raise SBAError(f"it has {bias.shape[1]} bases; the limit is {MAX_BASES}.")
    if not shared or "gate.weight" in tensors:
        width = None if projection is None else len(projection)
        weight = take_all([f"{prefix}weight" for prefix in prefixes], bias.shape[1], width)
    return Gate(bias, weight, projection, center, rule)
