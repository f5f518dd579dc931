"""The command's flags. Each command imports what it needs only when it runs."""

import argparse
import json
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path

from ..errors import SBAError
from ..file_format import load_adapter, save_adapter
from ..lora.mixing import mix_loras
from ..lora.reading import read_lora
from ..report.description import as_text
from ..storage import refuse_existing
from ..training.settings import Settings

Command = Callable[[argparse.Namespace], None]


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, TextIOWrapper):  # A pipe on Windows can't take every caption.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    warnings.filterwarnings("ignore", "Image size")  # Pillow's, at half of the size that it refuses
    try:
        args.run(args)
    except (SBAError, OSError) as error:
        sys.exit(f"sba: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sba", description="Spectral Basis Adapters for SDXL.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Command, help: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=help, description=help)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command("info", info, "Show what an adapter is and how it was trained.")
    add("file", type=Path)

    add = command("dataset", _later("dataset"), "List the pictures as training will see them.")
    add("data", type=Path, metavar="DIR")
    _dataset_flags(add)
    add("--resolution", type=int, default=1024, help="Side of the square bucket. Default: 1024")
    add("--json", action="store_true", help="Print one JSON list.")
    add("--preview", type=Path, metavar="OUT", help="Write each picture, as cropped, under OUT.")

    add = command("train", _later("train"), "Train an adapter on a folder of pictures.")
    _model_flags(add)
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--resume", action="store_true", help="Go on with this output's run, if there is one.")
    add("--overwrite", action="store_true", help="Start again, and replace the output.")
    add("--regularisation", type=Path, metavar="DIR", help="Pictures of what must not change.")
    add("--start-from", type=Path, metavar="LORA", help="Begin as this LoRA, with its ranks.")
    _setting_flags(add, [spec.name for spec in fields(Settings)])

    add = command("evaluate", _later("evaluate"), "Denoising loss on fixed noise and timesteps.")
    _model_flags(add)
    add("--adapter", type=Path, metavar="FILE", help="Without one, the base model is scored.")
    add("--json", action="store_true", help='Print {"loss": ...}.')
    _setting_flags(add, ["resolution", "precision"])

    add = command("import-lora", import_lora, "Make one adapter of up to 16 LoRAs.")
    add("loras", type=Path, nargs="+", metavar="LORA")
    add("--output", type=Path, required=True, metavar="FILE", help="The .safetensors to write.")
    add("--strengths", type=float, nargs="+", metavar="S", help="One for each LoRA. Default: 1")
    add("--overwrite", action="store_true", help="Replace files that exist.")
    return parser


def _dataset_flags(add: Callable[..., object]) -> None:
    add("--trigger", default="", help="Words put before every caption that lacks them.")
    add("--folders-as-bases", action="store_true", help="Make each subfolder a named basis.")


def _model_flags(add: Callable[..., object]) -> None:
    add("--model", required=True, help="A checkpoint file, a Diffusers folder, a hub id, or demo.")
    add("--data", type=Path, required=True, metavar="DIR", help="The pictures and captions.")
    _dataset_flags(add)
    cache = Path.home() / ".cache" / "comfyui-sba" / "encoded"
    add("--cache", type=Path, default=cache, metavar="DIR", help="For latents and embeddings.")


def _setting_flags(add: Callable[..., object], names: list[str]) -> None:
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


def _later(name: str) -> Command:
    """A command whose libraries belong to the `train` extra."""

    def run(args: argparse.Namespace) -> None:
        try:
            module = import_module(
                f".{'dataset' if name == 'dataset' else 'training'}", __package__
            )
        except ModuleNotFoundError as error:
            raise SBAError(f"{name} needs {error.name}: install with the [train] extra.") from None
        getattr(module, name)(args)

    return run


def info(args: argparse.Namespace) -> None:
    print(as_text(load_adapter(args.file)))


def import_lora(args: argparse.Namespace) -> None:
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
