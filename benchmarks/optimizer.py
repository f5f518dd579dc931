"""What Muon adds to a training step at SDXL's full size: `python -m benchmarks.optimizer`.

A look of rank 8 trains at 16 under adaptive rank. The step that it is set against is the
cheapest that people take: one picture, with no checkpointing. A CPU has the memory for that only
at 512 px, so there the share is larger than at 1024.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.training.host import compute_dtype
from sba_core.training.settings import Settings
from sba_core.training.start import starting_look
from sba_core.training.trainer import Processes, Trainer

from .first_step import clock_ms
from .measuring import CUDA, Silent, hardware, in_turns, print_table
from .models import DEFAULT, DEVICE, FULL, REHEARSAL
from .training import RandomHost

SIDE = 64 if REHEARSAL else 1024 if CUDA else 512
ROUNDS = 1 if REHEARSAL else 9 if CUDA else 3


def row(scratch: Path) -> list[str]:
    host = RandomHost(DEFAULT if REHEARSAL else FULL)
    Image.effect_noise((SIDE, SIDE), 60).save(scratch / "picture.jpg")
    dataset = read_dataset(scratch, "picture")
    examples = encode_dataset(dataset, Cache(scratch / "cache", host), SIDE, 0, Silent().progress)
    denoiser = host.denoiser(compute_dtype("auto", DEVICE))
    settings = Settings(steps=500, checkpointing="off")
    start = starting_look(examples, denoiser, settings)
    trainer = Trainer(start, examples, denoiser, settings, Processes())

    def update(muon: bool) -> float:
        gradient = torch.randn_like(trainer.parameters.values)
        return clock_ms(partial(trainer.optimizer.step, gradient, 0.0, muon))

    contenders = {"muon": partial(update, True), "adamw": partial(update, False)}
    ms = in_turns(contenders | {"step": partial(clock_ms, trainer.step)}, ROUNDS)
    share = (ms["muon"] - ms["adamw"]) / ms["step"]
    return [*(f"{value:.1f}" for value in ms.values()), f"{share:.1%}"]


if __name__ == "__main__":
    print(f"One step at {SIDE} px. {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        header = "Muon's update, ms", "AdamW's", "The whole step", "Muon adds"
        print_table(header, [row(Path(folder))])
