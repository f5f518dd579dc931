"""Put the looks of several adapters or LoRAs in one file, exactly."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..adapter import MAX_LOOKS
from ..errors import SBAError, printable
from ..file_format import save_adapter
from ..lora.mixing import Source, combine, order_notes, read_looks
from ..report.description import as_text
from ..storage import refuse_existing
from .flags import Add


def add_flags(add: Add) -> None:
    add("adapters", type=Path, nargs="+", metavar="ADAPTER")
    output_flags(add)


def run(args: argparse.Namespace) -> None:
    check_files(args.adapters, args.output, args.overwrite)
    write_mix([read_looks(path) for path in args.adapters], args.output)


def output_flags(add: Add) -> None:
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--overwrite", action="store_true", help="Replace a file of that name.")


def check_files(inputs: Sequence[Path], output: Path, overwrite: bool) -> None:
    """What can be refused before anything is read."""
    if len(inputs) > MAX_LOOKS:
        raise SBAError(f"An adapter holds {MAX_LOOKS} looks at most, not {len(inputs)}.")
    if output.suffix != ".safetensors":
        raise SBAError(f"{output.name} must end in .safetensors.")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise SBAError(f"{output.name} is one of the files to read. Choose another output.")
    if not overwrite:
        refuse_existing(output)


def write_mix(sources: Sequence[Source], output: Path) -> None:
    mix = replace(combine(sources), name=output.name)
    save_adapter(mix, output)
    print(as_text(mix))
    notes = [note for source in sources for note in source.notes]
    for note in notes + order_notes(mix.looks):
        print(printable(note))
