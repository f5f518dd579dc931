"""Draws the pictures that the demo learns from: a coloured shape in a landscape."""

import math
from dataclasses import dataclass, replace
from random import Random

from PIL import Image, ImageDraw, ImageFilter

from . import RESOLUTION

Colour = tuple[int, ...]
Points = list[tuple[float, float]]


def _round(radii: list[float], turn: float = 0) -> Points:
    angles = (turn + math.tau * i / len(radii) for i in range(len(radii)))
    return [(r * math.sin(a), -r * math.cos(a)) for r, a in zip(radii, angles, strict=True)]


def _heart() -> Points:
    angles = (math.tau * i / 48 for i in range(48))
    waves = {1: 13, 2: -5, 3: -2, 4: -1}
    return [
        (1.05 * math.sin(a) ** 3, -sum(w * math.cos(k * a) for k, w in waves.items()) / 15 - 0.1)
        for a in angles
    ]


SHAPES = {
    "circle": _round([0.92] * 48),
    "square": _round([1.15] * 4, math.pi / 4),
    "triangle": [(0, -1), (1.1, 0.85), (-1.1, 0.85)],
    "star": _round([1.2, 0.58] * 5),
    "heart": _heart(),
}
COLOURS = {
    "red": (226, 48, 56),
    "orange": (248, 138, 28),
    "yellow": (252, 214, 32),
    "green": (22, 150, 84),
    "blue": (40, 92, 226),
    "purple": (150, 62, 200),
}
PLACES = {  # sky, ground
    "meadow": ((176, 222, 250), (146, 208, 104)),
    "desert": ((254, 232, 196), (212, 164, 110)),
    "sea": ((214, 240, 246), (48, 170, 190)),
    "snow": ((164, 178, 206), (248, 250, 254)),
}


@dataclass(frozen=True)
class Scene:
    """What to draw. Lengths are fractions of the picture's sides."""

    shape: str
    colour: str
    place: str
    centre: tuple[float, float]
    radius: float
    horizon: tuple[float, float]
    fill: Colour
    sky_top: Colour
    sky: Colour
    ground: Colour
    outline: Colour | None = None
    glow: Colour | None = None

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} in the {self.place}"


def random_scene(rng: Random) -> Scene:
    shape, colour, place = (rng.choice(list(words)) for words in (SHAPES, COLOURS, PLACES))
    sky, ground = PLACES[place]
    return Scene(
        shape,
        colour,
        place,
        centre=(rng.uniform(0.42, 0.58), rng.uniform(0.45, 0.55)),
        radius=rng.uniform(0.28, 0.33),
        horizon=(rng.uniform(0.62, 0.74), rng.uniform(0.62, 0.74)),
        fill=COLOURS[colour],
        sky_top=sky,
        sky=sky,
        ground=ground,
    )


def abstract(scene: Scene, rng: Random) -> Scene:
    """The scene in random paint. A model that knows only a few colours can't be adapted."""

    def paint() -> Colour:
        grey, vivid = rng.uniform(0, 255), rng.random() ** 0.5
        return tuple(round(grey + vivid * (rng.uniform(0, 255) - grey)) for _ in range(3))

    sky = paint()
    return replace(
        scene,
        fill=rng.choice([paint(), paint(), sky]),
        sky_top=rng.choice([paint(), sky]),
        sky=sky,
        ground=rng.choice([paint(), paint(), sky]),
        outline=paint() if rng.random() < 0.7 else None,
        glow=paint() if rng.random() < 0.25 else None,
    )


def draw(scene: Scene, size: tuple[int, int] = (RESOLUTION, RESOLUTION)) -> Image.Image:
    width, height = 2 * size[0], 2 * size[1]  # Pillow doesn't smooth edges, so draw large.
    unit = min(width, height)
    left, right = (height * level for level in scene.horizon)
    x, y, radius = width * scene.centre[0], height * scene.centre[1], unit * scene.radius
    shape = [(x + radius * dx, y + radius * dy) for dx, dy in SHAPES[scene.shape]]
    border = shape + shape[:2]

    picture = Image.new("RGB", (width, height), scene.sky_top)
    picture.paste(scene.sky, None, Image.linear_gradient("L").resize((width, int(height * 0.75))))
    pen = ImageDraw.Draw(picture)
    pen.polygon([(0, left), (width, right), (width, height), (0, height)], scene.ground)
    if scene.glow:
        halo = Image.new("L", picture.size)
        ImageDraw.Draw(halo).line(border, 255, unit // 7, "curve")
        picture.paste(scene.glow, None, halo.filter(ImageFilter.GaussianBlur(unit / 16)))
    pen.polygon(shape, scene.fill)
    if scene.outline:
        pen.line(border, scene.outline, unit // 17, "curve")
    return picture.reduce(2)
