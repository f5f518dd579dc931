"""Picture files as cameras and editors write them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from sba_core.data.dataset import read_dataset
from sba_core.data.pictures import bucket_for, crop_for, fitted, fitted_mask
from tests.folders import put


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


@given(st.integers(1, 20000), st.integers(1, 20000), st.sampled_from([64, 192, 512, 1000, 1024]))
def test_buckets_suit_the_unet_and_crop_one_side_at_most(width, height, resolution):
    w, h = bucket_for((width, height), resolution)
    assert w % 32 == h % 32 == 0
    assert 0.7 * resolution**2 <= w * h <= resolution**2
    assert min(crop_for((width, height), (w, h))) == 0


def test_a_mask_is_cropped_as_its_picture_and_its_transparency_is_black(tmp_path):
    mask = Image.new("RGBA", (96, 32), (255, 255, 255, 0))
    mask.paste("white", (0, 0, 40, 32))
    small = fitted_mask(put(tmp_path, "mask.png", None, mask), (4, 4))
    assert np.asarray(small)[0].tolist() == [255, 0, 0, 0]
