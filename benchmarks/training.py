"""Training speed and memory, beside Diffusers with PEFT: `python -m benchmarks.training`.

Both train rank 8 on the same layers and batches, over eight buckets. SBA runs through the
trainer that the command and the node use.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image
from torch import Tensor

from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.data.pictures import buckets
from sba_core.demo.autoencoder import encode_pixels
from sba_core.integrations.checkpoint_file import sdxl_schedule
from sba_core.integrations.diffusers_training import Autoencoder, unet_denoiser
from sba_core.training.batches import Batches
from sba_core.training.host import Denoiser, compute_dtype
from sba_core.training.run import Job, train
from sba_core.training.settings import Settings

from .measuring import CUDA, Silent, gpu_ms, hardware, print_table, wall_ms
from .models import CONTEXT, DEVICE, POOLED, diffusers_unet
from .peft_peer import PeftTrainer

SIDE, BUCKETS = 1024 if CUDA else 256, 8
MEASURED = 24 if CUDA else 8  # steps, after one epoch in which each graph is captured
CASES = [(1, "on"), (4, "on"), (1, "off"), (1, "auto")] if CUDA else [(1, "on"), (1, "off")]


class RandomHost:
    """The UNet alone, with encoders that cost nothing."""

    name, resolution, guidance, device = "random", SIDE, 5.0, DEVICE

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return encode_pixels(pixels)

    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(sum(text.encode()))
        return torch.randn(77, CONTEXT, generator=generator), torch.randn(
            POOLED, generator=generator
        )

    def decode(self, latent: Tensor) -> Tensor:
        return latent[:, :3]

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        return unet_denoiser(diffusers_unet(dtype), sdxl_schedule().alphas_cumprod, False)


class WithVAE(RandomHost):
    """SDXL's VAE too, with random weights, so that caching and samples cost what they do."""

    def __init__(self) -> None:
        vae = AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
        )
        self.coder = Autoencoder(vae, DEVICE)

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
        self.after, self.gpu_ms = after, 0.0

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
    folder.mkdir(exist_ok=True)
    sizes = sorted(buckets(SIDE), key=lambda size: abs(size[0] - size[1]))[:BUCKETS]
    for i, size in enumerate(sizes * each):
        Image.effect_noise(size, 60).save(folder / f"{i}.jpg")
        (folder / f"{i}.txt").write_text(f"picture {i}", encoding="utf-8")
    return folder


def peak_gib() -> str:
    """Since the last call. Reserved, not allocated: a graph's pool counts in full."""
    peak = torch.cuda.max_memory_reserved() / 2**30
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak:.1f}"


def time_sba(data: Path, settings: Settings) -> tuple[float, float]:
    observer, output = Profiling(BUCKETS + MEASURED), data / "out" / "sba.safetensors"
    settings = replace(settings, steps=BUCKETS + MEASURED + (4 if CUDA else 0))
    train(
        Job(RandomHost(), read_dataset(data), settings, output, data / ".cache", "overwrite"),
        observer,
    )
    times = observer.times[BUCKETS - 1 : BUCKETS + MEASURED]
    return statistics.median(b - a for a, b in pairwise(times)) * 1e3, observer.gpu_ms


def time_peft(data: Path, settings: Settings) -> tuple[float, float]:
    host = RandomHost()
    examples = encode_dataset(
        read_dataset(data), Cache(data / ".cache", host), SIDE, 0, Silent().progress
    )
    denoiser = host.denoiser(compute_dtype("auto", DEVICE))
    batches = Batches(examples, denoiser, settings, settings.batch_size)
    peer = PeftTrainer(denoiser, settings.rank, 1e-4, settings.checkpointing != "off")
    steps = [lambda i=i: peer.step(batches[i]) for i in range(BUCKETS + MEASURED)]
    wall = statistics.median([wall_ms(step) for step in steps][BUCKETS:])
    return wall, statistics.mean(map(gpu_ms, steps[:4])) if CUDA else 0


def rows(scratch: Path) -> Iterator[list[object]]:
    for batch, checkpointing in CASES:
        data = write_pictures(scratch / str(batch), batch)
        settings = Settings(batch_size=batch, checkpointing=checkpointing, holdout=0, samples=0)
        row: list[object] = [batch, checkpointing]
        walls = []
        for contender in (time_peft, time_sba):
            wall, gpu = contender(data, settings)
            walls.append(wall)
            row += [f"{wall:.0f}", *([f"{gpu:.0f}", peak_gib()] if CUDA else [])]
        yield [*row, f"{walls[0] / walls[1]:.2f}"]


def whole_run(scratch: Path) -> None:
    data, began = write_pictures(scratch / "whole", 3), time.perf_counter()
    settings, output = Settings(checkpointing="on"), data / "out" / "sba.safetensors"
    train(Job(WithVAE(), read_dataset(data), settings, output, data / ".cache"), Silent())
    seconds = time.perf_counter() - began
    print(
        f"\n1,000 steps with caching, capture, saves and samples: {seconds:.0f} s, {peak_gib()} GiB"
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = [
        f"{who} {what}"
        for who in ("PEFT", "SBA")
        for what in ("ms", "GPU ms", "GiB")[: 3 if CUDA else 1]
    ]
    print(f"One step at {SIDE} px. {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Batch", "Checkpointing", *columns, "Speed-up"], rows(Path(folder)))
        if CUDA:
            whole_run(Path(folder))
