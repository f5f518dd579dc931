"""`sba train` and `sba evaluate`, on Diffusers."""

import argparse
import json
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from accelerate.utils import reduce

from .. import metadata as keys
from ..adapter import Adapter, Look
from ..data.cache import Cache
from ..data.dataset import read_dataset
from ..data.examples import Example, encode_dataset
from ..demo.host import DemoHost
from ..errors import SBAError
from ..file_format import load_adapter
from ..integrations.diffusers_unet import z_width
from ..log import news
from ..lora.host_parts import sides_of
from ..lora.mixing import read_looks
from ..lora.pieces import UP, is_plain_lora
from ..sdxl import FAMILY
from ..storage import read_header
from ..training import run
from ..training.evaluation import AdaptedModel, fixed_noise_loss
from ..training.host import Host, compute_dtype
from ..training.job import IfExists, Job, as_flag, start_of
from ..training.settings import Settings
from ..training.trainer import Processes
from .console import Console
from .loading import load_host, this_process


def train(args: argparse.Namespace) -> None:
    values = {spec.name: getattr(args, spec.name) for spec in fields(Settings)}
    values["sample_prompt"] = "\n".join(args.sample_prompt)
    settings = Settings(**values)
    if args.resume and args.overwrite:
        raise SBAError("Give --resume or --overwrite, not both.")
    if_exists: IfExists = "resume" if args.resume else "overwrite" if args.overwrite else "stop"

    process = this_process()
    mean = partial(reduce, reduction="mean")
    processes = Processes(process.process_index, process.num_processes, mean)
    console = Console(args.output.with_suffix(".logs"), silent=not process.is_main_process)
    try:
        if process.is_main_process:  # A large folder takes a while to read.
            run.check_output(args.output, if_exists, as_flag)
        start_from = _read_start(args.start_from) if args.start_from else None
        dataset = read_dataset(
            args.data, args.trigger, args.folders_as_bases, args.regularisation, args.cache
        )
        job = Job(
            host=partial(_host_with, args),
            data=dataset,
            settings=settings,
            output=args.output,
            cache_folder=args.cache,
            if_exists=if_exists,
            start_from=start_from,
            processes=processes,
            spell=as_flag,
        )
        with console.open():
            run.train(job, console)
    finally:
        process.destroy_process_group()
    if process.is_main_process:
        print(args.output)


def evaluate(args: argparse.Namespace) -> None:
    settings = Settings(resolution=args.resolution, precision=args.precision)
    adapter = load_adapter(args.adapter) if args.adapter else None
    dataset = read_dataset(args.data, args.trigger, args.folders_as_bases, cache=args.cache)
    host = load_host(args.model, settings.precision)
    console = Console()
    cache = Cache(args.cache, host)
    resolution = settings.resolution or host.resolution
    subject = replace(dataset, regularisation=())
    examples = encode_dataset(subject, cache, resolution, 0, console.progress).train
    denoiser = host.denoiser(compute_dtype(settings.precision, host.device))
    model = AdaptedModel(denoiser, adapter)
    if adapter:
        adapter.check_fits(FAMILY, denoiser.linears, z_width(denoiser.unet))
        _say_what_is_not_scored(adapter, model, examples)
    scoring = partial(console.progress, "Scoring")
    loss = fixed_noise_loss(examples, cache, denoiser, model, scoring)
    print(json.dumps({"loss": loss}) if args.json else f"Loss {loss:.5f}")


def _say_what_is_not_scored(adapter: Adapter, model: AdaptedModel, examples: list[Example]) -> None:
    uncalled = sum(not any(model.called(example.caption)) for example in examples)
    if uncalled:
        news.warning(
            "%s of %s captions call no look, and score as the base model. Give --trigger or "
            "--folders-as-bases as in training.", uncalled, len(examples),
        )  # fmt: skip
    if any(look.host_part for look in adapter.looks):
        news.warning("A LoRA's text encoder and merged parts are left out.")


def _read_start(path: Path) -> Adapter | Look:
    source = read_looks(path)
    return start_of(source, is_adapter=keys.VERSION in read_header(path)[1])


def _host_with(args: argparse.Namespace, look: Look | None) -> Host:
    """The model, with the look's host part merged in."""
    if look is None or look.host_part is None:
        return load_host(args.model, args.precision)
    refusal = SBAError(
        f"{args.start_from.name} has parts outside the adapter's layers that Diffusers can't apply "
        "to this model. Start from it with the Train SBA Adapter node."
    )
    part = look.host_part
    if sides_of(look).unet or not is_plain_lora(part.tensors):
        raise refusal
    host = load_host(args.model, args.precision)
    if isinstance(host, DemoHost):
        raise refusal

    tensors = {}
    for key, tensor in part.tensors.items():
        tensors[key] = tensor.float() * (part.clip_strength if key.endswith(UP) else 1)
    try:
        host.merge_lora(tensors)
    except (ValueError, RuntimeError, LookupError):  # Its text encoders are another model's.
        raise refusal from None
    return host
