"""kohya's dataset.toml."""

import pytest

from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from tests.folders import noted, put, write

CONFIG = r"""
[general]
caption_extension = ".cap"
flip_aug = true

[[datasets]]
num_repeats = 7

  [[datasets.subsets]]
  image_dir = 'C:\Users\me\Fox\3_train'
  class_tokens = "sks fox"
  conditioning_data_dir = "./cut"

  [[datasets.subsets]]
  image_dir = "/content/drive/class"
  class_tokens = "fox"
  num_repeats = 2
  is_reg = true
"""


@pytest.fixture
def project(tmp_path):
    for name in ("3_train/a.png", "3_train/b.png", "cut/a.png", "class/a.png", "old/a.png"):
        put(tmp_path, name)
    write(tmp_path, "3_train/b.cap", "a fox in snow")
    write(tmp_path, "training.toml", "learning_rate = 1e-4")
    return tmp_path


def test_it_gives_repeats_captions_masks_and_regularisation(project):
    write(project, "dataset.toml", CONFIG)
    dataset = read_dataset(project)
    assert [(p.caption, p.repeats) for p in dataset.pictures] == [
        ("sks fox", 7),
        ("a fox in snow", 7),
    ]
    assert dataset.pictures[0].mask.path == project / "cut/a.png"
    assert [(p.name, p.caption, p.repeats) for p in dataset.regularisation] == [
        ("class/a.png", "fox", 2)
    ]
    assert noted(dataset, "does not list") == {"old/a.png"}
    assert noted(dataset, "not applied") == {"flip_aug"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("drive/class", "drive/gone", "names the folder '/content/drive/gone'.*Choose"),
        ("num_repeats = 7", "num_repeats = -1", "num_repeats is -1"),
        ("num_repeats = 7", "num_repeats = nan", "num_repeats is nan"),
        ("is_reg = true", 'is_reg = "false"', "is_reg is 'false'"),
        ("is_reg = true", 'metadata_file = "a.json"', "metadata_file, which is not read"),
        ("[general]", "[general", "not valid TOML"),
        ("[[datasets]]", "[datasets]", "must list its folders"),
    ],
)
def test_what_cannot_be_followed_is_refused(project, old, new, message):
    write(project, "dataset.toml", CONFIG.replace(old, new))
    with pytest.raises(SBAError, match=f"dataset.toml.*{message}"):
        read_dataset(project)


@pytest.mark.parametrize("outside", ["../private", "{}/private"])
def test_it_never_leads_out_of_the_chosen_folder(tmp_path, outside):
    put(tmp_path, "private/a.png", "x")
    put(tmp_path, "data/a.png", "x")
    config = f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{outside.format(tmp_path)}'"
    write(tmp_path, "data/dataset.toml", config)
    with pytest.raises(SBAError, match="names the folder"):
        read_dataset(tmp_path / "data")
