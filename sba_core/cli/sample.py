"""Draw a labelled grid of adapters, strengths and prompts, to pick the best save from."""

import argparse
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from PIL import Image

from ..adapter import Adapter
from ..controls import Controls
from ..data.pictures import to_picture
from ..errors import SBAError, printable
from ..report.comparison import Comparison, with_saves
from ..storage import refuse_existing, replacing
from ..training.evaluation import SAMPLE_STEPS, AdaptedModel, sample
from ..training.settings import Settings
from .flags import Add
from .prompting import PromptedModel, check_sampling_flags, sampling_flags


def add_flags(add: Add) -> None:
    several = {"nargs": "+", "action": "extend"}
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--adapter", type=Path, required=True, metavar="FILE", help="A column each.", **several)
    add("--saves", action="store_true", help="Add the saves that training kept of each adapter.")
    add("--prompt", required=True, metavar="TEXT", help="With its trigger word.", **several)
    add("--strengths", type=float, metavar="S", help="A row each. Default: 1", **several)
    add("--output", type=Path, required=True, metavar="PNG", help="The picture to write.")
    add("--overwrite", action="store_true", help="Replace a picture of that name.")
    add("--seed", type=int, default=0, metavar="N", help="For all pictures. Default: 0")
    add("--steps", type=int, default=SAMPLE_STEPS, metavar="N", help=f"Default: {SAMPLE_STEPS}")
    sampling_flags(add)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    _check_flags(args)
    files = args.adapter
    if args.saves:
        files = [file for adapter in args.adapter for file in with_saves(adapter)]
    comparison = Comparison(files, args.strengths or [1.0], args.prompt, args.negative)
    for remark in comparison.remarks() + _left_out(comparison):
        print(printable(remark), file=sys.stderr)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=args.output.parent).close()  # A read-only folder must not cost the wait.

    model = PromptedModel(args)
    for outline in comparison.outlines:
        model.check_fits(outline)
    draw = partial(_draw, model, args)
    with tqdm(desc="Sampling", total=comparison.cells, leave=False) as bar:
        page = comparison.draw(draw, lambda done, _: bar.update(done - bar.n))
    with replacing(args.output) as target:
        page.save(target, "PNG")
    print(printable(str(args.output)))


def _check_flags(args: argparse.Namespace) -> None:
    check_sampling_flags(args)
    Settings(seed=args.seed)
    if not 1 <= args.steps <= 999:
        raise SBAError(f"steps is {args.steps}, not 1 to 999.")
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


def _draw(
    model: PromptedModel,
    args: argparse.Namespace,
    adapter: Adapter | None,
    strength: float,
    prompt: str,
) -> Image.Image:
    """One picture of the grid."""
    adapted = AdaptedModel(model.denoiser, adapter, Controls(strength))
    prompts = model.prompts[prompt], model.negative
    latent = sample(adapted, *prompts, model.resolution, args.seed, model.cfg, args.steps)
    return to_picture(model.host.decode(latent)[0])
