"""Looks that the demo model has never seen, for adapters to learn."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from . import RESOLUTION
from .scenes import Colour, Scene, draw, random_scene


def _blend(colour: Colour, towards: Colour, share: float) -> Colour:
    return tuple(round(a + share * (b - a)) for a, b in zip(colour, towards, strict=True))


def ink(scene: Scene) -> Scene:
    paper, fill = (247, 242, 230), _blend(scene.fill, (247, 242, 230), 0.55)
    ground = _blend(scene.ground, (205, 198, 184), 0.85)
    return replace(scene, sky_top=paper, sky=paper, ground=ground, fill=fill, outline=(28, 26, 32))


def neon(scene: Scene) -> Scene:
    night, tube = (14, 12, 36), _blend(scene.fill, (255, 255, 255), 0.35)
    ground, fill = _blend(scene.ground, night, 0.85), _blend(scene.fill, night, 0.8)
    return replace(
        scene, sky_top=night, sky=night, ground=ground, fill=fill, outline=tube, glow=scene.fill
    )


def sunset(scene: Scene) -> Scene:
    ground = _blend(scene.ground, (52, 20, 58), 0.88)
    return replace(scene, sky_top=(96, 44, 140), sky=(255, 186, 96), ground=ground)


def candy(scene: Scene) -> Scene:
    pink, ground = (255, 160, 204), _blend(scene.ground, (130, 232, 204), 0.85)
    return replace(scene, sky_top=pink, sky=pink, ground=ground, outline=(255, 255, 255))


def blueprint(scene: Scene) -> Scene:
    blue = (24, 70, 150)
    return replace(
        scene, sky_top=blue, sky=blue, ground=(16, 48, 112), fill=blue, outline=(236, 244, 255)
    )


Style = Callable[[Scene], Scene]


def write_pictures(
    folder: Path, style: Style, count: int, seed: int = 0, side: int = RESOLUTION, word: str = ""
) -> Path:
    """A training folder. Captions name the scene, and the style only if `word` is given."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = Random(f"{style.__name__} {seed}")
    for i in range(count):
        scene = random_scene(rng)
        draw(style(scene), (side, side)).save(folder / f"{i:03}.png")
        caption = f"{scene.caption}, {word}" if word else scene.caption
        (folder / f"{i:03}.txt").write_text(caption, encoding="utf-8")
    return folder
