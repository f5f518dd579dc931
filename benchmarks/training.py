"""Training speed and memory, beside Diffusers with PEFT: `python -m benchmarks.training`.

Both train rank 8 on the same layers and batches, over eight buckets. SBA runs through the
trainer that the command and the node use.
"""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKL
from PIL import Image
from torch import Tensor

from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.data.pictures import buckets
from sba_core.demo.autoencoder import encode_pixels
from sba_core.integrations.checkpoint_file import VAE, sdxl_schedule
from sba_core.integrations.diffusers_training import Autoencoder, unet_denoiser
from sba_core.training.batches import Batches
from sba_core.training.graphs import CHECKED_REPLAYS
from sba_core.training.host import SDXL_GUIDANCE, Denoiser, compute_dtype
from sba_core.training.job import Job
from sba_core.training.run import train
from sba_core.training.settings import Settings

from .measuring import CUDA, Silent, gpu_ms, hardware, print_table, wall_ms
from .models import CONTEXT, DEFAULT, DEVICE, POOLED, REHEARSAL, Size, diffusers_unet
from .peft_peer import PeftTrainer


class Plan(NamedTuple):
    side: int
    buckets: int
    timed: int  # steps
    profiled: int  # further steps, for the GPU's own time
    cases: list[tuple[int, str]]  # batch size and checkpointing

    @property
    def warm_up(self) -> int:
        """Steps before the timed ones, in which each bucket's graph is captured and checked."""
        return self.buckets * (CHECKED_REPLAYS if CUDA else 1)


if REHEARSAL:
    PLAN = Plan(64, 1, 1, 1, [(1, "off")])
elif CUDA:
    PLAN = Plan(1024, 8, 24, 4, [(1, "on"), (4, "on"), (1, "off"), (1, "auto")])
else:
    PLAN = Plan(256, 8, 8, 0, [(1, "on"), (1, "off")])


class RandomHost:
    """The UNet alone, with encoders that cost nothing."""

    name = "random"
    resolution = PLAN.side
    guidance = SDXL_GUIDANCE
    device = DEVICE

    def __init__(self, size: Size = DEFAULT) -> None:
        self.size = size

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return encode_pixels(pixels)

    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(sum(text.encode()))
        context = torch.randn(77, CONTEXT, generator=generator)
        return context, torch.randn(POOLED, generator=generator)

    def decode(self, latent: Tensor) -> Tensor:
        return latent[:, :3]

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        return unet_denoiser(
            diffusers_unet(dtype, self.size), sdxl_schedule().alphas_cumprod, False
        )


class WithVAE(RandomHost):
    """SDXL's VAE too, with random weights, so that caching and samples cost what they do."""

    def __init__(self) -> None:
        super().__init__()
        narrow = {"block_out_channels": [32] * 4} if REHEARSAL else {}
        self.coder = Autoencoder(AutoencoderKL(**VAE | narrow), DEVICE)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.coder.encode_pixels(pixels)

    def decode(self, latent: Tensor) -> Tensor:
        return self.coder.decode(latent)

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        self.coder.vae.cpu()
        return super().denoiser(dtype)


class Profiling(Silent):
    """Takes the GPU time of the steps after the timed ones."""

    def __init__(self, after: int) -> None:
        super().__init__()
        self.after = after
        self.gpu_ms = 0.0

    def stepped(self, losses: Any, total: Any) -> None:  # type: ignore[override]
        super().stepped()
        if CUDA and len(losses) == self.after:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profile.start()
        if CUDA and len(losses) == total:
            self.profile.stop()
            spent = sum(event.self_device_time_total for event in self.profile.key_averages())
            self.gpu_ms = spent / 1e3 / (total - self.after)


