"""Train an adapter on a folder of pictures. @FILE takes flags from a file."""

import argparse
from dataclasses import fields
from pathlib import Path

from ..training.settings import Settings
from .flags import Add, model_flags, setting_flags


def add_flags(add: Add) -> None:
    model_flags(add)
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--resume", action="store_true", help="Go on with this output's run, if there is one.")
    add(
        "--overwrite",
        action="store_true",
        help="Take a name that is in use. Its adapter is kept among the saves.",
    )
    add("--regularisation", type=Path, metavar="DIR", help="Pictures of what must not change.")
    add(
        "--start-from",
        type=Path,
        metavar="FILE",
        help="An adapter to go on from, or a LoRA to begin as.",
    )
    setting_flags(add, [spec.name for spec in fields(Settings) if spec.name != "sample_prompt"])
    add(
        "--sample-prompt", action="extend", nargs="+", default=[], metavar="TEXT",
        help="One or more prompts for the samples. Default: the dataset's captions",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from .training import train

    train(args)
