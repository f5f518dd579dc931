"""The quality benchmark's datasets. Each has `train` and `test`; the subject's has `others` too.

No default of SBA's was chosen on `science` or `line_art`.
"""

from dataclasses import replace
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data

from sba_core.demo import styles
from sba_core.demo.scenes import Scene, draw, random_scene

SIDE = 128
FOUR_STYLES = (styles.candy, styles.ink, styles.neon, styles.sunset)
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")  # scikit-image's; public domain or CC0
SURFACES = {"brick": "darkred", "grass": "darkgreen", "gravel": "navy"}  # the same, and their tints
SPECIMENS = {"immunohistochemistry": "tissue", "retina": "a retina", "hubble_deep_field": "stars"}


def one_style(folder: Path, seed: int) -> None:
    """Each task writes its training pictures for seed 0, and its test pictures for seed 1."""
    styles.write_pictures(folder, styles.blueprint, 24, seed, SIDE)


def four_styles(folder: Path, seed: int) -> None:
    for style in FOUR_STYLES:
        word = style.__name__
        styles.write_pictures(folder / word, style, 8 if seed else 24, seed, SIDE, word)


def photographs(folder: Path, seed: int) -> None:
    rng = Random(seed)
    for name in PHOTOS:
        photo = Image.fromarray(getattr(data, name)())
        for i in range(6 if seed else 16):
            side = round(min(photo.size) * rng.uniform(0.6, 0.95))
            _save(folder / f"{name}{i}", _crop(photo, side, rng), f"a photo of {name}")


def subject(folder: Path, seed: int) -> None:
    """An owl, which is no shape that the model knows."""
    rng = Random(seed)
    for i in range(24 if seed else 5):
        scene = replace(random_scene(rng), shape="circle", fill=(120, 78, 48))
        picture = draw(scene, (2 * SIDE, 2 * SIDE))
        pen, radius = ImageDraw.Draw(picture), scene.radius * 2 * SIDE
        x, y = (2 * SIDE * part for part in scene.centre)
        for side in (-1, 1):
            ear = [(0.85, -0.3), (0.8, -1.15), (0.2, -0.8)]
            pen.polygon([(x + side * dx * radius, y + dy * radius) for dx, dy in ear], scene.fill)
            for size, colour in ((0.34, "white"), (0.15, "black")):
                pen.circle((x + side * 0.38 * radius, y - 0.15 * radius), size * radius, colour)
        _save(folder / str(i), picture.reduce(2), f"an owl in the {scene.place}")


def textures(folder: Path, seed: int) -> None:
    """Coloured crops of three surfaces. Training and test crops come from different halves."""
    rng = Random(seed)
    for name, dark in SURFACES.items():
        surface = ImageOps.colorize(Image.fromarray(getattr(data, name)()), dark, "white")
        half = _half(surface, seed)
        for i in range(6 if seed else 12):
            crop = _crop(half, rng.randrange(64, 128), rng)
            _save(folder / f"{name}{i}", crop, f"a close-up of {name}")


def pixel_art(folder: Path, seed: int) -> None:
    """Ordinary scenes in large pixels, with their colours turned round."""
    rng = Random(f"pixel art {seed}")
    for i in range(18 if seed else 20):
        scene = random_scene(rng)
        red, green, blue = draw(scene, (SIDE // 12, SIDE // 12)).split()
        small = Image.merge("RGB", (blue, red, green))
        picture = small.resize((SIDE, SIDE), Image.Resampling.NEAREST)
        _save(folder / str(i), picture, f"{scene.caption}, pixel art")


def science(folder: Path, seed: int) -> None:
    """Crops of a microscope's, an eye camera's and a telescope's picture, split as `textures`."""
    rng = Random(seed)
    for name, shown in SPECIMENS.items():
        whole = Image.fromarray(getattr(data, name)()).resize((512, 512))
        half = _half(whole, seed)
        for i in range(6 if seed else 10):
            _save(folder / f"{name}{i}", _crop(half, rng.randrange(96, 224), rng), shown)


def line_art(folder: Path, seed: int) -> None:
    """Ordinary scenes as thick black outlines on white."""
    rng = Random(f"line art {seed}")
    for i in range(18 if seed else 20):
        scene = random_scene(rng)
        outlines = draw(scene, (SIDE, SIDE)).filter(ImageFilter.CONTOUR).convert("L")
        picture = outlines.filter(ImageFilter.MinFilter(5)).convert("RGB")
        _save(folder / str(i), picture, f"{scene.caption}, line art")


def _half(picture: Image.Image, seed: int) -> Image.Image:
    """The left half for training, and the right for the test."""
    width = picture.width // 2
    return picture.crop((width * seed, 0, width * (seed + 1), picture.height))


def _crop(picture: Image.Image, side: int, rng: Random) -> Image.Image:
    """A square of this side from anywhere in the picture, scaled to `SIDE`."""
    x = rng.randrange(picture.width - side)
    y = rng.randrange(picture.height - side)
    return picture.crop((x, y, x + side, y + side)).resize((SIDE, SIDE))


def _save(stem: Path, picture: Image.Image, caption: str) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    picture.save(stem.with_suffix(".png"))
    stem.with_suffix(".txt").write_text(caption, encoding="utf-8")


def _plain(scene: Scene) -> Scene:
    return scene


def _rim(scene: Scene) -> Scene:
    return replace(scene, outline=(255, 255, 255))


def _sunset_and_rim(scene: Scene) -> Scene:
    return _rim(styles.sunset(scene))


TUNED_ON = (one_style, four_styles, photographs, subject, textures, pixel_art)
TASKS = {task.__name__: task for task in (*TUNED_ON, science, line_art)}
PROMPTS = {  # for sample pictures
    "one_style": "a red heart in the meadow",
    "four_styles": "a green star in the desert, neon",
    "subject": "an owl in the snow",
    "pixel_art": "a red heart in the meadow, pixel art",
    "line_art": "a red heart in the meadow, line art",
}
PAIR = {"sunset": styles.sunset, "rim": _rim}  # two looks that are trained apart, by their words


def write_tasks(out: Path) -> None:
    """A folder for each task and each look of the pair, and `pair`, whose pictures show both."""
    for seed, part in enumerate(("train", "test")):
        for name, task in TASKS.items():
            task(out / name / part, seed)
        for word, style in PAIR.items():
            styles.write_pictures(out / word / part, style, 12 if seed else 24, seed, SIDE, word)
    styles.write_pictures(out / "pair" / "test", _sunset_and_rim, 12, 1, SIDE, ", ".join(PAIR))
    styles.write_pictures(out / "subject" / "others", _plain, 24, side=SIDE)
