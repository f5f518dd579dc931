"""Waits before the first step, for large folders: `python -m benchmarks.dataset`.

It uses the demo model, whose encoders cost almost nothing, so this is the trainer's own part.
A cached run's wait is given beside that of a run on 24 of the same pictures, which is start-up.
Times are CPU seconds of all threads, so other work on the machine hardly moves them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

from PIL import Image
from skimage import data

from sba_core.data.dataset import read_dataset
from sba_core.report.dataset_report import thumbnail_sheet
from scripts.in_process import Comfy

from .measuring import hardware, print_table

CASES = {"photos": (1_000, (4000, 3000), 1024), "many": (10_000, (256, 256), 192)}
FEW = 24
ROUNDS = 3
INPUT_FOLDERS = 50_000


def write_folder(folder: Path, count: int, size: tuple[int, int]) -> None:
    """One photograph, made distinct by bytes after its end, so that each is encoded."""
    folder.mkdir(parents=True)
    photo = BytesIO()
    Image.fromarray(data.coffee()).resize(size).save(photo, "JPEG", quality=90)
    for i in range(count):
        (folder / f"{i}.jpg").write_bytes(photo.getvalue() + str(i).encode())
        (folder / f"{i}.txt").write_text(f"a cup of coffee, number {i}", encoding="utf-8")
        os.utime(folder / f"{i}.jpg", (1e9, 1e9))  # A file that was just written is read again.


def command_seconds(comfy: Comfy, folder: str, resolution: int) -> float:
    """`sba train` for no steps, with the node's cache."""
    command = [sys.executable, "-m", "sba_core", "train", "--model=demo", "--overwrite"]
    command += ["--steps=0", "--samples=0", "--holdout=0", f"--resolution={resolution}"]
    command += [f"--data={comfy.base}/input/{folder}", f"--cache={comfy.base}/user/sba_cache"]
    command += [f"--output={comfy.base}/a.safetensors"]
    before = os.times()
    subprocess.run(command, check=True, capture_output=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def node_seconds(comfy: Comfy, folder: str, resolution: int) -> float:
    """SBA Dataset, with its check for changed files, and then Train SBA Adapter for no steps."""
    model, clip, vae = comfy.LoadSBADemoModel()
    settings = {"resolution": resolution, "samples": 0, "holdout": 0}
    began = time.process_time()
    comfy.nodes.NODE_CLASS_MAPPINGS["SBADataset"].fingerprint_inputs(folder=folder)
    (dataset,) = comfy.SBADataset(folder=folder)
    comfy.TrainSBAAdapter(
        model=model, clip=clip, vae=vae, dataset=dataset, steps=0, settings=settings,
        if_exists="overwrite",
    )  # fmt: skip
    return time.process_time() - began


def thumbnail_seconds(comfy: Comfy, case: str) -> str:
    dataset = read_dataset(comfy.base / "input" / f"few {case}")
    began = time.process_time()
    thumbnail_sheet(dataset)
    return f"{time.process_time() - began:.1f}"


def waits(seconds: Callable[[str], float], case: str) -> list[str]:
    """Start-up, and what a cached run adds to it, with its range over the rounds."""
    seconds(f"few {case}")
    start_ups, added = [], []
    for _ in range(ROUNDS):
        start_ups.append(seconds(f"few {case}"))
        added.append(seconds(case) - start_ups[-1])
    spread = f"{statistics.median(added):.1f} ({min(added):.1f} to {max(added):.1f})"
    return [f"{statistics.median(start_ups):.1f}", spread]


def rows(comfy: Comfy, cases: list[str]) -> Iterator[list[str]]:
    for case in cases:
        count, size, resolution = CASES[case]
        write_folder(comfy.base / "input" / case, count, size)
        write_folder(comfy.base / "input" / f"few {case}", FEW, size)
        label = f"{count:,} of {size[0]} × {size[1]}"
        yield [label, "command, first run", "", f"{command_seconds(comfy, case, resolution):.0f}"]
        for name, seconds in (("command", command_seconds), ("nodes", node_seconds)):
            figures = waits(partial(seconds, comfy, resolution=resolution), case)
            yield [label, f"{name}, cached", *figures]
        yield [label, "thumbnails, part of the start-up", thumbnail_seconds(comfy, case), ""]


def listing_ms(comfy: Comfy) -> list[float]:
    """SBA Dataset's part of `/object_info` with very many input folders: at first, and again."""
    for i in range(INPUT_FOLDERS):
        (comfy.base / "input" / f"folder {i}").mkdir()
    node = comfy.nodes.NODE_CLASS_MAPPINGS["SBADataset"]
    times = []
    for _ in range(2):
        began = time.process_time()
        node.GET_NODE_INFO_V1()
        times.append((time.process_time() - began) * 1e3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES))
    cases = parser.parse_args().cases
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        comfy = Comfy(Path(scratch))
        header = ["Pictures", "Through", "Start-up s", "Added s (first run: in all)"]
        print_table(header, rows(comfy, cases))
        first, again = listing_ms(comfy)
    print(f"\nListing {INPUT_FOLDERS:,} input folders: {first:.0f} ms, then {again:.0f} ms.")


if __name__ == "__main__":
    main()
