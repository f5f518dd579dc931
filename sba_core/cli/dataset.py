"""`sba dataset`."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor

from ..data.dataset import Picture, read_dataset
from ..data.pictures import bucket_for, fitted
from ..errors import SBAError
from ..training.settings import Settings


def dataset(args: argparse.Namespace) -> None:
    resolution = Settings(resolution=args.resolution).resolution or 1024
    if args.preview and args.preview.resolve().is_relative_to(args.data.resolve()):
        raise SBAError("Previews inside the dataset would be trained on. Choose another folder.")
    pictures = read_dataset(args.data, args.trigger, args.folders_as_bases).pictures

    rows = []
    for picture in pictures:
        bucket = bucket_for(picture.size, resolution)
        size, fit = "{}x{}".format(*picture.size), "{}x{}".format(*bucket)
        rows.append({
            "path": picture.name, "caption": picture.caption, "repeats": picture.repeats,
            "size": picture.size, "bucket": bucket,
        })  # fmt: skip
        if not args.json:
            print(f"{picture.name}  {size} -> {fit}  x{picture.repeats}  {picture.caption}")
        if picture.is_small(bucket):
            print(f"{picture.name} is small: {size} is enlarged to {fit}.", file=sys.stderr)
    print(json.dumps(rows) if args.json else f"{len(rows)} pictures")

    def write_preview(picture: Picture) -> None:
        path = args.preview / f"{picture.name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        fitted(picture.path, bucket_for(picture.size, resolution)).save(path, compress_level=1)

    if args.preview:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_preview, pictures))
