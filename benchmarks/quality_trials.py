"""Trains and scores single looks on the demo model, and keeps each so that it is done once."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Adapter, Look
from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import Examples, encode_dataset
from sba_core.demo.host import DemoHost
from sba_core.file_format import load_adapter, save_adapter
from sba_core.formula import shares
from sba_core.gates.study import TIMESTEPS, logits_over, movement, z_grid
from sba_core.training.evaluation import AdaptedModel, fixed_noise_loss
from sba_core.training.settings import Settings
from sba_core.training.start import starting_look
from sba_core.training.trainer import Processes, Trainer

from .measuring import Silent
from .quality_tasks import SIDE

HOST = DemoHost(torch.device("cpu"))
DENOISER = HOST.denoiser(torch.float32)
LORA: dict[str, Any] = {"bases": 1, "activation": "none", "adaptive_rank": False}


@cache
def examples_in(folder: Path) -> Examples:
    encoded = Cache(folder.parent / "cache", HOST)
    return encode_dataset(read_dataset(folder), encoded, SIDE, 0, Silent().progress)


def loss_on(folder: Path, *looks: Look) -> float:
    """The denoising loss × 1000 on the folder's pictures, with `looks` added up."""
    examples = examples_in(folder)
    model = AdaptedModel(DENOISER, Adapter(looks) if looks else None)
    return 1000 * fixed_noise_loss(examples.train, examples.cache, DENOISER, model)


def with_spread(losses: list[float], digits: int = 1) -> str:
    """The mean over seeds, and the standard deviation if there are several."""
    mean = f"{statistics.mean(losses):.{digits}f}"
    return f"{mean} ± {statistics.stdev(losses):.{digits}f}" if len(losses) > 1 else mean


def changes(settings: Settings) -> str:
    """The settings that are not the defaults, as a name for a run."""
    defaults = asdict(Settings())
    return " ".join(f"{k}={v}" for k, v in asdict(settings).items() if v != defaults[k])


def recorded(record: Path, measure: Callable[[], float]) -> float:
    """The figure in `record`, which is measured first if it isn't there."""
    if not record.exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(measure()), encoding="utf-8")
    return json.loads(record.read_bytes())


@dataclass(frozen=True)
class Trial:
    """One look, trained on a task's `train` folder."""

    task: Path
    settings: Settings

    @property
    def file(self) -> Path:
        return self.task / "runs" / f"{changes(self.settings)}.safetensors"

    def with_seed(self, seed: int) -> "Trial":
        return replace(self, settings=replace(self.settings, seed=seed))

    def look(self) -> Look:
        if not self.file.exists():
            examples = examples_in(self.task / "train")
            start = starting_look(examples, DENOISER, self.settings)
            trainer = Trainer(start, examples, DENOISER, self.settings, Processes())
            for _ in range(self.settings.steps):
                trainer.step()
            save_adapter(Adapter((trainer.look(),)), self.file)
        return load_adapter(self.file).looks[0]

    def loss(self, part: str = "test") -> float:
        """On one of the task's folders."""
        record = self.file.with_suffix(f".{part}.json")
        return recorded(record, lambda: loss_on(self.task / part, self.look()))

    def size(self) -> int:
        """How many values the look holds. A LoRA needs no bases and no gate."""
        look = self.look()
        if look.gated:
            return sum(tensor.numel() for tensor in look.tensors())
        return sum(layer.down.numel() + layer.up.numel() for layer in look.layers.values())

    def gate_figures(self) -> tuple[float, float, float]:
        """How far its shares move with the timestep and with the prompt, and the largest share."""
        examples = examples_in(self.task / "test")
        pooled = examples.pooled(example.text for example in examples.with_distinct_texts(32))
        grid = z_grid(DENOISER.embed_time(TIMESTEPS), pooled)
        gate = self.look().gate
        top_share = shares(logits_over(gate, grid), gate.rule).amax(-1).mean()
        return *movement(gate, grid), float(top_share)
