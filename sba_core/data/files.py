"""Lists a training folder's files, and reads its text files."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..errors import SBAError

MAX_FILES = 1_000_000
MAX_FILE_BYTES = 2**30


def composed(text: str) -> str:
    """The text with each accent joined to its letter. macOS stores them apart in file names."""
    return unicodedata.normalize("NFC", text)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is a system's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_files(folder: Path) -> list[Path]:
    """All files that aren't hidden, at any depth, in the same order on every system."""
    if not folder.is_dir():
        raise SBAError(f"{folder} is not a folder.")
    files = list(islice(_walk(folder, frozenset()), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise SBAError(f"{folder.name} has over {MAX_FILES:,} files.")
    return sorted(files, key=portable_name)


def portable_name(path: Path) -> str:
    """The path as a text that is the same on every system."""
    return composed(path.as_posix())


def read_text(file: Path) -> str:
    """A UTF-8 file's text, with every line ending as a line feed."""
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise SBAError(f"{file.name} is not a plain file of at most 1 GiB.")
    refusal = SBAError(f"{file.name} is not UTF-8. Save it as UTF-8.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:  # UTF-16 without a byte order mark is valid UTF-8, full of these.
        raise refusal
    return text


def stamp(path: Path) -> tuple[object, ...]:
    """A value that changes whenever the file does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that holds it
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(folder / entry.name, above | {real})
            else:
                yield folder / entry.name
