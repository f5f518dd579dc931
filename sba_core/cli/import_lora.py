"""Make one adapter of up to 16 LoRAs."""

import argparse
from pathlib import Path

from ..errors import SBAError
from ..lora.mixing import Tuning, lora_source
from ..lora.reading import read_lora
from .combine import check_files, output_flags, write_mix
from .flags import Add


def add_flags(add: Add) -> None:
    add("loras", type=Path, nargs="+", metavar="LORA")
    output_flags(add)
    add("--strengths", type=float, nargs="+", metavar="S", help="One for each LoRA. Default: 1")


def run(args: argparse.Namespace) -> None:
    strengths = args.strengths or [1.0] * len(args.loras)
    if len(strengths) != len(args.loras):
        raise SBAError(f"There are {len(args.loras)} LoRAs and {len(strengths)} strengths.")
    tunings = [Tuning(strength) for strength in strengths]
    check_files(args.loras, args.output, args.overwrite)
    sources = []
    for path, tuning in zip(args.loras, tunings, strict=True):
        sources.append(tuning.on(lora_source(read_lora(path))))
    write_mix(sources, args.output)
