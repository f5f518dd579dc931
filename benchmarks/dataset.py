"""Time and RAM for large folders, through `sba train`: `python -m benchmarks.dataset`.

It uses the demo model, whose encoders cost almost nothing, so this is the trainer's own part.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from PIL import Image
from skimage import data

from .measuring import hardware, print_table

CASES = [(1_000, (256, 256), 192), (10_000, (256, 256), 192), (1_000, (4000, 3000), 1024)]


def write_folder(folder: Path, count: int, size: tuple[int, int]) -> None:
    """One photograph, made distinct by bytes after its end, so that each is encoded."""
    folder.mkdir()
    Image.fromarray(data.coffee()).resize(size).save(photo := BytesIO(), "JPEG", quality=90)
    for i in range(count):
        (folder / f"{i}.jpg").write_bytes(photo.getvalue() + str(i).encode())
        (folder / f"{i}.txt").write_text(f"a cup of coffee, number {i}", encoding="utf-8")


def measured(*flags: object) -> tuple[float, float]:
    """Seconds and peak resident megabytes."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "sba_core", "train", "--model=demo", *map(str, flags)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def rows() -> Iterator[list[str]]:
    for count, size, resolution in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_folder(Path(scratch, "data"), count, size)
            flags = [
                f"--data={scratch}/data",
                f"--cache={scratch}/cache",
                f"--output={scratch}/a.safetensors",
            ]
            flags += [
                f"--resolution={resolution}",
                "--steps=1",
                "--samples=0",
                "--holdout=0",
                "--overwrite",
            ]
            (first, peak), (second, _) = measured(*flags), measured(*flags)
        yield [
            f"{count:,} of {size[0]} × {size[1]}",
            str(resolution),
            f"{first:.0f}",
            f"{second:.0f}",
            f"{peak:.0f}",
        ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    print_table(["Pictures", "Resolution", "First run s", "Cached s", "Peak RAM MB"], rows())
