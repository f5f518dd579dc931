"""Captions as people and their tools store them."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from tests.folders import captions, noted, put, write


@pytest.mark.parametrize(
    "file", ["é.v2.txt", "é.v2.TXT", "É.V2.caption", "é.v2.png.txt", "e\u0301.v2.txt"]
)
def test_caption_files_are_found(tmp_path, file):
    put(tmp_path, "é.v2.png")
    (tmp_path / "é.txt").write_text("another picture's")
    (tmp_path / file).write_text("a fox")
    assert captions(tmp_path) == {"é.v2.png": "a fox"}


@given(
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([" ", "\r\n", "\n"]),
    st.text(" \r\n\t", max_size=5),
    st.sampled_from(["NFC", "NFD"]),
)
def test_a_caption_as_editors_save_it_equals_a_clean_one(tmp_path, mark, gap, tail, form):
    put(
        tmp_path, "a.png", unicodedata.normalize(form, f"{mark}a café,{gap}miku \\(series\\){tail}")
    )
    assert captions(tmp_path) == {"a.png": r"a café, miku \(series\)"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_never_garbled(tmp_path, encoding):
    put(tmp_path, "a.png", ("a fox" if "16" in encoding else "a café").encode(encoding))
    with pytest.raises(SBAError, match=r"a.txt is not UTF-8"):
        read_dataset(tmp_path)


def test_several_lines_are_one_caption_and_the_report_says_so(tmp_path):
    put(tmp_path, "a.png", "a fox,\nin snow\n")
    put(tmp_path, "b.png", "a dog\n\n")
    dataset = read_dataset(tmp_path)
    assert dataset.pictures[0].caption == "a fox, in snow"
    assert noted(dataset, "several lines") == {"a.png"}


@pytest.mark.parametrize(
    ("written", "caption", "kept"),
    [
        ("name, bird ||| reeds, fog", "name, bird, reeds, fog", {"name", "bird"}),
        ("name,|||reeds, fog ||| best", "name, reeds, fog, best", {"name", "best"}),
        ("||| reeds", "reeds", set()),
    ],
)
def test_the_keep_mark_is_not_text(tmp_path, written, caption, kept):
    put(tmp_path, "a.png", written)
    (picture,) = read_dataset(tmp_path).pictures
    assert (picture.caption, picture.kept_tags) == (caption, kept)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt.txt", "a fox"),
        ("a.jpg.txt", "a fox"),
        ("a .txt", "a fox"),
        ("captions/a.txt", "a fox"),
        ("metadata.csv", "file_name,text\nA.PNG,a fox"),
        ("metadata.csv", "file_name,text\na,a fox"),
        ("metadata.csv", "file_name,text\nC:\\old\\a.png,a fox"),
        ("metadata.jsonl", '{"file_name": "train/a.png", "text": "a fox"}'),
    ],
)
def test_a_caption_under_a_close_name_is_used_and_reported(tmp_path, file, content):
    put(tmp_path, "a.png")
    write(tmp_path, file, content)
    dataset = read_dataset(tmp_path, "sks")
    assert dataset.pictures[0].caption == "sks, a fox"
    (pair,) = noted(dataset, "another name")
    assert pair.startswith(file) and pair.endswith("a.png")


@pytest.mark.parametrize("place", ["captions/{}/1.txt", "{}/captions/1.txt"])
def test_a_folder_of_captions_is_matched_subfolder_by_subfolder(tmp_path, place):
    for look in ("ink", "oil"):
        put(tmp_path, f"{look}/1.png")
        write(tmp_path, place.format(look), f"in {look}")
    assert captions(tmp_path) == {"ink/1.png": "in ink", "oil/1.png": "in oil"}


@pytest.mark.parametrize(
    ("pictures", "file", "content"),
    [
        (["1.png"], "img_1.txt", "a fox"),
        (["10_fox/1.png"], "10_fox/one.txt", "a fox"),
        (["ink/1.png", "oil/1.png"], "captions/1.txt", "whose?"),
        (["ink/1.png", "oil/2.png"], "oil/1.txt", "of a picture that is gone"),
        (["1.png"], "1.tags", "a fox"),
        (["1.png"], "captions.json", '{"1.png": "a fox"}'),
        (["1.png"], "metadata.csv", "1.png,a fox"),
        (["1.png"], "metadata.csv", "file_name,text\nimg_1.png,a fox"),
    ],
)
def test_a_caption_that_cannot_be_placed_never_becomes_the_trigger(
    tmp_path, pictures, file, content
):
    for name in pictures:
        put(tmp_path, name)
    write(tmp_path, file, content)
    with pytest.raises(SBAError, match=f"no caption was found for {pictures[0]}.*for {file}"):
        read_dataset(tmp_path, "sks")


def test_a_name_that_notes_often_have_can_still_be_a_caption(tmp_path):
    put(tmp_path, "notes.png")
    write(tmp_path, "captions/notes.txt", "sheet music")
    assert captions(tmp_path) == {"notes.png": "sheet music"}


def test_a_spare_caption_is_only_reported_while_no_picture_lacks_one(tmp_path):
    put(tmp_path, "a.png", "a fox")
    write(tmp_path, "gone.txt", "a dog")
    assert noted(read_dataset(tmp_path), "no picture") == {"gone.txt"}


def test_uncaptioned_pictures_train_on_the_trigger_and_are_named(tmp_path):
    put(tmp_path, "a.png", "a fox")
    put(tmp_path, "b.png")
    put(tmp_path, "c.png", "")
    write(tmp_path, "README.txt", "My foxes")
    dataset = read_dataset(tmp_path, "sks")
    assert [picture.caption for picture in dataset.pictures] == ["sks, a fox", "sks", "sks"]
    assert [note.line(5) for note in dataset.notes] == [
        "No caption, so they train on the trigger word alone (2): b.png, c.png"
    ]
