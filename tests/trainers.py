"""Trainers on the demo model, for tests that look inside a step."""

from random import Random

from sba_core.data.cache import Cache
from sba_core.data.examples import from_tensors
from sba_core.data.pictures import to_pixels
from sba_core.demo.scenes import draw, random_scene
from sba_core.demo.styles import candy
from sba_core.training.settings import Settings
from sba_core.training.start import starting_look
from sba_core.training.trainer import Processes, Trainer


def random_examples(host, folder, side=8, count=4):
    """Scenes in a style that the model doesn't know, as latents of `side` by `side`."""
    encoded = []
    for i in range(count):
        scene = random_scene(Random(i))
        pixels = to_pixels(draw(candy(scene), (8 * side, 8 * side)))
        encoded.append((host.encode_pixels(pixels)[0], *host.encode_text(scene.caption)))
    return from_tensors(encoded, Cache(folder, host))


def trainer_for(examples, denoiser, start_from=None, **changes):
    settings = Settings(**{"steps": 6, "rank": 2} | changes)
    start = starting_look(examples, denoiser, settings, start_from)
    return Trainer(start, examples, denoiser, settings, Processes())


def stepped(trainer, steps):
    for _ in range(steps):
        trainer.step()
    return trainer
