"""All that a run needs to go on exactly where it stopped, in one safetensors file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..errors import SBAError
from ..storage import parse_json, read_tensors, write_tensors
from .trainer import Trainer

VERSION = "1"
MOMENTS = ("exp_avg", "exp_avg_sq")


def state_path(output: Path) -> Path:
    """Its own suffix keeps it out of the node's list of adapters."""
    return output.with_suffix(".sba-state")


def save_state(path: Path, trainer: Trainer, run: dict[str, Any]) -> None:
    """`run` holds what must not change when the run is resumed."""
    parameters = trainer.parameters
    tensors = {
        "weights": parameters.weights,
        "gate": parameters.gate,
        "losses": torch.tensor(trainer.losses, dtype=torch.float64),
        "loss_scale": torch.tensor(trainer.loss_scale),
        "model": trainer.denoiser.sample_of_weights(),
    }
    gate = parameters.start.gate
    if gate.projection is not None and gate.center is not None:
        tensors |= {"projection": gate.projection, "center": gate.center}
    for i, moments in trainer.optimizer.state_dict()["state"].items():
        tensors |= {f"adam.{i}.{key}": value for key, value in moments.items()}
    write_tensors(path, tensors, {"sba.state_version": VERSION, "sba.run": json.dumps(run)})


def load_state(path: Path, trainer: Trainer, run: dict[str, Any]) -> None:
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
        _restore(trainer, tensors)
    except (KeyError, RuntimeError) as error:
        raise SBAError(f"{path.name} is damaged: {error!r}.") from None


@torch.no_grad()
def _restore(trainer: Trainer, tensors: dict[str, torch.Tensor]) -> None:
    parameters = trainer.parameters
    parameters.weights.copy_(tensors["weights"].view_as(parameters.weights))
    parameters.gate.copy_(tensors["gate"].view_as(parameters.gate))
    if "projection" in tensors:  # Another machine may give the components other signs.
        gate = replace(
            parameters.start.gate, projection=tensors["projection"], center=tensors["center"]
        )
        parameters.start = replace(parameters.start, gate=gate)
        parameters.fixed_gate = gate.to(trainer.denoiser.device)
    trainer.losses = tensors["losses"].tolist()
    if trainer.loss_scale != 1 and tensors["loss_scale"] != 1:  # Both parts are in fp16.
        trainer.loss_scale = float(tensors["loss_scale"])
    optimizer = trainer.optimizer.state_dict()
    for i, parameter in enumerate(trainer.trained):
        if f"adam.{i}.step" in tensors:
            moments = {k: tensors[f"adam.{i}.{k}"].view_as(parameter) for k in MOMENTS}
            optimizer["state"][i] = {"step": tensors[f"adam.{i}.step"], **moments}
    trainer.optimizer.load_state_dict(optimizer)
