"""A folder as a whole: its pictures, their order and their looks."""

import pytest

from sba_core.data.dataset import look_names, read_dataset
from sba_core.errors import SBAError
from tests.folders import captions, put


def test_every_kind_of_picture_is_found_in_one_order_and_litter_is_not(tmp_path):
    names = ["B.JPG", "a [1]/é.v2.webp", "a.png", "b/c d/e.jpeg", "f.bmp", "g.tiff"]
    for name in reversed(names):
        put(tmp_path, name, f"about {name}")
    for litter in ("._a.png", "Thumbs.db", "a.npz", ".ipynb_checkpoints/x.png", "__MACOSX/y.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_bytes(b"litter")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(captions(tmp_path).items()) == [(name, f"about {name}") for name in names]


def test_subfolders_become_bases(tmp_path):
    for name in ("5_ink/a.png", "ink/b.png", "oil/deep/c.png"):
        put(tmp_path, name)
    dataset = read_dataset(tmp_path, folders_as_bases=True)
    assert (dataset.look_names, [p.look for p in dataset.pictures]) == (
        ("ink", "oil"),
        ["ink", "ink", "oil"],
    )
    put(tmp_path, "loose.png", "x")
    with pytest.raises(SBAError, match=r"in none: loose.png. Move them"):
        read_dataset(tmp_path, folders_as_bases=True)


def test_an_empty_or_missing_folder_is_a_clear_error(tmp_path):
    with pytest.raises(SBAError, match="has no pictures"):
        read_dataset(tmp_path)
    with pytest.raises(SBAError, match="is not a folder"):
        read_dataset(tmp_path / "absent")


def test_one_subfolder_is_one_look_and_seventeen_are_too_many(tmp_path):
    put(tmp_path, "ink/a.png")
    assert read_dataset(tmp_path, folders_as_bases=True).look_names == ("ink",)
    for number in range(16):
        put(tmp_path, f"look {number}/a.png")
    with pytest.raises(SBAError, match="17 subfolders"):
        look_names(tmp_path)
