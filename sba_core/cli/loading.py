"""Loads the model that a command's `--model` names, on Diffusers. It needs the `train` extra."""

import os

import torch
from accelerate import PartialState

from ..demo.host import DemoHost
from ..integrations.diffusers_training import PipelineHost
from ..training.host import compute_dtype


def this_process() -> PartialState:
    """This process's device, and its place among those that `accelerate launch` started."""
    # Accelerate joins CPU processes into a group only when told that they are on the CPU.
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return PartialState(cpu=several and not torch.accelerator.is_available())


def load_host(model: str, precision: str = "auto") -> DemoHost | PipelineHost:
    """`model` is a checkpoint file, a Diffusers folder, a hub id, or `demo`."""
    device = this_process().device
    if model == "demo":
        return DemoHost(device)
    return PipelineHost.load(model, device, compute_dtype(precision, device))
