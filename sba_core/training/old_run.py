"""Goes on with a run that release 0.1.0 stopped, whose state has version 1."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapter import Gate, Look
from ..data.dataset import Dataset
from ..data.identity import of_dataset
from ..log import news
from ..storage import digest
from . import identity, old_pictures, saves
from .job import Job
from .old_state import MERGED_PROJECTIONS, trained_layers
from .output import is_unfinished
from .state import Record, State

DEFAULT_STEPS = 1000
NEW_DEFAULTS = ("adaptive_rank", "decay")  # A command that doesn't name these meant the old ones.
LORA_GATE_BIAS = 30.0


def migrated(tensors: dict[str, Tensor], saved: Any, job: Job) -> State:
    """A version 1 state as today's, or a ValueError. `saved` is what it holds as `sba.run`.

    The trainer itself brings the weights and the optimiser's moments into today's layout.
    """
    needed = {"losses", "model", "weights", "gate"} - tensors.keys()
    if needed or not isinstance(saved, dict):
        raise ValueError(f"it has no {min(needed, default='settings')}")
    run_id = digest(saved)

    then = dict(saved)
    then[identity.PICTURES] = _pictures_digest(then.pop("the pictures or captions", None), job)
    then[identity.START] = then.pop("the LoRA to start from", None)
    lora = job.start_from
    if isinstance(lora, Look):
        # A look no longer shows whether its LoRA held the projections as convolutions.
        whole = _lora_digest(lora, merged_projections=False)
        partly = _lora_digest(lora, merged_projections=True)
        if then[identity.START] == partly != whole:
            tensors = tensors | {MERGED_PROJECTIONS: torch.ones(1)}
        if then[identity.START] in (whole, partly):
            then[identity.START] = identity.of_start(lora)

    pinned: dict[str, Any] = {"optimizer": "adamw"}
    pinned |= {name: then[name] for name in NEW_DEFAULTS if name in then}
    fixed_gate = None
    if job.folders:  # Its folders were one look's bases, under a gate that was fitted to them.
        pinned |= {"bases": len(_basis_names(job)), "gate": "shared"}
        fixed_gate = tensors["gate"]

    finished = job.output.exists() and not is_unfinished(job.output, run_id)
    record = Record(run_id, saves.next_run(job.output), then | pinned, finished=finished)
    record.pinned = pinned | {"steps": DEFAULT_STEPS}
    losses = tensors["losses"].flatten().tolist()
    return State(record, losses, [tensors], {"model": tensors["model"]}, fixed_gate)


def under_fixed_gate(start: Look, matrix: Tensor, job: Job) -> Look:
    """The look with a basis for each folder, and the gate whose weight and bias are `matrix`."""
    assert start.gate.z_width
    folders = _basis_names(job)
    if matrix.shape != (1, len(folders), start.gate.z_width + 1) or not matrix.isfinite().all():
        raise ValueError("its gate is not one for these folders")
    gate = Gate(matrix[..., -1].float(), matrix[..., :-1].float())
    return replace(start, gate=gate, basis_names=folders)


def _basis_names(job: Job) -> tuple[str, ...]:
    return old_pictures.basis_names(job.data) if isinstance(job.data, Dataset) else ()


def _pictures_digest(saved: object, job: Job) -> object:
    """Today's digest in place of the saved one, if only the way that folders are read differs."""
    if not isinstance(job.data, Dataset):
        return saved
    today, _ = of_dataset(job.data)
    if saved == today or saved != old_pictures.digest_of(job.data):
        return saved
    news.info(
        "The run goes on with its folder as this release reads it. The dataset's report shows "
        "which pictures and captions that is."
    )
    return today


def _lora_digest(lora: Look, merged_projections: bool) -> str:
    """As version 1 took it: of a LoRA's gate, and of only those layers that it could train."""
    tensors = [torch.full((1, 1), LORA_GATE_BIAS)]
    for name in sorted(trained_layers(lora.layers, merged_projections)):
        tensors += lora.layers[name]
    return digest(*tensors)
