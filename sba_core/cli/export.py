"""Write the closest LoRA to each look that the prompts call."""

import argparse
from functools import partial
from pathlib import Path

from torch import Tensor

from ..adapter import Adapter
from ..controls import Controls
from ..errors import SBAError, printable
from ..lora.export import MAX_CFG, export, plan
from ..lora.fitting import STEPS, Sampler, Watcher
from ..lora.mixing import combine, read_looks
from ..sdxl import FAMILY
from ..storage import refuse_existing
from ..training.evaluation import AdaptedModel, EncodedPrompt, ddim, guided
from ..training.host import Host, compute_dtype
from ..training.settings import Settings
from .combine import check_files, output_flags
from .flags import Add, setting_flags


def add_flags(add: Add) -> None:
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--adapter", type=Path, required=True, metavar="FILE", help="The adapter to export.")
    add("--look", metavar="NAME", help="Export only this look, whatever words the prompts have.")
    prompts = {"nargs": "+", "action": "extend", "required": True}
    add("--prompt", metavar="TEXT", help="Prompts like those that the LoRA is for.", **prompts)
    add("--negative", default="", metavar="TEXT", help="The negative prompt.")
    add("--cfg", type=float, metavar="N", help="Default: the model's own, 5 for SDXL")
    output_flags(add)
    setting_flags(add, ["resolution", "precision"])


def run(args: argparse.Namespace) -> None:
    from .loading import load_host

    Settings(resolution=args.resolution)
    if args.resolution % 8:
        raise SBAError(f"resolution is {args.resolution}, not a multiple of 8.")
    if args.cfg is not None and not 0 <= args.cfg <= MAX_CFG:
        raise SBAError(f"cfg is {args.cfg}, not 0 to {MAX_CFG}.")
    check_files([args.adapter], args.output, overwrite=True)
    adapter = combine([read_looks(args.adapter)])
    planned = plan(adapter, _controls(adapter, args.look), args.prompt, args.output)
    if not args.overwrite:
        refuse_existing(*planned.files)

    sampler = _sampler(load_host(args.model, args.precision), adapter, args)
    outcome = export(planned, sampler)
    print(printable("\n".join(outcome.lines)))
    if outcome.refused:
        raise SBAError("Some looks were not saved.")


def _controls(adapter: Adapter, look: str | None) -> Controls:
    names = [each.name for each in adapter.looks]
    if look is None:
        return Controls()
    if look not in names:
        raise SBAError(f"{adapter.name} has no look {look!r}. It has {', '.join(names)}.")
    sliders = [float(name == look) for name in names]
    return Controls(sliders=sliders, always_on=[names.index(look) + 1])


def _sampler(host: Host, adapter: Adapter, args: argparse.Namespace) -> Sampler:
    from ..integrations.diffusers_unet import z_width

    prompts = {}
    for text in (args.negative, *args.prompt):  # before the text encoders make way for the UNet
        prompts[text] = EncodedPrompt(text, *host.encode_text(text))
    denoiser = host.denoiser(compute_dtype(args.precision, host.device))
    adapter.check_fits(FAMILY, denoiser.linears, z_width(denoiser.unet))
    cfg = host.guidance if args.cfg is None else args.cfg
    resolution = args.resolution or host.resolution
    base = AdaptedModel(denoiser, None)

    def sample(prompt: str, seed: int, watcher: Watcher) -> None:
        pooled = prompts[prompt].pooled[None].to(denoiser.device)
        predict = guided(base, prompts[prompt], prompts[args.negative], resolution, cfg)

        def watched(x: Tensor, timestep: Tensor) -> Tensor:
            z = denoiser.z(timestep, pooled)
            return watcher(partial(predict, x, timestep), z, float(timestep))

        ddim(watched, denoiser, resolution, seed, STEPS)

    return Sampler(denoiser.linears, denoiser.dtype, cfg, sample)
