"""What a training folder was found to hold: as lines of text, and as a sheet of thumbnails."""

from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageOps

from ..data.dataset import Dataset, Picture
from ..data.inspection import READERS
from ..data.notes import Note
from ..data.pictures import bucket_for, fitted, fitted_mask
from .drawing import RULE, sheet

THUMBNAILS = 24
THUMBNAIL_SIDE = 256
BUCKETS_OF = 1024  # Thumbnails have the shapes of this resolution's buckets.


def report_lines(dataset: Dataset, names_in_a_line: int) -> list[str]:
    """What will be trained on, and then what was skipped or lacks a caption."""
    used = [picture for picture in dataset.pictures if picture.repeats]
    lines = [_count(used)]
    for name in dataset.look_names:
        lines.append(f"Look {name}: {_count(dataset.pictures_of(name))}")

    notes = []
    regularising = tuple(picture.name for picture in dataset.regularisation if picture.repeats)
    if regularising:
        notes.append(Note("Regularisation pictures", regularising))
    masked = tuple(picture.name for picture in used if picture.mask)
    if masked:
        notes.append(Note("With a mask", masked))
    return lines + [note.line(names_in_a_line) for note in (*notes, *dataset.notes)]


def thumbnail_sheet(dataset: Dataset) -> tuple[Image.Image, int]:
    """A sheet of pictures from all through the dataset, with their captions, and their number.

    Each is cropped as for training, and dimmed where its mask is black.
    """
    labels = {p: p.training_caption for p in dataset.pictures if p.repeats}
    shown = _spread(list(labels), THUMBNAILS - min(3, len(dataset.regularisation)))
    for picture in _spread(list(dataset.regularisation), THUMBNAILS - len(shown)):
        labels[picture] = f"(regularisation) {picture.caption}"
        shown.append(picture)
    with ThreadPoolExecutor(READERS) as pool:
        thumbnails = list(pool.map(_thumbnail, shown))
    return sheet(thumbnails, [labels[picture] for picture in shown]), len(shown)


def _count(pictures: list[Picture]) -> str:
    text = "1 picture" if len(pictures) == 1 else f"{len(pictures)} pictures"
    repeated = sum(picture.repeats for picture in pictures)
    return text if repeated == len(pictures) else f"{text}, {repeated} with repeats"


def _spread(pictures: list[Picture], most: int) -> list[Picture]:
    count = min(most, len(pictures))
    return [pictures[place * len(pictures) // count] for place in range(count)]


def _thumbnail(picture: Picture) -> Image.Image:
    bucket = bucket_for(picture.size, BUCKETS_OF)
    scale = THUMBNAIL_SIDE / max(bucket)
    size = round(bucket[0] * scale), round(bucket[1] * scale)
    small = fitted(picture.read(), size)
    if picture.mask:
        dimmed = Image.blend(small, Image.new("RGB", size), 0.75)
        small = Image.composite(small, dimmed, fitted_mask(picture.mask.read(), size))
    return ImageOps.pad(small, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), color=RULE)
