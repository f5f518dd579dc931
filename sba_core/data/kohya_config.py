"""Reads kohya's `dataset.toml`: which folders train, how often, and which regularise."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ..errors import SBAError, some_of
from .files import composed, portable_name, read_text

MAX_REPEATS = 999
SUBSETS = re.compile(r"\bsubsets\s*(\]\]|=)")
APPLIED = {
    "image_dir", "num_repeats", "class_tokens", "is_reg", "caption_extension",
    "conditioning_data_dir", "subsets",
}  # fmt: skip


@dataclass(frozen=True)
class Subset:
    """How the pictures of one folder are used."""

    repeats: int = 1
    class_caption: str = ""  # for those that have none
    regularising: bool = False
    masks: Path | None = None  # a folder of masks, named as their pictures are


@dataclass(frozen=True)
class KohyaConfig:
    file: Path
    subsets: dict[Path, Subset]
    caption_suffixes: set[str]
    unapplied: set[str]  # the names of its other options


def read_config(folder: Path, files: list[Path]) -> KohyaConfig | None:
    """The one TOML file among `files` that lists subsets, if there is any."""
    found = [file for file in files if _lists_subsets(file)]
    if not found:
        return None
    if len(found) > 1:
        names = some_of(file.relative_to(folder).as_posix() for file in found)
        raise SBAError(
            f"{names} each describe a dataset. Keep one, or choose a folder of pictures."
        )

    file = found[0]
    folders = {folder}
    for parent in {other.parent for other in files}:
        folders.update(above for above in (parent, *parent.parents) if folder in above.parents)
    config = KohyaConfig(file, {}, set(), set())
    for options in _subset_options(file):
        if "metadata_file" in options:
            raise SBAError(
                f"{file.name} takes captions from a metadata_file, which is not read. Choose the "
                "folder of pictures, with a .txt caption beside each."
            )
        pictures = _find_folder(file, _option(file, options, "image_dir", ""), folders)
        config.subsets.setdefault(pictures, _subset(file, options, folders))
        suffix = _option(file, options, "caption_extension", ".txt")
        config.caption_suffixes.add("." + suffix.lower().lstrip("."))
        config.unapplied.update(options.keys() - APPLIED)
    return config


def _lists_subsets(file: Path) -> bool:
    return file.suffix.lower() == ".toml" and bool(SUBSETS.search(read_text(file)))


def _subset_options(file: Path) -> list[dict[str, Any]]:
    """Each subset's options, with those that it inherits from its dataset and from `general`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    merged = []
    try:
        config = tomllib.loads(read_text(file))
        for dataset in config["datasets"]:
            for subset in dataset["subsets"]:
                merged.append(config.get("general", {}) | dataset | subset)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SBAError(f"{file.name} is not valid TOML: {error}.") from None
    except (KeyError, TypeError):
        raise SBAError(f"{file.name} must list its folders under [[datasets.subsets]].") from None
    return merged


def _subset(file: Path, options: dict[str, Any], folders: set[Path]) -> Subset:
    repeats = _option(file, options, "num_repeats", 1)
    if not 0 <= repeats <= MAX_REPEATS:
        raise SBAError(f"{file.name}: num_repeats is {repeats}, not 0 to {MAX_REPEATS}.")
    masks = _option(file, options, "conditioning_data_dir", "")
    return Subset(
        repeats,
        composed(_option(file, options, "class_tokens", "")),
        _option(file, options, "is_reg", False),
        _find_folder(file, masks, folders) if masks else None,
    )


def _option(file: Path, options: dict[str, Any], name: str, default: Any) -> Any:
    value = options.get(name, default)
    if type(value) is not type(default):
        raise SBAError(f"{file.name}: {name} is {value!r}, not a value such as {default!r}.")
    return value


def _find_folder(file: Path, written: str, folders: set[Path]) -> Path:
    """The one of `folders` that a path in the file means. No other folder is ever read.

    The path is often another machine's, so the folder that shares most of its end is taken.
    """
    parts = PureWindowsPath(composed(written)).parts  # It takes slashes of both kinds.
    beside = file.parent.joinpath(*parts)
    if written and beside in folders:
        return beside
    for start in range(len(parts)):
        ending = "/" + "/".join(parts[start:]).casefold()
        alike = [path for path in folders if portable_name(path).casefold().endswith(ending)]
        if len(alike) == 1:
            return alike[0]
    raise SBAError(
        f"{file.name} names the folder {written!r}, and the chosen folder has no one such. Choose "
        f"a folder that holds all that it names, or a folder of pictures without {file.name}."
    )
