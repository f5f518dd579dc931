"""The `sba` command.

Each subcommand is a module with `add_flags` and `run`, whose docstring's first line is its help.
What needs the `train` extra is imported only inside `run`.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper

from ..errors import SBAError, printable
from . import combine, dataset, evaluate, export, import_lora, info, sample, train
from .flags import with_flag_files

COMMANDS = (info, dataset, train, evaluate, sample, import_lora, combine, export)


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A pipe on Windows can't take every caption.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    warnings.filterwarnings("ignore", "Image size")  # Pillow's, at half of the size that it refuses
    # It advises torchvision, for image processors that no command uses.
    logging.getLogger("transformers.utils.import_utils").setLevel(logging.ERROR)
    try:
        args = build_parser().parse_args(with_flag_files(sys.argv[1:] if argv is None else argv))
        args.run(args)
    except (SBAError, OSError) as error:
        sys.exit(f"sba: {printable(str(error))}")
    except ModuleNotFoundError as error:
        sys.exit(f"sba: this command needs {error.name}. Install with the [train] extra.")
    except KeyboardInterrupt:
        sys.exit(130)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sba", description="Spectral Basis Adapters for SDXL.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=command.run)
        command.add_flags(subparser.add_argument)
    return parser
