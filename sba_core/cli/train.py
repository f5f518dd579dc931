"""Train an adapter on a folder of pictures."""

import argparse
from dataclasses import fields
from pathlib import Path

from ..training.settings import Settings
from .flags import Add, model_flags, setting_flags


def add_flags(add: Add) -> None:
    model_flags(add)
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--resume", action="store_true", help="Go on with this output's run, if there is one.")
    add("--overwrite", action="store_true", help="Start again, and replace the output.")
    add("--regularisation", type=Path, metavar="DIR", help="Pictures of what must not change.")
    add("--start-from", type=Path, metavar="LORA", help="Begin as this LoRA, with its ranks.")
    setting_flags(add, [spec.name for spec in fields(Settings)])


def run(args: argparse.Namespace) -> None:
    from .training import train

    train(args)
