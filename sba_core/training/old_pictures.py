"""A training folder as release 0.1.0 read it, which is how its stopped runs know their pictures.

It trained on every picture, so also on masks, samples and `reg/`, and read fewer kinds of caption.
"""

import hashlib
import re
from pathlib import Path

from ..data.captions import CaptionIndex
from ..data.dataset import Dataset
from ..data.files import composed, list_files
from ..data.identity import with_trigger
from ..data.pictures import SUFFIXES
from ..storage import digest

COUNTED_FOLDER = re.compile(r"(\d{1,3})_(?=.*[^\W\d_])(.+)")  # frozen, unlike `layout`'s


def digest_of(dataset: Dataset) -> str:
    """What a version 1 state holds for these folders."""
    bases = basis_names(dataset)
    rows = _rows(dataset.folder, _subjects(dataset), dataset.trigger, bases)
    if dataset.regularisation_folder:
        folder = dataset.regularisation_folder
        rows += _rows(folder, _pictures(folder), "", ())
    return digest(rows)


def basis_names(dataset: Dataset) -> tuple[str, ...]:
    """The subfolders that were the look's bases, in a run with `folders_as_bases`."""
    if not dataset.look_names:
        return ()
    names = set()
    for picture in _subjects(dataset):
        repeats, _ = _counted(dataset.folder, picture)
        if repeats:
            names.add(_subfolder(dataset.folder, picture))
    return tuple(sorted(names))


def _rows(folder: Path, pictures: list[Path], trigger: str, bases: tuple[str, ...]) -> list[object]:
    files = [file for file in list_files(folder) if _was_read(file)]
    captions = CaptionIndex(folder, files)
    rows: list[object] = []
    for picture in pictures:
        repeats, class_caption = _counted(folder, picture)
        if not repeats:
            continue
        subfolder = _subfolder(folder, picture) if bases else ""
        caption = " ".join(captions.caption(picture).split()) or class_caption or subfolder
        basis = bases.index(subfolder) if bases else None
        contents = hashlib.sha256(picture.read_bytes()).hexdigest()
        rows.append((contents, with_trigger(caption, trigger), repeats, basis))
    return rows


def _was_read(file: Path) -> bool:
    known = file.suffix.lower() in (*SUFFIXES, ".txt", ".caption")
    return known or file.name.lower() == "metadata.jsonl"


def _pictures(folder: Path) -> list[Path]:
    return [file for file in list_files(folder) if file.suffix.lower() in SUFFIXES]


def _subjects(dataset: Dataset) -> list[Path]:
    """The main folder's pictures, less those of a regularisation folder inside it."""
    apart = set(_pictures(dataset.regularisation_folder)) if dataset.regularisation_folder else ()
    return [picture for picture in _pictures(dataset.folder) if picture not in apart]


def _counted(folder: Path, picture: Path) -> tuple[int, str]:
    """The repeats and the caption that the innermost folder with a count gives."""
    for name in reversed(picture.parent.parts[len(folder.parts) - 1 :]):
        counted = COUNTED_FOLDER.fullmatch(name)
        if counted:
            return int(counted[1]), composed(counted[2])
    return 1, ""


def _subfolder(folder: Path, picture: Path) -> str:
    """The name of the first folder on the way to it, less its count."""
    first = composed("".join(picture.parent.relative_to(folder).parts[:1]))
    counted = COUNTED_FOLDER.fullmatch(first)
    return counted[2] if counted else first