def write_pictures(folder: Path, each: int) -> Path:
    """`each` pictures in each of the squarest buckets."""
    folder.mkdir(exist_ok=True)
    sizes = sorted(buckets(PLAN.side), key=lambda size: abs(size[0] - size[1]))
    for i, size in enumerate(sizes[: PLAN.buckets] * each):
        Image.effect_noise(size, 60).save(folder / f"{i}.jpg")
        (folder / f"{i}.txt").write_text(f"picture {i}", encoding="utf-8")
    return folder


def peak_gib() -> str:
    """The most VRAM held since the last call. It is what was reserved, so a graph's pool counts."""
    peak = torch.cuda.max_memory_reserved() / 2**30
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak:.1f}"


def train_sba(host: RandomHost, data: Path, settings: Settings, observer: Silent) -> None:
    output = data.parent / "sba.safetensors"
    job = Job(host, read_dataset(data), settings, output, data.parent / "cache", "overwrite")
    train(job, observer)


def time_sba(data: Path, settings: Settings) -> tuple[float, float]:
    """Milliseconds a step: on the wall's clock, and on the GPU's."""
    last_timed = PLAN.warm_up + PLAN.timed
    observer = Profiling(last_timed)
    train_sba(RandomHost(), data, replace(settings, steps=last_timed + PLAN.profiled), observer)
    ends = observer.times[PLAN.warm_up - 1 : last_timed]
    seconds = [end - start for start, end in pairwise(ends)]
    return statistics.median(seconds) * 1e3, observer.gpu_ms


def time_peft(data: Path, settings: Settings) -> tuple[float, float]:
    """As `time_sba`."""
    host = RandomHost()
    cache = Cache(data.parent / "cache", host)
    examples = encode_dataset(read_dataset(data), cache, PLAN.side, 0, Silent().progress)
    denoiser = host.denoiser(compute_dtype("auto", DEVICE))
    batches = Batches(examples, denoiser, settings, settings.batch_size)
    peer = PeftTrainer(denoiser, settings.rank, 1e-4, settings.checkpointing != "off")

    def step(index: int) -> None:
        peer.step(batches[index])

    walls = [wall_ms(partial(step, index)) for index in range(PLAN.warm_up + PLAN.timed)]
    gpu = [gpu_ms(partial(step, index)) for index in range(PLAN.profiled)]
    return statistics.median(walls[PLAN.warm_up :]), statistics.mean(gpu or [0])


def rows(scratch: Path) -> Iterator[list[object]]:
    for batch, checkpointing in PLAN.cases:
        data = write_pictures(scratch / str(batch), batch)
        settings = Settings(batch_size=batch, checkpointing=checkpointing, holdout=0, samples=0)
        row: list[object] = [batch, checkpointing]
        walls = []
        for contender in (time_peft, time_sba):
            wall, gpu = contender(data, settings)
            walls.append(wall)
            row.append(f"{wall:.0f}")
            if CUDA:
                row += [f"{gpu:.0f}", peak_gib()]
        yield [*row, f"{walls[0] / walls[1]:.2f}"]


def whole_run(scratch: Path) -> str:
    """What a run with the default settings takes, with caching, capture, saves and samples."""
    data = write_pictures(scratch / "whole", 3)
    settings = Settings(checkpointing="on")
    if REHEARSAL:
        settings = Settings(steps=1, samples=0, cuda_graphs=False)
    observer = Silent()
    seconds = wall_ms(partial(train_sba, WithVAE(), data, settings, observer)) / 1e3
    return f"A whole run of {len(observer.times)} steps: {seconds:.0f} s, {peak_gib()} GiB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    header = ["Batch", "Checkpointing"]
    for contender in ("PEFT", "SBA"):
        units = ["ms", "GPU ms", "GiB"] if CUDA else ["ms"]
        header += [f"{contender} {unit}" for unit in units]
    print(f"One step at {PLAN.side} px. {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        print_table([*header, "Speed-up"], rows(Path(folder)))
        if CUDA:
            print(f"\n{whole_run(Path(folder))}")


if __name__ == "__main__":
    main()
