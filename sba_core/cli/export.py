"""Write the closest LoRA to each look that the prompts call."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ..adapter import Adapter
from ..controls import Controls
from ..errors import SBAError, printable
from ..lora.export import export, plan
from ..lora.fitting import STEPS, Sampler, Watcher
from ..lora.mixing import combine, read_looks
from ..storage import refuse_existing
from ..training.evaluation import AdaptedModel, ddim, guided
from .combine import check_files, output_flags
from .flags import Add
from .prompting import PromptedModel, check_sampling_flags, sampling_flags


def add_flags(add: Add) -> None:
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--adapter", type=Path, required=True, metavar="FILE", help="The adapter to export.")
    add("--look", metavar="NAME", help="Export only this look, whatever words the prompts have.")
    prompts = {"nargs": "+", "action": "extend", "required": True}
    add("--prompt", metavar="TEXT", help="Prompts like those that the LoRA is for.", **prompts)
    output_flags(add)
    sampling_flags(add)


def run(args: argparse.Namespace) -> None:
    check_sampling_flags(args)
    check_files([args.adapter], args.output, overwrite=True)
    adapter = combine([read_looks(args.adapter)])
    controls = Controls()
    if args.look is not None:
        adapter = _only(args.look, adapter)
        controls = Controls(always_on=[1])
    planned = plan(adapter, controls, args.prompt, args.output)
    if not args.overwrite:
        refuse_existing(*planned.files)

    model = PromptedModel(args)
    model.check_fits(adapter)
    outcome = export(planned, _sampler(model))
    print(printable("\n".join(outcome.lines)))
    if outcome.refused:
        raise SBAError("Some looks were not saved.")


def _only(name: str, adapter: Adapter) -> Adapter:
    """The adapter without its other looks."""
    names = [look.name for look in adapter.looks]
    if name not in names:
        raise SBAError(f"{adapter.name} has no look {name!r}. It has {', '.join(names)}.")
    return replace(adapter, looks=(adapter.looks[names.index(name)],))


def _sampler(model: PromptedModel) -> Sampler:
    denoiser = model.denoiser
    base = AdaptedModel(denoiser, None)

    def sample(prompt: str, seed: int, watcher: Watcher) -> None:
        pooled = model.prompts[prompt].pooled[None].to(denoiser.device)
        predict = guided(base, model.prompts[prompt], model.negative, model.resolution, model.cfg)

        def watched(x: Tensor, timestep: Tensor) -> Tensor:
            z = denoiser.z(timestep, pooled)
            return watcher(partial(predict, x, timestep), z, float(timestep))

        ddim(watched, denoiser, model.resolution, seed, STEPS)

    return Sampler(denoiser.linears, denoiser.dtype, model.cfg, sample)
