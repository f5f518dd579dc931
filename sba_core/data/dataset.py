"""Reads a training folder: which pictures it has, with what captions, how often."""

import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

from PIL import Image

from ..adapter import MAX_BASES
from ..errors import SBAError, some_of
from .captions import CaptionIndex, composed, with_phrase
from .pictures import SUFFIXES, Size, decode

MAX_FILES = 1_000_000
MAX_PICTURE_BYTES = 2**30
# kohya's `10_red fox`. Four digits are a year, and digits alone after the mark are a date.
COUNTED_FOLDER = re.compile(r"(\d{1,3})_(?=.*[^\W\d_])(.+)")


@dataclass(frozen=True, slots=True)
class Picture:
    path: Path
    name: str  # relative to the dataset, with forward slashes
    caption: str
    repeats: int
    size: Size  # upright
    digest: str  # of the file's bytes
    basis: int | None = None

    def is_small(self, bucket: Size) -> bool:
        """Whether it must be enlarged enough to blur."""
        return max(bucket[0] / self.size[0], bucket[1] / self.size[1]) > 1.25


@dataclass(frozen=True)
class Dataset:
    pictures: list[Picture]
    trigger: str = ""
    basis_names: tuple[str, ...] = ()  # set if each subfolder is a basis
    regularisation: tuple[Picture, ...] = ()


def read_dataset(
    folder: Path,
    trigger: str = "",
    folders_as_bases: bool = False,
    regularisation: Path | None = None,
) -> Dataset:
    trigger = " ".join(trigger.split())
    pictures = _read_folder(folder, trigger, folders_as_bases)
    others = tuple(_read_folder(regularisation, "", False)) if regularisation else ()
    kept_apart = {picture.path for picture in others}  # One folder may lie inside the other.
    pictures = [picture for picture in pictures if picture.path not in kept_apart]
    if not any(picture.repeats for picture in pictures):
        raise SBAError(f"{folder.name} has no pictures to train on.")
    if not folders_as_bases:
        return Dataset(pictures, trigger, (), others)

    if loose := [picture.name for picture in pictures if not _subfolder(picture.name)]:
        raise SBAError(f"Each subfolder is to be a basis, but {some_of(loose)} is in none.")
    names = tuple(sorted({_subfolder(picture.name) for picture in pictures if picture.repeats}))
    if not 2 <= len(names) <= MAX_BASES:
        raise SBAError(f"{folder.name} has {len(names)} subfolders; bases need 2 to {MAX_BASES}.")
    pictures = [replace(p, basis=names.index(_subfolder(p.name))) for p in pictures if p.repeats]
    return Dataset(pictures, trigger, names, others)


def list_files(folder: Path) -> list[Path]:
    """All files that aren't hidden, in the same order on every system."""
    if not folder.is_dir():
        raise SBAError(f"{folder} is not a folder.")

    def walk(directory: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := directory.resolve()) in above:  # a link back to a folder that holds it
            return
        for entry in os.scandir(directory):
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir"):
                path = Path(entry.path)
                yield from walk(path, above | {real}) if entry.is_dir() else [path]

    files = [file for file, _ in zip(walk(folder, frozenset()), range(MAX_FILES + 1), strict=False)]
    if len(files) > MAX_FILES:
        raise SBAError(f"{folder.name} has over {MAX_FILES:,} files.")
    return sorted(files, key=lambda file: composed(file.as_posix()))


def _read_folder(folder: Path, trigger: str, folders_as_bases: bool) -> list[Picture]:
    folder = folder.resolve()
    files = list_files(folder)
    captions = CaptionIndex(files)

    def read(path: Path) -> Picture | str:
        name = path.relative_to(folder).as_posix()
        folders = [folder.name, *name.split("/")[:-1]]
        counted = next(filter(None, map(COUNTED_FOLDER.fullmatch, reversed(folders))), None)
        try:
            size, digest = _inspect(path)
            caption = captions.caption(path) or (composed(counted[2]) if counted else "")
        except (SBAError, OSError) as error:
            return f"{name}: {error}"
        caption = with_phrase(caption or (_subfolder(name) if folders_as_bases else ""), trigger)
        if not caption:
            return f"{name}: it has no caption. Add {path.stem}.txt, or give a trigger word."
        return Picture(path, name, caption, int(counted[1]) if counted else 1, size, digest)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = list(pool.map(read, (f for f in files if f.suffix.lower() in SUFFIXES)))
    if problems := [result for result in results if isinstance(result, str)]:
        raise SBAError("\n  ".join([f"Some pictures in {folder.name} can't be used:", *problems]))
    if not results:
        raise SBAError(f"{folder.name} has no pictures.")
    return [result for result in results if isinstance(result, Picture)]


def _inspect(path: Path) -> tuple[Size, str]:
    """Decodes the whole file, as only that shows a cut-off one."""
    if not path.is_file() or path.stat().st_size > MAX_PICTURE_BYTES:
        raise SBAError("it is not a plain file of at most 1 GiB.")
    data = path.read_bytes()
    try:
        return decode(BytesIO(data), 1)[1], hashlib.sha256(data).hexdigest()
    except Image.UnidentifiedImageError:
        raise SBAError("it is not a picture in a format that Pillow reads.") from None
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise SBAError(f"it can't be read ({error}).") from None


def _subfolder(name: str) -> str:
    """The first folder in a relative path, less its repeat count."""
    first = composed(name.rpartition("/")[0].partition("/")[0])
    counted = COUNTED_FOLDER.fullmatch(first)
    return counted[2] if counted else first
