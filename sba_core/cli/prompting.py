"""What the commands that sample prompts share: their flags, and a model that is ready for them."""

import argparse

from ..adapter import Adapter
from ..errors import SBAError
from ..lora.export import MAX_CFG
from ..sdxl import FAMILY
from ..training.evaluation import EncodedPrompt
from ..training.host import compute_dtype
from ..training.settings import Settings
from .flags import Add, setting_flags


def sampling_flags(add: Add) -> None:
    add("--negative", default="", metavar="TEXT", help="The negative prompt.")
    add("--cfg", type=float, metavar="N", help="Default: the model's own, 5 for SDXL")
    setting_flags(add, ["resolution", "precision"])


def check_sampling_flags(args: argparse.Namespace) -> None:
    Settings(resolution=args.resolution)
    if args.resolution % 8:
        raise SBAError(f"resolution is {args.resolution}, not a multiple of 8.")
    if args.cfg is not None and not 0 <= args.cfg <= MAX_CFG:
        raise SBAError(f"cfg is {args.cfg}, not 0 to {MAX_CFG}.")


class PromptedModel:
    """The command's model with its prompts encoded, and its own values for flags left out."""

    def __init__(self, args: argparse.Namespace) -> None:
        from .loading import load_host

        self.host = host = load_host(args.model, args.precision)
        self.prompts = {}
        for text in (args.negative, *args.prompt):  # before the text encoders make way for the UNet
            self.prompts[text] = EncodedPrompt(text, *host.encode_text(text))
        self.negative = self.prompts[args.negative]
        self.denoiser = host.denoiser(compute_dtype(args.precision, host.device))
        self.resolution: int = args.resolution or host.resolution
        self.cfg: float = host.guidance if args.cfg is None else args.cfg

    def check_fits(self, adapter: Adapter) -> None:
        from ..integrations.diffusers_unet import z_width

        adapter.check_fits(FAMILY, self.denoiser.linears, z_width(self.denoiser.unet))
