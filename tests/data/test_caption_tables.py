"""metadata.jsonl and metadata.csv, as scripts and spreadsheets write them."""

import json

import pytest

from sba_core.data.dataset import read_dataset
from sba_core.errors import SBAError
from tests.folders import captions, put, write


def test_metadata_jsonl_gives_captions_and_a_conflict_is_named(tmp_path):
    put(tmp_path, "train/sub/a.png")
    line = json.dumps({"file_name": "./sub/a.png", "text": "a fox"})
    (tmp_path / "train/metadata.jsonl").write_text(f"\ufeff{line}\r\n\r\n", encoding="utf-8")
    assert captions(tmp_path) == {"train/sub/a.png": "a fox"}
    (tmp_path / "train/sub/a.txt").write_text("a dog")
    with pytest.raises(SBAError, match=r"metadata.jsonl \(line 1.* and train/sub/a.txt"):
        read_dataset(tmp_path)
    (tmp_path / "train/metadata.jsonl").write_text(f"{line}\n[]")
    with pytest.raises(SBAError, match=r"metadata.jsonl, line 2"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        'file_name,text\na.png,"a café, at night"\n',
        '\ufeffid,Caption,File Name\r\n1,"a café, at night",a.png\r\n,,\r\n',
        "sep=;\nfile_name;text\na.png;a café, at night",
        "My pictures\n\nimage\tprompt\t\na.png\ta café, at night\t",
        '"file_name", "text"\n"a.png", "a café,\nat night"',
    ],
)
def test_metadata_csv_gives_captions(tmp_path, table):
    put(tmp_path, "a.png")
    write(tmp_path, "metadata.csv", table)
    assert captions(tmp_path) == {"a.png": "a café, at night"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,a fox, in snow", "line 2 has more cells than the header"),
        ('a.png,"a fox\nb.png,a dog', "line 3 can't be read"),
        ("a.png,a fox\na.png,a dog", r"line 2.*line 3.*different captions"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, rows, message):
    put(tmp_path, "a.png")
    write(tmp_path, "metadata.csv", f"file_name,text\n{rows}")
    with pytest.raises(SBAError, match=f"metadata.csv.*{message}"):
        read_dataset(tmp_path)


def test_a_table_of_something_else_does_not_stop_a_captioned_folder(tmp_path):
    put(tmp_path, "a.png", "a fox")
    write(tmp_path, "metadata.csv", "file_name,score\na.png,5")
    assert captions(tmp_path) == {"a.png": "a fox"}
