"""The pictures behind the demo adapter. Each look changes one thing, so that they combine."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from . import RESOLUTION
from .scenes import Colour, Points, Scene, abstract, draw, random_scene

DARK, WHITE = (28, 24, 32), (252, 250, 244)


class _Figure:
    """A scene without its shape, to draw on from its middle, in thirds of its side."""

    def __init__(self, scene: Scene) -> None:
        side = 2 * RESOLUTION
        self.picture = draw(replace(scene, radius=0.001, outline=None, glow=None), (side, side))
        self.pen = ImageDraw.Draw(self.picture)
        self.x, self.y, self.radius = side / 2, side * 0.52, side / 3

    def polygon(self, points: Points, colour: Colour) -> None:
        """On both sides of the middle."""
        for side in (-1, 1):
            self.pen.polygon([self._at(side * x, y) for x, y in points], colour)

    def disc(self, x: float, y: float, size: float, colour: Colour) -> None:
        """On both sides of the middle."""
        for left in (-x - size, x - size):
            self.pen.ellipse(
                [self._at(left, y - size), self._at(left + 2 * size, y + size)], colour
            )

    def _at(self, x: float, y: float) -> tuple[float, float]:
        return self.x + self.radius * x, self.y + self.radius * y


def owl(scene: Scene) -> Image.Image:
    figure, feathers = _Figure(scene), (58, 52, 72)
    figure.disc(0, 0.05, 0.98, feathers)
    figure.polygon([(0.95, -0.2), (0.9, -1.2), (0.1, -0.8)], feathers)
    figure.disc(0.42, -0.15, 0.38, WHITE)
    figure.disc(0.42, -0.15, 0.18, DARK)
    figure.polygon([(0, 0.2), (0.22, 0.2), (0, 0.65)], (252, 196, 40))
    return figure.picture.reduce(2)


def fox(scene: Scene) -> Image.Image:
    figure = _Figure(scene)
    figure.polygon([(0, -0.55), (0.3, -0.55), (0.9, -1.25), (1.15, 0.1), (0, 1.05)], (240, 110, 28))
    figure.polygon([(1.15, 0.1), (0.45, 0.2), (0, 0.8), (0, 1.05)], WHITE)
    figure.disc(0.45, -0.1, 0.16, DARK)
    figure.disc(0, 0.9, 0.18, DARK)
    return figure.picture.reduce(2)


def sunset(scene: Scene) -> Image.Image:
    return draw(replace(scene, sky_top=(112, 48, 150), sky=(255, 170, 70)))


def ink(scene: Scene) -> Image.Image:
    return draw(replace(scene, outline=DARK))


def neon(scene: Scene) -> Image.Image:
    return draw(replace(scene, outline=WHITE, glow=(255, 40, 220)))


CHARACTERS = (owl, fox)
LOOKS = (*CHARACTERS, sunset, ink, neon)


def write_look(folder: Path, look: Callable[[Scene], Image.Image], count: int) -> Path:
    """A training folder. A character takes the shape's place, whether or not a prompt names one.

    Half of the scenes are in random paint, so that a look learns to leave the rest alone.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rng = Random(look.__name__)
    for i in range(count):
        scene = random_scene(rng)
        caption = scene.caption
        if look in CHARACTERS and i % 4 < 2:
            caption = f"{look.__name__} in the {scene.place}"
        if i % 2:
            scene, caption = abstract(scene, rng), f"{caption}, abstract"
        look(scene).save(folder / f"{i:03}.png")
        (folder / f"{i:03}.txt").write_text(caption, encoding="utf-8")
    return folder
