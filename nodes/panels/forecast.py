"""Tells which looks a node will be given, before anything has run. It reads only headers.

An answer has the form that `describe` gives, and each look has an `origin` as well.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ...sba_core.adapter import WHOLE, Adapter, Gate, Look, Window
from ...sba_core.file_format import load_outline
from ...sba_core.report.description import describe
from ..bridge import folders
from ..bridge.prompt_graph import Prompt, sources

Facts = dict[str, Any]


class _Unknown(Exception):
    """Only a run can tell."""


def forecast(prompt: Prompt, node_id: str) -> Facts | None:
    """The adapter that this node loads, makes or is given, or None if only a run can tell."""
    try:
        return _adapter_of(prompt, node_id)
    except (_Unknown, RecursionError):
        return None


def sketch(facts: Facts) -> Adapter:
    """An adapter with these looks and no layers, which is all that `Controls` needs."""
    looks = []
    for look in facts["looks"]:
        gate = Gate(torch.zeros(1, len(look["bases"])), rule=look["rule"])
        named = {"name": look["name"], "basis_names": tuple(look["bases"]), "words": look["words"]}
        looks.append(Look({}, gate, window=Window(*look["window"]), **named))
    return Adapter(tuple(looks), name=facts["name"])


def _adapter_of(prompt: Prompt, node_id: str) -> Facts:
    kind = prompt[node_id]["class_type"]
    if kind in ("LoadSBAAdapter", "CreateSBAHook"):
        name = _value(prompt, node_id, "adapter_name", str)
        return _file(folders.find("sba", name)) | {"file": name}
    if kind in ("ApplySBAAdapter", "ExportSBAAsLoRA"):
        return _adapter_of(prompt, _source(prompt, node_id, "adapter"))
    if kind == "MixLoRAsAsSBA":
        return _made_of("the mix", _entries(prompt, _source(prompt, node_id, "loras")))
    if kind == "TrainSBAAdapter":
        return _trained(prompt, node_id)
    raise _Unknown


def _entries(prompt: Prompt, node_id: str) -> list[Facts]:
    """The looks of a chain of mix entries that ends at this one."""
    if prompt[node_id]["class_type"] != "SBAMixEntry":
        raise _Unknown
    earlier = sources(prompt, node_id).get("loras")
    looks = _entries(prompt, earlier) if earlier else []
    name = Path(_value(prompt, node_id, "lora_name", str)).stem
    times = [
        _value(prompt, node_id, key, float) for key in ("start_percent", "end_percent", "fade")
    ]
    look = _new_look(name, _value(prompt, node_id, "prompt", str).strip(), Window(*times))
    return [*looks, look | {"origin": node_id}]


def _trained(prompt: Prompt, node_id: str) -> Facts:
    raise _Unknown


def _new_look(name: str, words: str, window: Window = WHOLE, bases: int = 1) -> Facts:
    look = Look({}, Gate(torch.zeros(1, bases)), name=name, words=words, window=window)
    return describe(Adapter((look,)))["looks"][0]


def _made_of(name: str, looks: list[Facts]) -> Facts:
    return describe(sketch({"name": name, "looks": looks})) | {"looks": looks}


def _file(path: Path) -> Facts:
    return _described(path, folders.stamp(path))


@lru_cache(maxsize=64)
def _described(path: Path, stamp: object) -> Facts:
    return describe(load_outline(path))


def _source(prompt: Prompt, node_id: str, name: str) -> str:
    source = sources(prompt, node_id).get(name)
    if source is None:
        raise _Unknown
    return source


def _value(prompt: Prompt, node_id: str, name: str, kind: type) -> Any:
    """A widget's value, unless another node gives it."""
    value = prompt[node_id]["inputs"].get(name)
    if not isinstance(value, (int, float) if kind is float else kind):
        raise _Unknown
    return value
