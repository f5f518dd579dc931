"""Show what an adapter is and how it was trained."""

import argparse
from pathlib import Path

from ..file_format import load_adapter
from ..report.description import as_text
from .flags import Add


def add_flags(add: Add) -> None:
    add("file", type=Path)


def run(args: argparse.Namespace) -> None:
    print(as_text(load_adapter(args.file)))
