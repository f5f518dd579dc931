"""All that a run needs to go on exactly where it stopped, in one safetensors file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..errors import SBAError
from ..storage import parse_json, read_header, read_tensors, write_tensors
from .settings import Settings
from .trainer import Trainer

VERSION = "1"


def state_path(output: Path) -> Path:
    """Its own suffix keeps it out of the node's list of adapters."""
    return output.with_suffix(".sba-state")


def settings_of_old_run(path: Path, settings: Settings) -> Settings:
    """A run of 0.1.0 goes on under AdamW, and with adaptive rank only if it began so."""
    saved = parse_json(read_header(path)[1].get("sba.run"))
    if not isinstance(saved, dict) or "optimizer" in saved:
        return settings
    return replace(settings, optimizer="adamw", adaptive_rank=bool(saved.get("adaptive_rank")))


def save_state(path: Path, trainer: Trainer, run: dict[str, Any]) -> None:
    """`run` holds what must not change when the run is resumed."""
    tensors = trainer.state() | {"model": trainer.denoiser.sample_of_weights()}
    write_tensors(path, tensors, {"sba.state_version": VERSION, "sba.run": json.dumps(run)})


def load_state(path: Path, trainer: Trainer, run: dict[str, Any]) -> dict[str, Any]:
    """Returns `run` as it was saved."""
    tensors, metadata = read_tensors(path)
    saved = parse_json(metadata.get("sba.run"))
    if metadata.get("sba.state_version") != VERSION or not isinstance(saved, dict):
        raise SBAError(f"{path.name} is not a training state of version {VERSION}.")
    changed = [key for key in run if saved.get(key, run[key]) != run[key]]
    model, then = trainer.denoiser.sample_of_weights(), tensors.get("model", torch.empty(0))
    # The margin allows for another precision.
    if model.shape != then.shape or (model - then).norm() > 0.01 * model.norm():
        changed.append("the model")
    if changed:
        raise SBAError(
            f"{path.name} can't be resumed, as these have changed: {', '.join(changed)}. "
            "Put them back, choose another name, or ask to overwrite."
        )
    try:
        trainer.restore(tensors)
    except ValueError as error:
        raise SBAError(f"{path.name} is damaged: {error}.") from None
    return saved
