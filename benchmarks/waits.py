"""What else people wait for: `python -m benchmarks.waits`."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sba_core.adapter import linears_of
from sba_core.cli.main import main
from sba_core.file_format import load_adapter
from scripts.in_process import Comfy

from .adapters import random_adapter, save_both
from .measuring import CUDA, hardware, in_turns, print_table, wall_ms
from .models import CONTEXT, POOLED, host_model, weightless_model

SIDE, STEPS = (1024, 25) if CUDA else (256, 4)
Rows = Iterator[list[str]]
COLD_KERNELS = """
import time, torch
began = time.perf_counter()
from sba_core.sampling.kernel import triton_update
ones = lambda *shape: torch.ones(shape, device="cuda", dtype=torch.float16)
for i, o in ((640, 640), (1280, 1280), (2048, 640), (2048, 1280)):
    weights = ones(1, 8, i), ones(1, 2, 8, 8), ones(1, 8, o)
    triton_update(ones(2, 77, i), [ones(2, 77, o)], *weights, "silu")
print(time.perf_counter() - began)
"""


def median_ms(work: Any, rounds: int = 5) -> str:
    return f"{in_turns({'': partial(wall_ms, work)}, rounds)['']:.0f} ms"


def full_size_files(comfy: Comfy) -> Rows:
    """These need SDXL's layer sizes, but not its weights."""
    patcher = weightless_model()
    linears, models = linears_of(patcher.model.diffusion_model), comfy.base / "models"
    small, large = (save_both(random_adapter(linears, [r]), models, f"full {r}") for r in (8, 64))
    yield [
        "Load a rank 8 file, 582 layers",
        median_ms(lambda: load_adapter(models / "sba" / small)),
    ]
    command = [
        "import-lora",
        str(models / "loras" / large),
        "--overwrite",
        "--output",
        str(models / "x.safetensors"),
    ]
    with Path(os.devnull).open("w") as sink, redirect_stdout(sink):
        imported = median_ms(lambda: main(command), 3)
    yield ["Import a rank 64 LoRA", imported]

    prepare, strengths = comfy.pack("nodes.bridge.patching"), count(2)

    def change() -> None:
        adapted, _ = comfy.LoadSBAAdapter(
            model=patcher, adapter_name=small, strength=next(strengths)
        )
        prepare.prepared(prepare.applied_on(adapted), patcher.model, patcher.load_device)

    yield ["A slider change: the node, and all before the first step", median_ms(change)]


def gate_plot(comfy: Comfy) -> Rows:
    model, clip, _ = comfy.LoadSBADemoModel()
    _, adapter = comfy.LoadSBAAdapter(model=model, adapter_name="demo_styles.safetensors")
    inspect = partial(comfy.InspectSBAGates, model=model, clip=clip, adapter=adapter, prompt="ink")
    yield ["Inspect SBA Gates, on the demo model", median_ms(inspect)]


def cold_kernels() -> Rows:
    if CUDA:
        with tempfile.TemporaryDirectory() as empty:
            command, env = (
                [sys.executable, "-c", COLD_KERNELS],
                os.environ | {"TRITON_CACHE_DIR": empty},
            )
            seconds = float(subprocess.check_output(command, env=env))
        yield ["Build the kernels with a cold cache", f"{seconds:.1f} s"]


def mixes(comfy: Comfy) -> Rows:
    model = host_model(torch.float16 if CUDA else torch.float32)
    for rank in (16, 64, 128):
        yield [str(rank), *mix_times(comfy, model, rank)]


def mix_times(comfy: Comfy, model: Any, rank: int) -> list[str]:
    """From a new strength for one of two LoRAs to the next picture."""
    linears, clip = linears_of(model.model.diffusion_model), comfy.LoadSBADemoModel()[1]
    names = [
        save_both(random_adapter(linears, [rank], seed=i), comfy.base / "models", f"{rank} {i}")
        for i in (0, 1)
    ]
    loras = [load_file(comfy.base / "models" / "loras" / name) for name in names]
    text = [[torch.randn(1, 77, CONTEXT), {"pooled_output": torch.randn(1, POOLED)}]]
    (latent,), numbers = comfy.EmptyLatentImage(width=SIDE, height=SIDE), count(1)

    def sample(patcher: Any, prompt: Any = text) -> None:
        comfy.KSampler(
            model=patcher, positive=prompt, negative=prompt, latent_image=latent, steps=STEPS
        )

    def merged() -> None:
        patcher = model
        for lora, strength in zip(loras, (1, 1 / next(numbers)), strict=True):
            patcher, _ = import_module("comfy.sd").load_lora_for_models(
                patcher, None, lora, strength, 0
            )
        sample(patcher)

    def keyframed() -> None:
        hooks, made = import_module("comfy.hooks"), []
        for lora, ends in zip(loras, ((1, 0), (0, 1 / next(numbers))), strict=True):
            (frames,) = comfy.CreateHookKeyframesInterpolated(
                strength_start=ends[0],
                strength_end=ends[1],
                start_percent=0.3,
                end_percent=0.7,
                keyframes_count=3,
            )
            made += comfy.SetHookKeyframes(hooks=hooks.create_hook_lora(lora, 1, 0), hook_kf=frames)
        sample(
            model.clone(),
            hooks.set_hooks_for_conditioning(text, made[0].clone_and_combine(made[1])),
        )

    chain = comfy.SBAMixEntry(lora_name=names[0], end_percent=0.5)[0]
    chain = comfy.SBAMixEntry(lora_name=names[1], start_percent=0.5, loras=chain)[0]
    mixed, _, adapter = comfy.MixLoRAsAsSBA(model=model, clip=clip, loras=chain)

    def slid() -> None:
        sample(comfy.ApplySBAAdapter(model=mixed, adapter=adapter, basis_2=1 / next(numbers))[0])

    # Not in turns: each would then pay for undoing the one before it.
    times = [in_turns({"": partial(wall_ms, work)}, 3)[""] for work in (merged, keyframed, slid)]
    return [*(f"{ms:.0f}" for ms in times), *(f"{ms / times[2]:.2f}" for ms in times[:2])]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        host = Comfy(Path(folder))
        print_table(["Wait", "Time"], [*full_size_files(host), *gate_plot(host), *cold_kernels()])
        print(
            f"\nFrom a change in a mix of two LoRAs to the next picture: {STEPS} steps at {SIDE} px"
        )
        header = (
            "Rank",
            "Re-merged ms",
            "Hook LoRAs ms",
            "SBA ms",
            "Against merging",
            "Against hooks",
        )
        print_table(header, mixes(host))
