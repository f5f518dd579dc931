"""Adapters to and from `.safetensors`, as docs/file-format.md sets out. Loading is strict."""

import json
import re
from collections import defaultdict
from dataclasses import astuple
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from . import metadata as keys
from . import sdxl
from .adapter import (
    MAX_BASES,
    MAX_DIAGONAL_RANK,
    MAX_LOOKS,
    MAX_RANK,
    Adapter,
    Gate,
    HostPart,
    Layer,
    Look,
    Window,
)
from .errors import SBAError, some_of
from .formula import Activation, Rule
from .storage import parse_json, read_header, read_tensors, write_tensors
from .words import phrases

VERSION = "2"
FAMILIES = (sdxl.FAMILY, "causal_lm")
MAX_LABEL = 200  # characters in the name of a look or a basis
MAX_WORDS = 1000  # characters
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LORA_KEY = re.compile(r"lora[._](up|down|A|B)|_lora\.|\.(hada|lokr|oft)_")
LOOK_KEY = re.compile(r"looks\.(0|[1-9][0-9]?)\.(.+)", re.DOTALL)

Tensors = dict[str, Tensor]
LookRecord = dict[str, Any]
"""All of a look that is not a tensor, as `sba.looks` holds it."""


def load_adapter(path: str | PathLike[str]) -> Adapter:
    """The adapter in a file. A wrong file is refused before any tensor is read."""
    path = Path(path)
    load_outline(path)
    return _parse(*read_tensors(path), path)


def load_outline(path: str | PathLike[str]) -> Adapter:
    """The adapter as its file's header gives it. Its tensors have sizes but no values."""
    path = Path(path)
    return _parse(*read_header(path), path)


def save_adapter(adapter: Adapter, path: str | PathLike[str]) -> None:
    """Replaces `path` atomically. Refuses an adapter that would not load again."""
    path = Path(path)
    tensors, metadata = _contents(adapter, path)
    try:
        _parse(tensors, metadata, path)
    except SBAError as error:
        raise SBAError(f"Nothing was saved. {error}") from None
    write_tensors(path, tensors, metadata)


def is_saved_as(adapter: Adapter, path: Path) -> bool:
    """Whether `path` already holds all that saving the adapter there would write."""
    tensors, metadata = _contents(adapter, path)
    try:
        outline, found = read_header(path)
    except SBAError:
        return False
    if found != metadata or outline.keys() != tensors.keys():
        return False
    stored, _ = read_tensors(path)
    return all(stored[key].float().equal(tensors[key].float()) for key in tensors)


def _contents(adapter: Adapter, path: Path) -> tuple[Tensors, dict[str, str]]:
    tensors = {}
    for i, look in enumerate(adapter.looks):
        for key, tensor in _tensors_of(look).items():
            tensors[f"looks.{i}.{key}"] = tensor
    metadata = dict(adapter.metadata)
    if adapter.family == sdxl.FAMILY:
        metadata = keys.model_spec("sba", path.stem) | metadata
    if adapter.trigger:
        metadata[keys.TRIGGER] = adapter.trigger
    metadata[keys.VERSION] = VERSION
    metadata[keys.FAMILY] = adapter.family
    metadata[keys.LOOKS] = json.dumps([_record_of(look) for look in adapter.looks], sort_keys=True)
    return tensors, metadata


def _tensors_of(look: Look) -> Tensors:
    tensors = {}
    for name, layer in look.layers.items():
        for part, tensor in layer._asdict().items():
            tensors[f"{name}.sba_{part}"] = tensor
    gate = look.gate
    for g, prefix in enumerate(_gate_prefixes(list(look.layers), gate.shared)):
        tensors[f"{prefix}bias"] = gate.bias[g]
        if gate.weight is not None:
            tensors[f"{prefix}weight"] = gate.weight[g]
    if gate.projection is not None and gate.center is not None:
        tensors["gate_input.weight"] = gate.projection
        tensors["gate_input.center"] = gate.center
    if look.host_part:  # By number, so that no LoRA loader finds a name that it knows.
        for i, tensor in enumerate(look.host_part.tensors.values()):
            tensors[f"host.{i}"] = tensor
    return tensors


def _record_of(look: Look) -> LookRecord:
    record: LookRecord = {
        "name": look.name,
        "activation": look.activation,
        "gate": look.gate.rule,
        "basis_names": look.basis_names,
        "words": look.words,
        "window": astuple(look.window),
        "metadata": look.metadata,
    }
    if look.host_part:
        record["host_names"] = list(look.host_part.tensors)
        record["host_strengths"] = look.host_part.model_strength, look.host_part.clip_strength
    return record


