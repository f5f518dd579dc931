"""SBA Dataset, in the real ComfyUI."""

import os

import numpy as np
import pytest
from PIL import Image

from tests.folders import left_half, put


@pytest.fixture
def root(comfy, tmp_path, monkeypatch):
    """An input folder of this test's own."""
    folder_paths = comfy.pack("nodes.bridge.input_folders").folder_paths
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))
    (tmp_path / "input").mkdir()
    return tmp_path / "input"


def offered(comfy):
    node = comfy.nodes.NODE_CLASS_MAPPINGS["SBADataset"]
    return node.INPUT_TYPES()["required"]["folder"][1]["options"]


def test_the_node_reports_and_shows_its_pictures_with_their_masks(comfy, root):
    put(root, "fox/a.png", "a fox", Image.new("RGB", (64, 64), (0, 200, 0)))
    put(root, "fox/a-masklabel.png", None, left_half())
    put(root, "fox/b.png")
    put(root, "fox/sample/c.png", None, Image.new("RGB", (64, 64), (0, 0, 200)))
    comfy.SBADataset(folder="fox", trigger="sks")
    assert comfy.ui["sba_text"] == [
        "2 pictures",
        "With a mask (1): a.png",
        "No caption, so they train on the trigger word alone (1): b.png",
        "Skipped as a trainer's own samples (1): sample/c.png",
    ]
    (preview,) = comfy.ui["images"]
    sheet = np.asarray(Image.open(comfy.base / "temp" / preview["filename"]))
    colours = [(255, 0, 0), (0, 200, 0), (0, 50, 0), (0, 0, 200)]
    areas = [(sheet == colour).all(2).sum() / 256**2 for colour in colours]
    assert areas == [1, 0.5, 0.5, 0]


def test_the_demo_pictures_give_two_looks(comfy, root):
    (choice,) = offered(comfy)
    (dataset,) = comfy.SBADataset(folder=choice, folders_as_bases=True)
    assert len(dataset.look_names) == 2 and not dataset.notes


def test_of_very_many_folders_the_newest_are_listed_and_all_can_be_used(comfy, root, monkeypatch):
    monkeypatch.setattr(comfy.pack("nodes.bridge.input_folders"), "MAX_TOP_FOLDERS", 2)
    for age, name in enumerate(["new", "recent", "old", ".hidden"]):
        put(root, f"{name}/inner/a.png", "a fox")
        os.utime(root / name, (1e9 - age, 1e9 - age))
    assert offered(comfy)[:-1] == ["new", "new/inner", "recent", "recent/inner"]
    assert comfy.SBADataset(folder="old")[0].pictures[0].caption == "a fox"


@pytest.mark.parametrize("name", ["", ".", "..", "fox/../..", "/fox", "fox/a.png", "\0", "x" * 999])
def test_only_folders_inside_the_input_folder_are_taken(comfy, root, name):
    put(root, "fox/a.png", "a fox")
    with pytest.raises(ValueError, match="not a folder in ComfyUI's input folder"):
        comfy.SBADataset(folder="fox", regularisation=name)


def test_the_server_checks_folders_and_runs_the_node_alone(server):
    put(server.base, "input/alone/two/deep/a.png", "a fox")
    inputs = {"trigger": "", "folders_as_bases": False, "regularisation": "(none)"}
    node = {"class_type": "SBADataset", "inputs": inputs | {"folder": "alone/two/deep"}}
    assert server.run({"1": node})["1"]["sba_text"] == ["1 picture"]
    with pytest.raises(Exception, match="not a folder in ComfyUI's input folder"):
        server.run({"1": node | {"inputs": inputs | {"folder": "../models"}}})
