"""The saves that are kept beside an adapter, so that people can compare them and pick one.

    my.safetensors                          the adapter
    my.saves/my-000250.safetensors          a save of the first run under this name
    my.saves/my-000250.png                  its samples
    my.saves/my-run2-000250.safetensors     a save of the second run
    my.saves/my-finished-1.safetensors      an adapter that a later run replaced

A save never moves, as a workflow or another run may name it.
"""

import re
import shutil
from itertools import count
from pathlib import Path

from ..storage import replacing


def saves_folder(output: Path) -> Path:
    return output.with_suffix(".saves")


def save_path(output: Path, run: int, step: int) -> Path:
    """Where a run, counted from 1, keeps its save of a step."""
    which = f"-run{run}" if run > 1 else ""
    return saves_folder(output) / f"{output.stem}{which}-{step:06}.safetensors"


def saves_of(output: Path) -> list[Path]:
    """The saves of the latest run that left a save or samples, by step. `output` is its result."""
    latest = next_run(output) - 1
    return _numbered(output, ".safetensors").get(latest, [])


def next_run(output: Path) -> int:
    """The number for a new run under this name."""
    return max([0, *_numbered(output, ".safetensors"), *_numbered(output, ".png")]) + 1


def drop_oldest(output: Path, run: int, keep: int) -> None:
    """Deletes all but the last `keep` saves of one run, and their samples."""
    saves = _numbered(output, ".safetensors").get(run, [])
    for save in saves[: max(0, len(saves) - keep)]:
        save.unlink(missing_ok=True)
        save.with_suffix(".png").unlink(missing_ok=True)


def keep_finished(output: Path) -> Path:
    """Copies the file that is about to be replaced to the saves, where nothing deletes it."""
    for number in count(1):
        copy = saves_folder(output) / f"{output.stem}-finished-{number}.safetensors"
        if not copy.exists():
            break
    with replacing(copy) as target, output.open("rb") as source:
        shutil.copyfileobj(source, target)
    return copy


def _numbered(output: Path, suffix: str) -> dict[int, list[Path]]:
    """Each run's files of one kind, by step."""
    name = re.compile(rf"{re.escape(output.stem)}(?:-run([0-9]+))?-([0-9]{{6,}})")
    found = []
    for path in saves_folder(output).glob(f"*{suffix}"):
        match = name.fullmatch(path.stem)
        if match:
            found.append((int(match[1] or 1), int(match[2]), path))
    by_run: dict[int, list[Path]] = {}
    for run, _, path in sorted(found):
        by_run.setdefault(run, []).append(path)
    return by_run
