"""Writes small training folders, and reads them back in plain forms."""

from PIL import Image

from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import NO_VARIETY, encode_dataset


def put(folder, name, caption=None, picture=None, **saving):
    """A picture, and beside it a caption if one is given as text or bytes."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.new("RGB", (64, 64), "red")).save(path, **saving)
    if caption is not None:
        write(folder, path.with_suffix(".txt"), caption)
    return path


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def left_half(size=(64, 64)):
    """A mask that is white on the left and black on the right."""
    mask = Image.new("L", size, 0)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return mask


def captions(folder, **options):
    return {picture.name: picture.caption for picture in read_dataset(folder, **options).pictures}


def encoded(host, folder, side=64, holdout=0, variety=NO_VARIETY, **reading):
    """The folder's examples, cached beside it."""
    dataset, cache = read_dataset(folder, **reading), Cache(folder.parent / "cache", host)
    return encode_dataset(dataset, cache, side, holdout, lambda *_: None, variety)


def noted(dataset, words):
    """The names in the dataset's notes that hold these words."""
    return {name for note in dataset.notes if words in note.text for name in note.names}