def _gate_prefixes(layers: list[str], shared: bool) -> list[str]:
    return ["gate."] if shared else [f"{name}.sba_gate_" for name in layers]


def _parse(tensors: Tensors, metadata: dict[str, str], path: Path) -> Adapter:
    """Checks all of a file. Metadata that it doesn't know is kept."""
    metadata = dict(metadata)
    try:
        version = metadata.pop(keys.VERSION, None)
        _check_version(version, tensors)
        family = _choice(metadata.pop(keys.FAMILY, ""), keys.FAMILY, FAMILIES)
        if version == "1":
            looks = [_look(dict(tensors), _take_v1_record(metadata, path.stem))]
        else:
            looks = _looks(tensors, parse_json(metadata.pop(keys.LOOKS, None)))
    except SBAError as error:
        raise SBAError(f"{path.name}: {error}") from None
    if any(phrases(look.words) for look in looks):
        metadata.pop(keys.TRIGGER, None)  # It only repeats them, and would outlive a change.
    return Adapter(tuple(looks), family, metadata, path.name)


def _check_version(version: str | None, tensors: Tensors) -> None:
    if version is None and any(map(LORA_KEY.search, tensors)):
        raise SBAError(
            "this is a LoRA, not an SBA adapter. Put it in models/loras and use Load LoRA, "
            "or make an adapter of it with Mix LoRAs as SBA or `sba import-lora`."
        )
    if version is None:
        raise SBAError(f"this is not an SBA adapter: its metadata has no {keys.VERSION}.")
    if version not in ("1", VERSION):
        raise SBAError(
            f"its format version is {version[:20]!r} and this release reads up to {VERSION}. "
            "If it is from a newer version, update the SBA pack."
        )


def _take_v1_record(metadata: dict[str, str], name: str) -> LookRecord:
    """A version 1 file is one look with no words, whose facts lie among the file's own."""
    about = [key for key in (keys.GATE_SUMMARY, keys.TRAINING) if key in metadata]
    return {
        "name": name[:MAX_LABEL],
        "activation": metadata.pop(keys.V1_ACTIVATION, ""),
        "gate": metadata.pop(keys.V1_RULE, ""),
        "basis_names": parse_json(metadata.pop(keys.V1_BASIS_NAMES, "[]")),
        "metadata": {key: metadata.pop(key) for key in about},
    }


