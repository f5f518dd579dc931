"""All that a run needs to go on exactly where it stopped, in one safetensors file.

docs/file-format.md sets it out. Version 1 is read by `old_run`.
"""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import metadata as keys
from ..storage import digest, parse_json, write_tensors
from .settings import Settings

VERSION = "2"


@dataclass
class Record:
    """All of a run's state that is not a tensor."""

    id: str  # which its adapter files carry too
    number: int  # among the runs under its name, from 1
    identity: dict[str, Any] = field(default_factory=dict)  # what can't change on a resume
    labels: dict[str, str] = field(default_factory=dict)  # for those values that are digests
    pinned: dict[str, Any] = field(default_factory=dict)  # settings as an older release had them
    overwrites: bool = False  # whether it may replace a file that it didn't write
    finished: bool = False

    def settings(self, given: Settings) -> Settings:
        """The settings under which the run goes on. A pinned length gives way to one given."""
        pinned = dict(self.pinned)
        if given.steps >= 0:
            pinned.pop("steps", None)
        return replace(given, **pinned)


@dataclass
class State:
    record: Record
    losses: list[float] = field(default_factory=list)  # of all looks, in the order of their steps
    looks: list[dict[str, Tensor]] = field(default_factory=list)  # each `Trainer.state()`
    probes: dict[str, Tensor] = field(default_factory=dict)  # that tell models apart
    fixed_gate: Tensor | None = None  # [1, K, d_z + 1], of a folder run that 0.1.0 began


def state_path(output: Path) -> Path:
    """Its own suffix keeps it out of the node's list of adapters."""
    return output.with_suffix(".sba-state")


def write_state(path: Path, state: State) -> None:
    tensors = {"losses": torch.tensor(state.losses, dtype=torch.float64)}
    for name, probe in state.probes.items():
        tensors[f"probes.{name}"] = probe
    for i, look in enumerate(state.looks):
        for name, tensor in look.items():
            tensors[f"looks.{i}.{name}"] = tensor
    if state.fixed_gate is not None:
        tensors["fixed_gate"] = state.fixed_gate
    record = json.dumps(asdict(state.record))
    checksum = _checksum(record, tensors)
    metadata = {keys.STATE_VERSION: VERSION, keys.RUN: record, keys.STATE_CHECKSUM: checksum}
    write_tensors(path, tensors, metadata)


def parse_state(tensors: dict[str, Tensor], metadata: dict[str, str]) -> State:
    """The state in a file of this version, or a ValueError that says what is wrong with it."""
    text = metadata.get(keys.RUN, "")
    if metadata.get(keys.STATE_CHECKSUM) != _checksum(text, tensors):
        raise ValueError("its contents have changed since it was saved")
    looks: list[dict[str, Tensor]] = []
    while look := _under(f"looks.{len(looks)}.", tensors):
        looks.append(look)
    if "losses" not in tensors or not looks:
        raise ValueError("it has no losses or no look")
    record = _parse_record(parse_json(text))
    losses = tensors["losses"].flatten().tolist()
    return State(record, losses, looks, _under("probes.", tensors), tensors.get("fixed_gate"))


def _parse_record(saved: Any) -> Record:
    example = Record("", 0)
    for spec in fields(Record):
        kind = type(getattr(example, spec.name))
        if not isinstance(saved, dict) or not isinstance(saved.get(spec.name), kind):
            raise ValueError(f"its record has no {spec.name}")
    record = Record(**{spec.name: saved[spec.name] for spec in fields(Record)})
    try:
        Settings(**record.pinned)
    except TypeError:
        raise ValueError("it pins settings that this release doesn't have") from None
    return record


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _checksum(record: str, tensors: dict[str, Tensor]) -> str:
    """A crash or a bad copy can leave a file of the right size that is partly zeros."""
    names = sorted(tensors)
    return digest(record, names, *(tensors[name] for name in names))
