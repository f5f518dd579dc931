"""Draw a labelled grid of adapters, strengths and prompts, to pick the best save from."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryFile

from PIL import Image

from ..adapter import Adapter
from ..controls import Controls
from ..data.pictures import to_picture
from ..errors import SBAError, printable
from ..report.comparison import Comparison, with_saves
from ..sdxl import FAMILY
from ..storage import refuse_existing, replacing
from ..training.evaluation import SAMPLE_STEPS, AdaptedModel, EncodedPrompt, sample
from ..training.host import Host, compute_dtype
from ..training.settings import Settings
from .flags import Add, setting_flags


def add_flags(add: Add) -> None:
    several = {"nargs": "+", "action": "extend"}
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--adapter", type=Path, required=True, metavar="FILE", help="A column each.", **several)
    add("--saves", action="store_true", help="Add the saves that training kept of each adapter.")
    add("--prompt", required=True, metavar="TEXT", help="With its trigger word.", **several)
    add("--strengths", type=float, metavar="S", help="A row each. Default: 1", **several)
    add("--negative", default="", metavar="TEXT", help="The negative prompt.")
    add("--output", type=Path, required=True, metavar="PNG", help="The picture to write.")
    add("--overwrite", action="store_true", help="Replace a picture of that name.")
    add("--seed", type=int, default=0, metavar="N", help="For all pictures. Default: 0")
    add("--steps", type=int, default=SAMPLE_STEPS, metavar="N", help=f"Default: {SAMPLE_STEPS}")
    add("--cfg", type=float, metavar="N", help="Default: the model's own, 5 for SDXL")
    setting_flags(add, ["resolution", "precision"])


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from .loading import load_host

    _check_flags(args)
    files = args.adapter
    if args.saves:
        files = [file for adapter in args.adapter for file in with_saves(adapter)]
    comparison = Comparison(files, args.strengths or [1.0], args.prompt, args.negative)
    for remark in comparison.remarks() + _left_out(comparison):
        print(printable(remark), file=sys.stderr)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=args.output.parent).close()  # A read-only folder must not cost the wait.

    sampler = _Sampler(load_host(args.model, args.precision), args)
    for outline in comparison.outlines:
        sampler.check_fits(outline)
    with tqdm(desc="Sampling", total=comparison.cells, leave=False) as bar:
        page = comparison.draw(sampler.draw, lambda done, _: bar.update(done - bar.n))
    with replacing(args.output) as target:
        page.save(target, "PNG")
    print(printable(str(args.output)))


def _check_flags(args: argparse.Namespace) -> None:
    Settings(resolution=args.resolution, seed=args.seed)
    if args.resolution % 8:
        raise SBAError(f"resolution is {args.resolution}, not a multiple of 8.")
    if not 1 <= args.steps <= 999:
        raise SBAError(f"steps is {args.steps}, not 1 to 999.")
    if args.cfg is not None and not 0 <= args.cfg <= 100:
        raise SBAError(f"cfg is {args.cfg}, not 0 to 100.")
    if args.output.suffix.lower() != ".png":
        raise SBAError(f"{args.output.name} must end in .png.")
    if not args.overwrite:
        refuse_existing(args.output)


def _left_out(comparison: Comparison) -> list[str]:
    lines = []
    for outline in comparison.outlines:
        if any(look.host_part for look in outline.looks):
            lines.append(
                f"{outline.name} has parts of a LoRA, such as its text encoders, that this grid "
                "leaves out. The Compare SBA Saves node applies them."
            )
    return lines


class _Sampler:
    """Draws a grid's pictures on a host, with the command's flags."""

    def __init__(self, host: Host, args: argparse.Namespace) -> None:
        self.host = host
        self.args = args
        self.prompts = {}
        for text in (args.negative, *args.prompt):  # before the text encoders make way for the UNet
            self.prompts[text] = EncodedPrompt(text, *host.encode_text(text))
        self.denoiser = host.denoiser(compute_dtype(args.precision, host.device))

    def check_fits(self, adapter: Adapter) -> None:
        from ..integrations.diffusers_unet import z_width

        adapter.check_fits(FAMILY, self.denoiser.linears, z_width(self.denoiser.unet))

    def draw(self, adapter: Adapter | None, strength: float, prompt: str) -> Image.Image:
        host, args = self.host, self.args
        model = AdaptedModel(self.denoiser, adapter, Controls(strength))
        positive, negative = self.prompts[prompt], self.prompts[args.negative]
        resolution = args.resolution or host.resolution
        cfg = host.guidance if args.cfg is None else args.cfg
        latent = sample(model, positive, negative, resolution, args.seed, cfg, args.steps)
        return to_picture(host.decode(latent)[0])
