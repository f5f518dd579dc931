"""Tells which looks a node will be given, before anything has run. It reads only headers.

An answer has the form that `describe` gives, and may add the `file` that a widget names. A mix's
look also has its `own_name`, its entry's id as `origin`, and `muted` if that entry's strength is 0.
"""

from dataclasses import astuple
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...sba_core.adapter import MAX_BASES, Adapter, Gate, Look, Window
from ...sba_core.data.dataset import Dataset, look_names
from ...sba_core.errors import SBAError
from ...sba_core.file_format import load_outline
from ...sba_core.lora import mixing
from ...sba_core.report.description import describe
from ...sba_core.training.job import Job
from ...sba_core.training.plan import plan_of
from ...sba_core.training.settings import Settings
from ..bridge import folders
from ..bridge.graph import Graph, OnlyARunCanTell, sources
from ..dataset import chosen_folder
from ..train import ADAPTER_MARK

Facts = dict[str, Any]


def forecast(graph: Graph, node_id: str) -> Facts | None:
    """The adapter that this node loads, makes or is given, or None if only a run can tell."""
    try:
        return _adapter_of(graph, node_id)
    except (OnlyARunCanTell, RecursionError):
        return None


def sketch(facts: Facts) -> Adapter:
    """An adapter with these looks and no layers, which is all that `Controls` needs."""
    looks = []
    for look in facts["looks"]:
        gate = Gate(torch.zeros(1, len(look["bases"])), rule=look["rule"])
        named = {"name": look["name"], "basis_names": tuple(look["bases"]), "words": look["words"]}
        looks.append(Look({}, gate, window=Window(*look["window"]), **named))
    return Adapter(tuple(looks), name=facts["name"])


def _adapter_of(graph: Graph, node_id: str) -> Facts:
    kind = graph[node_id]["class_type"]
    if kind in ("LoadSBAAdapter", "CreateSBAHook"):
        name = _value(graph, node_id, "adapter_name", str)
        return _file(folders.find("sba", name)) | {"file": name}
    if kind in ("ApplySBAAdapter", "ExportSBAAsLoRA"):
        return _adapter_of(graph, _source(graph, node_id, "adapter"))
    if kind == "MixLoRAsAsSBA":
        return _mixed(graph, node_id)
    if kind == "TrainSBAAdapter":
        return _trained(graph, node_id)
    raise OnlyARunCanTell


def _mixed(graph: Graph, node_id: str) -> Facts:
    looks = _entries(graph, _source(graph, node_id, "loras"))
    names = mixing.look_names([look["name"] for look in looks])
    named = []
    for look, name in zip(looks, names, strict=True):
        named.append(look | {"name": name, "own_name": look["name"]})
    return _made_of("the mix", named)


def _entries(graph: Graph, node_id: str) -> list[Facts]:
    """The looks of a chain of mix entries that ends at this one."""
    value = partial(_value, graph, node_id)
    kind = graph[node_id]["class_type"]
    if kind == "SBAMixEntry":
        looks = [_new_look(Path(value("lora_name", str)).stem)]
    elif kind == "SBAMixAdapter":
        looks = _file(folders.find("sba", value("adapter_name", str)))["looks"]
    else:
        raise OnlyARunCanTell
    window = Window(*(value(name, float) for name in ("start_percent", "end_percent", "fade")))
    tuning = mixing.Tuning(words=value("prompt", str).strip(), window=window)
    tuned = tuning.on(mixing.Source("", sketch({"name": "", "looks": looks}).looks))

    earlier = sources(graph, node_id).get("loras")
    found = _entries(graph, earlier) if earlier else []
    entry = {"origin": node_id, "muted": graph[node_id]["inputs"].get("strength") == 0}
    for facts, look in zip(looks, tuned.looks, strict=True):
        found.append(facts | entry | {"words": look.words, "window": list(astuple(look.window))})
    return found


def _trained(graph: Graph, node_id: str) -> Facts:
    """A run that may not overwrite its file can only go on with the looks that are in it."""
    value = partial(_value, graph, node_id)
    output = folders.output_path("sba", value("name", str))
    saved = _file(output) if output.is_file() else None
    if saved and value("if_exists", str) != "overwrite":
        return saved

    start = value("start_from", str)
    earlier = None
    if start.startswith(ADAPTER_MARK):
        earlier = _file(folders.find("sba", start.removeprefix(ADAPTER_MARK)))
    dataset = _dataset(graph, _source(graph, node_id, "dataset"))
    start_from = sketch(earlier) if earlier else None
    plan = plan_of(Job(_no_host, dataset, Settings(), output, output.parent, "stop", start_from))
    looks = list(earlier["looks"]) if earlier else []
    for goal in plan.goals:
        if goal.place is None:
            looks.append(_new_look(goal.name, goal.words, value("bases", int)))
        else:
            looks[goal.place] = looks[goal.place] | {"name": goal.name, "words": goal.words}
    # Only training names the bases, so the file tells more if it has the same looks.
    if saved and list(map(_outline, saved["looks"])) == list(map(_outline, looks)):
        return saved
    return _made_of(output.name, looks)


def _outline(look: Facts) -> tuple[str, str, int]:
    return look["name"], look["words"], len(look["bases"])


def _no_host(_: object) -> NoReturn:
    raise AssertionError("A plan needs no model.")


def _dataset(graph: Graph, node_id: str) -> Dataset:
    """With its looks' names and its trigger, and no pictures."""
    value = partial(_value, graph, node_id)
    kind = graph[node_id]["class_type"]
    if kind == "SBADatasetFromLatents":
        return Dataset([])
    if kind != "SBADataset":
        raise OnlyARunCanTell
    names: tuple[str, ...] = ()
    if value("folders_as_bases", bool):
        folder = chosen_folder(value("folder", str))
        subfolders = [path for path in folder.iterdir() if path.is_dir()]
        names = _look_names(folder, tuple(map(folders.stamp, [folder, *subfolders])))
    return Dataset([], value("trigger", str).strip(), names)


@lru_cache(maxsize=16)
def _look_names(folder: Path, stamps: object) -> tuple[str, ...]:
    return tuple(look_names(folder))


def _new_look(name: str, words: str = "", bases: int = 1) -> Facts:
    if not 1 <= bases <= MAX_BASES:
        raise SBAError(f"bases is {bases}, not 1 to {MAX_BASES}.")
    look = Look({}, Gate(torch.zeros(1, bases)), name=name, words=words)
    return describe(Adapter((look,)))["looks"][0]


def _made_of(name: str, looks: list[Facts]) -> Facts:
    return describe(sketch({"name": name, "looks": looks})) | {"looks": looks}


def _file(path: Path) -> Facts:
    return _described(path, folders.stamp(path))


@lru_cache(maxsize=64)
def _described(path: Path, stamp: object) -> Facts:
    return describe(load_outline(path))


def _source(graph: Graph, node_id: str, name: str) -> str:
    source = sources(graph, node_id).get(name)
    if source is None:
        raise OnlyARunCanTell
    return source


def _value(graph: Graph, node_id: str, name: str, kind: type) -> Any:
    """A widget's value, unless another node gives it."""
    value = graph[node_id]["inputs"].get(name)
    if not isinstance(value, (int, float) if kind is float else kind):
        raise OnlyARunCanTell
    return value
