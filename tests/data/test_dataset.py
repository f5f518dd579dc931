"""Folders as people really have them."""

import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from sba_core.cli.main import main
from sba_core.data.captions import with_phrase, without_phrase
from sba_core.data.dataset import read_dataset
from sba_core.data.pictures import bucket_for, crop_for, fitted
from sba_core.errors import SBAError


def put(folder, name, caption=None, picture=None, **saving):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.new("RGB", (64, 64), "red")).save(path, **saving)
    if caption is not None:
        path.with_suffix(".txt").write_bytes(
            caption if isinstance(caption, bytes) else caption.encode()
        )
    return path


def captions(folder, **options):
    return {p.name: p.caption for p in read_dataset(folder, **options).pictures}


def test_every_kind_of_picture_is_found_in_one_order_and_litter_is_not(tmp_path):
    names = ["B.JPG", "a [1]/é.v2.webp", "a.png", "b/c d/e.jpeg", "f.bmp", "g.tiff"]
    for name in reversed(names):
        put(tmp_path, name, f"about {name}")
    for litter in ("._a.png", "Thumbs.db", "a.npz", ".ipynb_checkpoints/x.png", "__MACOSX/y.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_bytes(b"litter")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(captions(tmp_path).items()) == [(name, f"about {name}") for name in names]


@pytest.mark.parametrize("name", ["phone.jpg", "phone.png", "phone.webp", "phone.tiff"])
def test_a_rotated_photo_is_upright_before_its_bucket_is_chosen(tmp_path, name):
    stored, exif = Image.new("RGB", (400, 200), "blue"), Image.Exif()
    stored.paste("red", (0, 0, 200, 200))
    exif[0x0112] = 6  # The stored left side is the top.
    path = put(tmp_path, name, "x", stored, exif=exif)
    assert read_dataset(tmp_path).pictures[0].size == (200, 400)
    shown = fitted(path, (32, 64))
    assert shown.getpixel((28, 4))[0] > 200 and shown.getpixel((4, 60))[2] > 200


def palette():
    picture = Image.new("P", (8, 8), 1)
    picture.putpalette([0, 0, 0, 0, 255, 0])
    return picture


@pytest.mark.parametrize(
    ("name", "picture", "saving", "colour"),
    [
        ("a.png", Image.new("RGBA", (8, 8), (0, 255, 0, 0)), {}, (255, 255, 255)),
        ("a.png", Image.new("RGBA", (8, 8), (0, 0, 0, 128)), {}, (127, 127, 127)),
        ("a.png", Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
        ("a.png", palette(), {"transparency": 1}, (255, 255, 255)),
        ("a.png", palette(), {}, (0, 255, 0)),
        (
            "a.png",
            Image.new("RGB", (8, 8), (1, 2, 3)),
            {"transparency": (1, 2, 3)},
            (255, 255, 255),
        ),
        ("a.png", Image.fromarray(np.full((8, 8), 0x4040, np.uint16)), {}, (64, 64, 64)),
        ("a.tiff", Image.fromarray(np.full((8, 8), 0x4040, ">u2")), {}, (64, 64, 64)),
        ("a.tiff", Image.new("F", (8, 8), 0.25), {}, (64, 64, 64)),
        ("a.png", Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
        ("a.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("a.jpg", Image.new("RGB", (8, 8), "red"), {"icc_profile": b"broken"}, (255, 0, 0)),
    ],
)
def test_pictures_look_as_a_viewer_shows_them(tmp_path, name, picture, saving, colour):
    shown = fitted(put(tmp_path, name, None, picture, **saving), (8, 8))
    assert shown.getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    shown = fitted(put(tmp_path, "a.png", icc_profile=swapped), (8, 8))
    assert shown.getpixel((4, 4)) == pytest.approx((0, 0, 255), abs=2)


def test_one_error_names_every_unreadable_picture(tmp_path):
    put(tmp_path, "good.png", "x")
    for name in ("cut.jpg", "sub/cut.png"):
        path = put(tmp_path, name, "x", Image.effect_noise((256, 256), 50))
        path.write_bytes(path.read_bytes()[:9000])
    (tmp_path / "empty.webp").touch()
    with pytest.raises(SBAError, match=r"(?s)cut.jpg.*empty.webp.*sub/cut.png") as error:
        read_dataset(tmp_path)
    assert "good" not in str(error.value)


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


def test_metadata_jsonl_gives_captions_and_a_conflict_is_named(tmp_path):
    put(tmp_path, "train/sub/a.png")
    line = json.dumps({"file_name": "./sub/a.png", "text": "a fox"})
    (tmp_path / "train/metadata.jsonl").write_text(f"\ufeff{line}\r\n\r\n", encoding="utf-8")
    assert captions(tmp_path) == {"train/sub/a.png": "a fox"}
    (tmp_path / "train/sub/a.txt").write_text("a dog")
    with pytest.raises(SBAError, match=r"a.txt and metadata.jsonl"):
        read_dataset(tmp_path)
    (tmp_path / "train/metadata.jsonl").write_text(f"{line}\n[]")
    with pytest.raises(SBAError, match=r"metadata.jsonl, line 2"):
        read_dataset(tmp_path)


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


def test_subfolders_become_bases(tmp_path):
    for name in ("5_ink/a.png", "ink/b.png", "oil/deep/c.png"):
        put(tmp_path, name)
    dataset = read_dataset(tmp_path, folders_as_bases=True)
    assert (dataset.basis_names, [p.basis for p in dataset.pictures]) == (("ink", "oil"), [0, 0, 1])
    put(tmp_path, "loose.png", "x")
    with pytest.raises(SBAError, match=r"loose.png is in none"):
        read_dataset(tmp_path, folders_as_bases=True)


def test_phrases_are_whole_words():
    assert with_phrase("a pink cat", "ink") == "ink, a pink cat"
    assert without_phrase("Ink, a pink cat, ink drawing", "ink") == "a pink cat, drawing"


def test_an_empty_or_missing_folder_is_a_clear_error(tmp_path):
    with pytest.raises(SBAError, match="has no pictures"):
        read_dataset(tmp_path)
    with pytest.raises(SBAError, match="is not a folder"):
        read_dataset(tmp_path / "absent")


@given(st.integers(1, 20000), st.integers(1, 20000), st.sampled_from([64, 192, 512, 1000, 1024]))
def test_buckets_suit_the_unet_and_crop_one_side_at_most(width, height, resolution):
    w, h = bucket_for((width, height), resolution)
    assert w % 32 == h % 32 == 0
    assert 0.7 * resolution**2 <= w * h <= resolution**2
    assert min(crop_for((width, height), (w, h))) == 0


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
