"""Score an adapter: its denoising loss on fixed noise and timesteps."""

import argparse
from pathlib import Path

from .flags import Add, model_flags, setting_flags


def add_flags(add: Add) -> None:
    model_flags(add)
    add("--adapter", type=Path, metavar="FILE", help="Without one, the base model is scored.")
    add("--json", action="store_true", help='Print {"loss": ...}.')
    setting_flags(add, ["resolution", "precision"])


def run(args: argparse.Namespace) -> None:
    from .training import evaluate

    evaluate(args)
