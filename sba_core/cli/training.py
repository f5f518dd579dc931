"""`sba train` and `sba evaluate`, on Diffusers."""

import argparse
import json
import os
import sys
from dataclasses import fields
from functools import partial

import torch
from accelerate import PartialState
from accelerate.utils import reduce

from ..adapter import Look
from ..data.cache import Cache
from ..data.dataset import read_dataset
from ..data.examples import encode_dataset
from ..demo.host import DemoHost
from ..errors import SBAError
from ..file_format import load_adapter
from ..integrations.diffusers_training import PipelineHost
from ..integrations.diffusers_unet import z_width
from ..lora.mixing import as_look
from ..lora.reading import read_lora
from ..training import run
from ..training.evaluation import acting, fixed_noise_loss
from ..training.host import compute_dtype
from ..training.settings import Settings
from ..training.state import state_path
from ..training.trainer import Processes
from .console import Console


def train(args: argparse.Namespace) -> None:
    settings = Settings(**{spec.name: getattr(args, spec.name) for spec in fields(Settings)})
    if args.resume and args.overwrite:
        raise SBAError("Give --resume or --overwrite, not both.")
    if_exists: run.IfExists = "resume" if args.resume else "overwrite" if args.overwrite else "stop"
    run.check_output(args.output, if_exists)
    dataset = read_dataset(args.data, args.trigger, args.folders_as_bases, args.regularisation)

    place = _place()
    processes = Processes(
        place.process_index, place.num_processes, partial(reduce, reduction="mean")
    )
    host = _load_host(args.model, place.device, settings.precision)
    lora = _start_from(args, host) if args.start_from else None
    job = run.Job(host, dataset, settings, args.output, args.cache, if_exists, lora, processes)
    console = Console(args.output.with_suffix(".logs"), silent=not place.is_main_process)
    try:
        with console.open():
            run.train(job, console)
    except KeyboardInterrupt:
        if place.is_main_process and state_path(args.output).exists():
            print("Stopped and saved. Add --resume to go on.", file=sys.stderr)
        raise
    finally:
        place.destroy_process_group()
    if place.is_main_process:
        print(args.output)


def evaluate(args: argparse.Namespace) -> None:
    settings = Settings(resolution=args.resolution, precision=args.precision)
    adapter = load_adapter(args.adapter) if args.adapter else None
    dataset = read_dataset(args.data, args.trigger, args.folders_as_bases)
    host = _load_host(args.model, _place().device, settings.precision)
    console, cache = Console(), Cache(args.cache, host)
    resolution = settings.resolution or host.resolution
    examples = encode_dataset(dataset, cache, resolution, 0, console.progress).train
    denoiser = host.denoiser(compute_dtype(settings.precision, host.device))
    if adapter:
        adapter.check_fits("sdxl", denoiser.linears, z_width(denoiser.unet))
    scoring = partial(console.progress, "Scoring")
    loss = fixed_noise_loss(examples, cache, denoiser, acting(denoiser, adapter), scoring)
    print(json.dumps({"loss": loss}) if args.json else f"Loss {loss:.5f}")


def _place() -> PartialState:
    # Accelerate joins CPU processes into a group only when told that they are on the CPU.
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return PartialState(cpu=several and not torch.accelerator.is_available())


def _load_host(model: str, device: torch.device, precision: str) -> DemoHost | PipelineHost:
    if model == "demo":
        return DemoHost(device)
    return PipelineHost.load(model, device, compute_dtype(precision, device))


def _start_from(args: argparse.Namespace, host: DemoHost | PipelineHost) -> Look:
    """The LoRA as a look. Its host part goes into the frozen model too."""
    look = as_look(read_lora(args.start_from))
    if look.host_part:
        tensors = look.host_part.tensors
        if isinstance(host, DemoHost) or any(".diff" in key or "_norm" in key for key in tensors):
            raise SBAError(
                f"{args.start_from.name} has parts outside the adapter's layers that Diffusers "
                "can't apply to this model. Start from it with the Train SBA Adapter node."
            )
        host.merge_lora(tensors)
    return look
