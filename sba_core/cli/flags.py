"""Flags that several commands share."""

import argparse
import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from ..training.settings import Settings

Add = Callable[..., object]
"""A parser's `add_argument`."""


def dataset_flags(add: Add) -> None:
    add("--trigger", default="", help="Words put before every caption that lacks them.")
    add("--folders-as-bases", action="store_true", help="Make each subfolder a look of its own.")


def model_flags(add: Add) -> None:
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--data", type=Path, required=True, metavar="DIR", help="The pictures and captions.")
    dataset_flags(add)
    cache = Path.home() / ".cache" / "comfyui-sba" / "encoded"
    add("--cache", type=Path, default=cache, metavar="DIR", help="For latents and embeddings.")


def setting_flags(add: Add, names: list[str]) -> None:
    for spec in fields(Settings):
        if spec.name in names:
            kind, allowed = type(spec.default), spec.metadata["allowed"]
            parsing: dict[str, object] = {"type": kind, "metavar": "N"}
            if kind is str:
                parsing = {"choices": allowed} if allowed else {"metavar": "TEXT"}
            elif kind is bool:
                parsing = {"action": argparse.BooleanOptionalAction}
            help = f"{spec.metadata['help']} Default: {json.dumps(spec.default)}"
            add(f"--{spec.name.replace('_', '-')}", default=spec.default, help=help, **parsing)
