"""The file that a run writes: one run at a time, with room for it, and never at another's cost."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .. import metadata as keys
from ..errors import SBAError
from ..file_format import VERSION
from ..storage import parse_json, partial_files, read_header
from .saves import saves_folder
from .state import state_path

TRIAL_BYTES = 2**20


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Meanwhile no other run can take this name. The system ends the claim of a killed run."""
    lock_file = output.with_name(f".{output.stem}.lock")
    lock = FileLock(lock_file, timeout=0)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        _try_writing(output.parent)
        if saves_folder(output).exists():
            _try_writing(saves_folder(output))
        lock.acquire()
    except Timeout:
        raise SBAError(
            f"Another run is training {output.name} now. Wait for it, or choose another name."
        ) from None
    except OSError as error:
        raise SBAError(
            f"{output.name} can't be written in {output.parent}: {error.strerror}."
        ) from None
    try:
        _remove_partial_files(output)
        yield
    finally:
        with suppress(OSError):  # Windows deletes no open file, and the library then does it.
            lock_file.unlink()
        lock.release()


def check_room(output: Path, needed: int) -> None:
    """Refuses a disk with fewer than `needed` bytes free."""
    free = shutil.disk_usage(output.parent).free
    if free < needed:
        raise SBAError(
            f"The disk of {output.name} has {free / 1e6:,.0f} MB free, and saving this run needs "
            f"{needed / 1e6:,.0f} MB. Make room, or train into another folder."
        )


def run_of(adapter: Path) -> str | None:
    """The id of the run that wrote this file, if any did."""
    return _metadata(adapter).get(keys.RUN)


def is_save_of(adapter: Path, run_id: str, step: int) -> bool:
    """Whether the file holds what this run would write at this step.

    One of an older version doesn't: its look has no words, and so acts on every prompt.
    """
    metadata = _metadata(adapter)
    is_current = metadata.get(keys.VERSION) == VERSION
    return is_current and metadata.get(keys.RUN) == run_id and _step(metadata) == step


def is_unfinished(adapter: Path, run_id: str) -> bool:
    """Whether the file is one that this run saved on its way, which a later save may replace."""
    metadata = _metadata(adapter)
    planned = parse_json(metadata.get(keys.PLANNED_STEPS))
    settings = parse_json(metadata.get(keys.TRAINING))  # where version 1 has its length
    if isinstance(settings, dict):
        planned = settings.get("steps")
    return metadata.get(keys.RUN) == run_id and _step(metadata) < _count(planned)


def _step(metadata: dict[str, str]) -> int:
    return _count(parse_json(metadata.get(keys.STEPS)))


def _count(value: object) -> int:
    return value if isinstance(value, int) else 0


def _metadata(adapter: Path) -> dict[str, str]:
    try:
        return read_header(adapter)[1]
    except SBAError:
        return {}


def _try_writing(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(TRIAL_BYTES))
        file.flush()


def _remove_partial_files(output: Path) -> None:
    """Those of a run that was killed while it saved."""
    left = partial_files(saves_folder(output))
    for path in (output, state_path(output)):
        left += partial_files(output.parent, of=path)
    for partial in left:
        partial.unlink(missing_ok=True)