def _looks(tensors: Tensors, records: Any) -> list[Look]:
    if not _is_list_of(dict, records) or not 1 <= len(records) <= MAX_LOOKS:
        raise SBAError(f"{keys.LOOKS} must list 1 to {MAX_LOOKS} looks.")
    by_look: dict[int, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = LOOK_KEY.fullmatch(key)
        if not match or int(match[1]) >= len(records):
            raise SBAError(f"unknown tensor {some_of([key])}.")
        by_look[int(match[1])][match[2]] = tensor
    looks = []
    for i, record in enumerate(records):
        try:
            looks.append(_look(by_look[i], record))
        except SBAError as error:
            raise SBAError(f"in look {i + 1}, {error}") from None
    return looks


def _look(tensors: Tensors, record: LookRecord) -> Look:
    """Takes what it knows out of `tensors`. Any that are left are an error."""
    host_part = _take_host_part(tensors, record)
    names = sorted({key.rpartition(".sba_")[0] for key in tensors} - {""})
    if not names and not host_part:
        raise SBAError("it has no layers.")
    gate = _take_gate(tensors, names, _choice(record.get("gate"), "the gate", get_args(Rule)))
    count = gate.bias.shape[1]
    layers = {name: _take_layer(tensors, name, count) for name in names}
    if tensors:
        raise SBAError(f"unknown tensor {some_of(tensors)}.")

    labels = record.get("basis_names", [])
    if not isinstance(labels, list) or len(labels) not in (0, count):
        raise SBAError(f"basis_names must list {count} labels, one for each basis.")
    about = record.get("metadata", {})
    if not isinstance(about, dict) or not _is_list_of(str, list(about.values())):
        raise SBAError("its metadata must be texts.")
    return Look(
        layers,
        gate,
        _choice(record.get("activation"), "the activation", get_args(Activation)),
        _text(record.get("name"), "names", MAX_LABEL),
        tuple(_text(label, "names", MAX_LABEL) for label in labels),
        _text(record.get("words", ""), "words", MAX_WORDS),
        Window(*_numbers(record.get("window", [0, 1, 0]), "window", 3)),
        host_part,
        about,
    )


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _choice(value: Any, what: str, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise SBAError(f"{what} is {str(value)[:40]!r}, not {' or '.join(choices)}.")
    return value


def _text(value: Any, what: str, limit: int) -> str:
    if not isinstance(value, str) or len(value) > limit:
        raise SBAError(f"{what} must be texts of at most {limit} characters.")
    return value


def _numbers(value: Any, what: str, count: int) -> list[float]:
    sound = _is_list_of(int | float, value) and all(abs(number) < 1e9 for number in value)
    if not sound or len(value) != count:
        raise SBAError(f"{what} must list {count} finite numbers.")
    return value


def _pop(tensors: Tensors, key: str) -> Tensor:
    """Removes one tensor, which must be there and finite."""
    if key not in tensors:
        raise SBAError(f"tensor {some_of([key])} is missing.")
    tensor = tensors.pop(key)
    if tensor.numel() and not tensor.is_meta:
        values = tensor if tensor.dtype in DTYPES else tensor.float()
        if not float(values.abs().max()) < float("inf"):  # several times as fast as `isfinite`
            raise SBAError(f"tensor {some_of([key])} has values that are not finite.")
    return tensor


def _take(tensors: Tensors, key: str, *shape: int | None) -> Tensor:
    """Removes and checks one of a look's own tensors. None stands for any size but 0."""
    tensor = _pop(tensors, key)
    sizes = zip(tensor.shape, shape, strict=False)
    fits = all(size > 0 and wanted in (None, size) for size, wanted in sizes)
    if tensor.ndim != len(shape) or not fits:
        expected = ", ".join("n" if size is None else str(size) for size in shape)
        raise SBAError(f"tensor {some_of([key])} has shape {list(tensor.shape)}, not [{expected}].")
    if tensor.dtype not in DTYPES:
        raise SBAError(f"tensor {some_of([key])} is {tensor.dtype}, not fp32, fp16 or bf16.")
    return tensor


def _take_layer(tensors: Tensors, name: str, count: int) -> Layer:
    down_key, bases_key = f"{name}.sba_down", f"{name}.sba_bases"
    convolution = down_key in tensors and tensors[down_key].ndim == 4
    diagonal = bases_key in tensors and tensors[bases_key].ndim == 2
    down = _take(tensors, down_key, *[None] * (4 if convolution else 2))
    rank = down.shape[0]
    limit = MAX_DIAGONAL_RANK if diagonal else MAX_RANK
    if rank > limit:
        raise SBAError(f"layer {some_of([name])} has rank {rank}; the limit is {limit}.")
    up = _take(tensors, f"{name}.sba_up", None, rank)
    bases = _take(tensors, bases_key, count, *[rank] * (1 if diagonal else 2))
    return Layer(down, up, bases)


def _take_gate(tensors: Tensors, layers: list[str], rule: Rule) -> Gate:
    shared = "gate.bias" in tensors or not any(".sba_gate_" in key for key in tensors)
    prefixes = _gate_prefixes(layers, shared or not layers)

    def take_all(part: str, *shape: int | None) -> Tensor:
        first = _take(tensors, prefixes[0] + part, *shape)
        others = [_take(tensors, prefix + part, *first.shape) for prefix in prefixes[1:]]
        if first.is_meta:  # Stacking these would import torch's compiler, which takes a second.
            return first.expand(len(prefixes), *first.shape)
        return torch.stack([first, *others]).float()

    projection = center = weight = None
    if "gate_input.weight" in tensors or "gate_input.center" in tensors:
        projection = _take(tensors, "gate_input.weight", None, None).float()
        center = _take(tensors, "gate_input.center", projection.shape[1]).float()
    bias = take_all("bias", None)
    if bias.shape[1] > MAX_BASES:
        raise SBAError(f"it has {bias.shape[1]} bases; the limit is {MAX_BASES}.")
    if not shared or "gate.weight" in tensors:
        width = None if projection is None else len(projection)
        weight = take_all("weight", bias.shape[1], width)
    return Gate(bias, weight, projection, center, rule)


def _take_host_part(tensors: Tensors, record: LookRecord) -> HostPart | None:
    names = record.get("host_names", [])
    if not _is_list_of(str, names):
        raise SBAError("host_names must be a list of texts.")
    if not names:
        return None
    parts = {name: _pop(tensors, f"host.{i}") for i, name in enumerate(names)}
    return HostPart(parts, *_numbers(record.get("host_strengths"), "host_strengths", 2))
