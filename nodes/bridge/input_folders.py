"""The folders of pictures that a workflow may name: those in the host's input folder."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

import folder_paths

from ...sba_core.errors import SBAError

# The server answers nobody while it makes the list, so the work has bounds.
MAX_TOP_FOLDERS = 1000
MAX_SUBFOLDERS = 200  # of each
MAX_ENTRIES = 20_000  # that are looked at in each, and three times as many in all
UNLISTED = (".", "__")  # how the names of hidden folders start


def listed() -> list[str]:
    """The names for a list widget: the folders, two levels deep. Of very many, the newest."""
    root = folder_paths.get_input_directory()
    tops = _folders_among(_entries(root, None))
    if len(tops) > MAX_TOP_FOLDERS:
        tops = _newest(root, tops)

    names = list(tops)
    allowance = 3 * MAX_ENTRIES
    for top in tops:
        entries = _entries(Path(root, top), min(allowance, MAX_ENTRIES))
        allowance -= len(entries)
        names += [f"{top}/{name}" for name in _folders_among(entries)[:MAX_SUBFOLDERS]]
    return sorted(names)


def find(name: str) -> Path:
    """The folder of this name, listed or not. A name can't lead out of the input folder."""
    parts = name.split("/")
    path = Path(folder_paths.get_input_directory(), *parts)
    if not all(map(_is_plain, parts)) or not os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise SBAError(f"{name} is not a folder in ComfyUI's input folder.")
    return path


def _is_plain(part: str) -> bool:
    has_windows_path = os.name == "nt" and re.search(r"[\\:]|[. ]$", part)
    return bool(part) and not part.startswith(UNLISTED) and not has_windows_path


def _entries(folder: str | Path, limit: int | None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, limit))
    except OSError:  # One that can't be read must not take the node away.
        return []


def _folders_among(entries: list[os.DirEntry[str]]) -> tuple[str, ...]:
    names = []
    for entry in entries:
        try:
            if entry.is_dir() and not entry.name.startswith(UNLISTED):
                names.append(entry.name)
        except OSError:
            continue
    return tuple(names)


@lru_cache(maxsize=1)  # The host asks several times for one page.
def _newest(root: str, names: tuple[str, ...]) -> tuple[str, ...]:
    times = {}
    for name in names:
        with suppress(OSError):
            times[name] = os.stat(f"{root}/{name}").st_mtime  # noqa: PTH116 (a third of the time)
    return tuple(sorted(times, key=times.__getitem__, reverse=True)[:MAX_TOP_FOLDERS])
