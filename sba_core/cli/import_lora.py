"""Make one adapter of up to 16 LoRAs."""

import argparse
from pathlib import Path

from ..errors import SBAError
from ..file_format import load_adapter, save_adapter
from ..lora.mixing import mix_loras
from ..lora.reading import read_lora
from ..report.description import as_text
from ..storage import refuse_existing
from .flags import Add


def add_flags(add: Add) -> None:
    add("loras", type=Path, nargs="+", metavar="LORA")
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--strengths", type=float, nargs="+", metavar="S", help="One for each LoRA. Default: 1")
    add("--overwrite", action="store_true", help="Replace files that exist.")


def run(args: argparse.Namespace) -> None:
    strengths = args.strengths or [1.0] * len(args.loras)
    if len(strengths) != len(args.loras):
        raise SBAError(f"There are {len(args.loras)} LoRAs and {len(strengths)} strengths.")
    if args.output.suffix != ".safetensors":
        raise SBAError(f"{args.output.name} must end in .safetensors.")
    if args.output.resolve() in [path.resolve() for path in args.loras]:
        raise SBAError(f"{args.output.name} is one of the LoRAs. Choose another output.")
    mix = mix_loras([read_lora(path) for path in args.loras], strengths)
    if not args.overwrite:
        refuse_existing(args.output)
    save_adapter(mix, args.output)
    print(as_text(load_adapter(args.output)))
