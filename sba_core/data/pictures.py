"""Picture files to RGB as a viewer shows them, fitted to aspect buckets."""

import math
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageCms, ImageColor, ImageOps
from torch import Tensor

# HEIC and JPEG XL are listed so that, without a Pillow plug-in, they are reported and not skipped.
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif",
    ".heic", ".heif", ".jxl",
}  # fmt: skip
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "JXL")
MAX_ASPECT = 4

Size = tuple[int, int]  # width, height


def decode(file: Path | IO[bytes], at_least: int) -> tuple[Image.Image, Size]:
    """The upright picture and its true size. A JPEG may come smaller, down to `at_least` a side."""
    Image.init()
    with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as stored:
        short, long = sorted(stored.size)
        stored.draft(None, (at_least, at_least))
        upright = ImageOps.exif_transpose(stored)
    return upright, (long, short) if upright.width > upright.height else (short, long)


def as_shown(picture: Image.Image, ground: str = "white") -> Image.Image:
    """The picture in 8-bit sRGB, with transparency laid on the colour `ground`."""
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I") or picture.mode == "F":
        values = np.asarray(picture)
        white = 1 if picture.mode == "F" else 65535
        clear = values == picture.info.get("transparency", -1)
        levels = values.clip(0, white) * (255 / white)
        levels[clear] = ImageColor.getcolor(ground, "L")
        picture = Image.fromarray(levels.round().astype(np.uint8))
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    if picture.mode not in ("RGB", "L", "CMYK"):
        picture = picture.convert("RGBA").convert("L" if picture.mode == "LA" else "RGB")
    if profile:
        picture = _to_srgb(picture, profile)
    picture = picture.convert("RGB")
    if alpha is not None:
        picture = Image.composite(picture, Image.new("RGB", picture.size, ground), alpha)
    picture.info.clear()
    return picture


def _to_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
    try:
        srgb = ImageCms.createProfile("sRGB")
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        return ImageCms.profileToProfile(picture, source, srgb, outputMode="RGB") or picture
    except (ImageCms.PyCMSError, OSError):  # Viewers ignore a broken profile too.
        return picture


@cache
def buckets(resolution: int) -> list[Size]:
    """Sizes of about `resolution²` pixels, with sides that the UNet can halve."""
    step = 64 if resolution >= 512 else 32
    shorts = range(step, resolution + 1, step)
    sizes = [(short, resolution**2 // short // step * step) for short in shorts]
    tall = [(w, h) for w, h in sizes if h <= MAX_ASPECT * w]
    return sorted({*tall, *((h, w) for w, h in tall)})


def bucket_for(size: Size, resolution: int) -> Size:
    """The bucket whose shape is closest to the picture's."""
    return min(buckets(resolution), key=partial(shape_difference, other=size))


def shape_difference(size: Size, other: Size) -> float:
    """0 for the same aspect ratio, and about 0.1 for one that is a tenth wider."""
    return abs(math.log(size[0] / size[1] / (other[0] / other[1])))


def crop_for(size: Size, bucket: Size) -> Size:
    """What a centre crop cuts from the left and the top, in the bucket's pixels."""
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    return round((size[0] * scale - bucket[0]) / 2), round((size[1] * scale - bucket[1]) / 2)


def fitted(file: Path | IO[bytes], bucket: Size) -> Image.Image:
    """The picture, scaled to cover the bucket and cropped at its centre."""
    picture = as_shown(decode(file, max(bucket))[0])
    return ImageOps.fit(picture, bucket, Image.Resampling.LANCZOS)


def fitted_mask(file: Path | IO[bytes], size: Size) -> Image.Image:
    """A mask in grey, cropped as its picture is. What is transparent counts as black."""
    mask = as_shown(decode(file, max(size))[0], "black").convert("L")
    return ImageOps.fit(mask, size, Image.Resampling.BOX)


def to_pixels(picture: Image.Image) -> Tensor:
    """An RGB picture as a tensor `[1, 3, H, W]` in 0 to 1."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255


def to_picture(pixels: Tensor) -> Image.Image:
    """A tensor `[3, H, W]` in 0 to 1 as a picture."""
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())
