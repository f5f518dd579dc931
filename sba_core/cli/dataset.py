"""List the pictures as training will see them."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..data.dataset import Picture, read_dataset
from ..data.files import MAX_FILES
from ..data.inspection import READERS
from ..data.pictures import Size, bucket_for, fitted
from ..errors import SBAError, printable
from ..report.dataset_report import report_lines
from ..training.settings import Settings
from .flags import Add, dataset_flags


def add_flags(add: Add) -> None:
    add("data", type=Path, metavar="DIR")
    dataset_flags(add)
    add("--regularisation", type=Path, metavar="DIR", help="Pictures of what must not change.")
    add("--resolution", type=int, default=1024, help="Side of the square bucket. Default: 1024")
    add("--json", action="store_true", help="Print one JSON list.")
    add("--preview", type=Path, metavar="OUT", help="Write each picture, as cropped, under OUT.")


def run(args: argparse.Namespace) -> None:
    resolution = Settings(resolution=args.resolution).resolution or 1024
    if args.preview and args.preview.resolve().is_relative_to(args.data.resolve()):
        raise SBAError("Previews inside the dataset would be trained on. Choose another folder.")
    found = read_dataset(args.data, args.trigger, args.folders_as_bases, args.regularisation)
    buckets = {picture: bucket_for(picture.size, resolution) for picture in found.pictures}

    if args.json:
        print(json.dumps([_as_json(picture, bucket) for picture, bucket in buckets.items()]))
    else:
        for picture, bucket in buckets.items():
            sizes = f"{_as_text(picture.size)} -> {_as_text(bucket)}"
            print(printable(f"{picture.name}  {sizes}  x{picture.repeats}  {picture.caption}"))
        print(f"{len(buckets)} pictures", flush=True)

    remarks = report_lines(found, names_in_a_line=MAX_FILES)
    remarks[0] = f"To train on: {remarks[0]}"
    for picture, bucket in buckets.items():
        if picture.is_small(bucket):
            sizes = f"{_as_text(picture.size)} is enlarged to {_as_text(bucket)}"
            remarks.append(f"{picture.name} is small: {sizes}.")
    for remark in remarks:
        print(printable(remark), file=sys.stderr)
    if args.preview:
        _write_previews(buckets, args.preview)


def _as_json(picture: Picture, bucket: Size) -> dict[str, object]:
    return {
        "path": picture.name,
        "caption": picture.caption,
        "repeats": picture.repeats,
        "size": picture.size,
        "bucket": bucket,
    }


def _as_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _write_previews(buckets: dict[Picture, Size], folder: Path) -> None:
    def write(picture: Picture) -> None:
        path = folder / f"{picture.name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        fitted(picture.read(), buckets[picture]).save(path, compress_level=1)

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(write, buckets))
