"""Flags that several commands share, and files of flags."""

import argparse
import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from ..data.files import read_text
from ..errors import SBAError
from ..training.settings import Settings

TEXT_FLAGS = ("--trigger", "--sample-prompt", "--data", "--regularisation", "--output")

Add = Callable[..., object]
"""A parser's `add_argument`."""


def dataset_flags(add: Add) -> None:
    add("--trigger", default="", help="The word that calls the look. Captions that lack it get it.")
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


def with_flag_files(words: Sequence[str]) -> list[str]:
    """A command line in which each `@FILE` gives way to the flags in that file.

    After a flag that takes text it stays as it is, since a trigger word may start with `@` too.
    """
    expanded = []
    flag = ""
    for word in words:
        if word.startswith("@") and words[0] == "train" and flag not in TEXT_FLAGS:
            expanded += _flags_in(Path(word[1:]))
        else:
            expanded.append(word)
        flag = word
    return expanded


def _flags_in(file: Path) -> list[str]:
    """Flags as typed, on any number of lines. A line that starts with `#` is a comment."""
    flags: list[str] = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if line.lstrip().startswith("#"):
            continue
        words = shlex.shlex(line, posix=True)
        words.whitespace_split = True
        words.commenters = words.escape = ""  # Windows paths have backslashes.
        try:
            flags += words
        except ValueError:
            raise SBAError(f"{file.name} has an open quote in line {number}.") from None
    return flags
