"""What other trainers leave in a folder is never trained on as the subject."""

import pytest

from sba_core.data.dataset import look_names, read_dataset
from sba_core.errors import SBAError
from tests.folders import captions, left_half, noted, put, write


def test_folder_names_give_repeats_and_missing_captions(tmp_path):
    put(tmp_path, "10_red fox/a.png")
    put(tmp_path, "2024_trip/b.png", "a beach")
    put(tmp_path, "3_1girl/deeper/c.png", "")
    found = [(p.caption, p.repeats) for p in read_dataset(tmp_path).pictures]
    assert found == [("red fox", 10), ("a beach", 1), ("1girl", 3)]
    put(tmp_path, "2024_trip/d.png")
    with pytest.raises(SBAError, match=r"2024_trip/d.png: it has no caption"):
        read_dataset(tmp_path)
    assert list(captions(tmp_path, trigger="fox").values()) == [
        "red fox",
        "fox, a beach",
        "fox",
        "fox, 1girl",
    ]


def names(pictures):
    return [picture.name for picture in pictures]


@pytest.mark.parametrize("mask", ["a-masklabel.png", "a_mask.png", "masks/a.png", "mask/A.png"])
def test_a_mask_belongs_to_its_picture(tmp_path, mask):
    put(tmp_path, "a.jpg", "a fox")
    put(tmp_path, mask, None, left_half((32, 32)))
    (picture,) = read_dataset(tmp_path, "sks").pictures
    assert picture.mask.path == tmp_path / mask


@pytest.mark.parametrize("above", ["", "images/"])
def test_a_tree_of_masks_follows_the_tree_of_pictures(tmp_path, above):
    for look in ("ink", "oil"):
        put(tmp_path, f"{above}{look}/a.jpg")
        put(tmp_path, f"masks/{look}/a.png")
    dataset = read_dataset(tmp_path, folders_as_bases=True)
    assert [(p.look, p.mask.path.parent.name) for p in dataset.pictures] == [
        ("ink", "ink"),
        ("oil", "oil"),
    ]


def test_pictures_of_masks_are_pictures(tmp_path):
    for name in ("hats/1.png", "1_masks/1.png", "mask/1.png"):
        put(tmp_path, name)
    put(tmp_path, "hats/1_mask.png", "a hat and a mask")
    write(tmp_path, "mask/1.txt", "a mask")
    dataset = read_dataset(tmp_path, folders_as_bases=True)
    assert names(dataset.pictures) == [
        "1_masks/1.png",
        "hats/1.png",
        "hats/1_mask.png",
        "mask/1.png",
    ]


@pytest.mark.parametrize(
    ("picture", "mask"),
    [("photos/a.jpg", "a.png"), ("img/10_fox/a.jpg", "a.png"), ("a.jpg", "a_seg.png")],
)
def test_masks_whose_pictures_are_not_found_never_train(tmp_path, picture, mask):
    put(tmp_path, picture, "a fox")
    put(tmp_path, f"masks/{mask}", None, left_half())
    with pytest.raises(SBAError, match=f"no picture was found for the masks masks/{mask}"):
        read_dataset(tmp_path, "sks")


def test_a_mask_that_does_not_fit_or_has_a_rival_is_refused(tmp_path):
    put(tmp_path, "a.jpg", "a fox")
    put(tmp_path, "a-masklabel.png", None, left_half((64, 32)))
    with pytest.raises(SBAError, match=r"a.jpg: its mask a-masklabel.png has another shape"):
        read_dataset(tmp_path)
    put(tmp_path, "masks/a.png")
    with pytest.raises(SBAError, match=r"both masks of a.jpg"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("a-condlabel.png", "control"),
        ("_controls/a.depth.jpg", "control"),
        ("gone-masklabel.png", "masks with no picture"),
        ("masks/gone.png", "masks with no picture"),
        ("sample/1.png", "samples"),
        ("output/fox/samples/1700000000000__000000250_0.jpg", "samples"),
        ("fox_e000002_00_20240101120000_42.png", "samples"),
        ("fox.logs/step-000250-1.png", "samples"),
        ("fox.saves/fox-000250.png", "samples"),
    ],
)
def test_other_trainers_pictures_are_skipped_and_reported(tmp_path, name, reason):
    put(tmp_path, "a.jpg", "a fox")
    put(tmp_path, "masks/a.png")
    put(tmp_path, name)
    dataset = read_dataset(tmp_path, "sks")
    assert names(dataset.pictures) == ["a.jpg"]
    assert noted(dataset, reason) == {name}


def test_captioned_pictures_in_a_folder_named_samples_train(tmp_path):
    put(tmp_path, "samples/a.png", "a fox")
    assert captions(tmp_path) == {"samples/a.png": "a fox"}


def test_a_folder_that_is_all_skipped_says_why(tmp_path):
    put(tmp_path, "samples/a.png")
    write(tmp_path, "b.psd", "")
    with pytest.raises(SBAError, match=r"(?s)no pictures.*samples/a.png.*not read.*b.psd"):
        read_dataset(tmp_path, "sks")


@pytest.mark.parametrize("chosen_apart", [False, True])
def test_a_kohya_project_is_read_as_kohya_reads_it(tmp_path, chosen_apart):
    for name in ("img/20_sks cat/a.png", "img/5_zorb/a.png", "reg/1_cat/a.png", "model/cover.png"):
        put(tmp_path, name)
    write(tmp_path, "model/sample/run.txt", "a sample's prompt")
    dataset = read_dataset(tmp_path, "", True, tmp_path / "reg" if chosen_apart else None)
    assert [(p.caption, p.repeats) for p in dataset.pictures] == [("sks cat", 20), ("zorb", 5)]
    assert [p.caption for p in dataset.regularisation] == ["cat"]
    assert list(dataset.look_names) == look_names(tmp_path) == ["sks cat", "zorb"]
    assert noted(dataset, "samples") == {"model/cover.png"}


def test_regularisation_pictures_get_no_trigger_and_are_no_dataset_alone(tmp_path):
    put(tmp_path, "regularization/a.png", "a cat")
    with pytest.raises(SBAError, match="no pictures to train on"):
        read_dataset(tmp_path, "sks")
    put(tmp_path, "b.png")
    assert read_dataset(tmp_path, "sks").regularisation[0].caption == "a cat"


def test_no_folder_is_dropped_without_a_word(tmp_path):
    for name in ("00_ink/a.png", "01_oil/a.png", "02_wax/a.png", "02_wax/0_old/a.png"):
        put(tmp_path, name)
    (tmp_path / "chalk").mkdir()
    dataset = read_dataset(tmp_path, folders_as_bases=True)
    assert dataset.look_names == ("ink", "oil", "wax")
    assert [picture.repeats for picture in dataset.pictures] == [1, 1, 1]
    assert noted(dataset, "0 repeats") == {"02_wax/0_old/a.png"}
    assert noted(dataset, "Folders with no pictures") == {"chalk/"}
