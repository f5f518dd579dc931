"""`sba dataset`."""

import json

import pytest
from PIL import Image

from sba_core.cli.main import main
from tests.folders import put, write


def test_the_command_lists_and_previews_huge_and_small_pictures(tmp_path, capsys):
    put(tmp_path, "data/2_cat/huge.jpg", None, Image.new("L", (12000, 8400), 99))
    put(tmp_path, "data/thumb.png", "tiny", Image.new("RGB", (200, 200)))
    main(["dataset", str(tmp_path / "data"), "--json", "--preview", str(tmp_path / "out")])
    printed = capsys.readouterr()
    assert json.loads(printed.out)[0] == {
        "path": "2_cat/huge.jpg",
        "caption": "cat",
        "repeats": 2,
        "size": [12000, 8400],
        "bucket": [1216, 832],
    }
    assert "thumb.png is small" in printed.err
    assert Image.open(tmp_path / "out/2_cat/huge.jpg.png").size == (1216, 832)


def test_the_list_keeps_its_form_and_the_report_names_everything(tmp_path, capsys):
    put(tmp_path, "2_cat/a.png", "a cat")
    put(tmp_path, "2_cat/a-masklabel.png")
    put(tmp_path, "b.png")
    put(tmp_path, "reg/1_cat/c.png")
    put(tmp_path, "sample/d.png")
    main(["dataset", str(tmp_path), "--trigger=sks", "--resolution=64"])
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        "2_cat/a.png  64x64 -> 64x64  x2  sks, a cat",
        "b.png  64x64 -> 64x64  x1  sks",
        "2 pictures",
    ]
    assert printed.err.splitlines() == [
        "To train on: 2 pictures, 3 with repeats",
        "Regularisation pictures (1): reg/1_cat/c.png",
        "With a mask (1): 2_cat/a.png",
        "No caption, so they train on the trigger word alone (1): b.png",
        "No caption, so they train on their folder's name (1): reg/1_cat/c.png",
        "Skipped as a trainer's own samples (1): sample/d.png",
    ]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_terminal_escapes_in_names_and_captions_never_reach_the_terminal(tmp_path, capsys, form):
    put(tmp_path, "\x1b[2Ja.png", "\x1b]0;title\x07 a fox \x9b31m")
    put(tmp_path, "samples/\x1b[2Jb.png")
    main(["dataset", str(tmp_path), *form])
    write(tmp_path, "\x1b[2Jbroken.png", "")
    with pytest.raises(SystemExit) as refusal:
        main(["dataset", str(tmp_path), *form])
    for text in (*capsys.readouterr(), str(refusal.value)):
        assert "[2J" in text and text.replace("\n", "").isprintable()
