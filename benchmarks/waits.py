"""What else people wait for: `python -m benchmarks.waits`."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Adapter, linears_of
from sba_core.controls import Controls
from sba_core.file_format import load_adapter, save_adapter
from sba_core.sampling.stack import Stack
from sba_core.storage import read_tensors
from scripts.in_process import Comfy

from .adapters import random_look
from .first_step import clock_ms, stopping_model, to_first_step, write_lora
from .measuring import CUDA, hardware, in_turns, median_and_spread, print_table
from .models import CONTEXT, DEVICE, POOLED, REHEARSAL, host_model

SIDE, STEPS = (64, 1) if REHEARSAL else (1024, 25) if CUDA else (256, 4)
ROUNDS = 1 if REHEARSAL else 7
MIX_RANKS = (2,) if REHEARSAL else (16, 64, 128)
COLD_KERNELS = """
import time, torch
from sba_core.sampling.factors import Factors
from sba_core.sampling.fused import kernel_for
ones = lambda *shape: torch.ones(shape, device="cuda", dtype=torch.float16) / 64
ones(1)
began = time.perf_counter()
for d_in, d_out in ((640, 640), (1280, 1280), (2048, 640), (2048, 1280)):
    factors = Factors(ones(1, 8, d_in), ones(1, 8, d_out), None, None, "silu")
    if kernel := kernel_for(factors):
        kernel.add(ones(2, 77, d_in), [ones(2, 77, d_out)], factors)
print(time.perf_counter() - began)
"""

Rows = Iterator[list[str]]


def added_ms(work: Callable[[], object], baseline: Callable[[], object] = lambda: None) -> str:
    """How much longer than the baseline it takes, in pairs, after one pair to warm up."""
    differences = [clock_ms(work) - clock_ms(baseline) for _ in range(ROUNDS + 1)]
    return median_and_spread(differences[1:], 0)


def before_the_first_step(comfy: Comfy) -> Rows:
    """With a full-size adapter of two looks of rank 8, less the wait without any adapter."""
    model, clip = stopping_model(), comfy.LoadSBADemoModel()[1]
    if not CUDA:  # as ComfyUI computes on a CPU, which only emulates fp16
        model.model.manual_cast_dtype = torch.float32
        model.model.diffusion_model.time_embed.float()
    linears, words = linears_of(model.model.diffusion_model), ("ink", "neon")
    looks = [replace(random_look(linears, [8]), name=word, words=word) for word in words]
    path = comfy.base / "models" / "sba" / "two.safetensors"
    save_adapter(Adapter(tuple(looks)), path)
    yield ["Read a file of two looks", added_ms(partial(load_adapter, path))]

    terms = Controls().terms(load_adapter(path))
    packing = partial(Stack, terms[:1], linears, DEVICE, torch.float16)
    yield ["Pack one look in fp16", added_ms(packing)]

    load = partial(comfy.LoadSBAAdapter, model=model, clip=clip, adapter_name=path.name)
    plain = partial(to_first_step, comfy, model, clip)
    prompts, numbers = cycle(words), count(1)
    adapted, _, hearing = load()

    def call_another_look() -> None:
        to_first_step(comfy, adapted, hearing, next(prompts))

    def move_a_slider() -> None:
        moved, _, its_clip = load(basis_1=1 / next(numbers))
        to_first_step(comfy, moved, its_clip, words[0])

    yield ["A changed prompt that calls another look", added_ms(call_another_look, plain)]
    yield ["A moved slider", added_ms(move_a_slider, plain)]


def gate_plots(comfy: Comfy) -> Rows:
    model, clip, _ = comfy.LoadSBADemoModel()
    adapter = comfy.LoadSBAAdapter(model=model, adapter_name="demo_styles.safetensors")[1]
    inspect = partial(comfy.InspectSBAGates, model=model, clip=clip, adapter=adapter, prompt="ink")
    yield ["Inspect SBA Gates, on the demo model", added_ms(inspect)]


def cold_kernels() -> Rows:
    if not CUDA or REHEARSAL:
        return
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"TRITON_CACHE_DIR": empty}
        seconds = subprocess.check_output([sys.executable, "-c", COLD_KERNELS], env=environment)
    yield ["Build the kernels with a cold cache", f"{float(seconds) * 1000:.0f}"]


def mixes(comfy: Comfy) -> Rows:
    model = host_model(torch.float16 if CUDA else torch.float32)
    for rank in MIX_RANKS:
        yield [str(rank), *mix_times(comfy, model, rank)]


def mix_times(comfy: Comfy, model: Any, rank: int) -> list[str]:
    """From a new strength for one of two LoRAs to the next picture. One has convolutions."""
    linears, clip = linears_of(model.model.diffusion_model), comfy.LoadSBADemoModel()[1]
    folder = comfy.base / "models" / "loras"
    files = [write_lora(folder / f"{rank} {i}.safetensors", linears, rank, i == 1) for i in (0, 1)]
    loras = [read_tensors(file)[0] for file in files]
    text = [[torch.randn(1, 77, CONTEXT), {"pooled_output": torch.randn(1, POOLED)}]]
    (latent,) = comfy.EmptyLatentImage(width=SIDE, height=SIDE)
    numbers = count(1)

    def sample(patcher: Any, prompt: Any = text) -> None:
        comfy.KSampler(
            model=patcher, positive=prompt, negative=prompt, latent_image=latent, steps=STEPS
        )

    def merged() -> None:
        patcher, load = model, import_module("comfy.sd").load_lora_for_models
        for lora, strength in zip(loras, (1, 1 / next(numbers)), strict=True):
            patcher, _ = load(patcher, None, lora, strength, 0)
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
        both = made[0].clone_and_combine(made[1])
        sample(model.clone(), hooks.set_hooks_for_conditioning(text, both))

    (chain,) = comfy.SBAMixEntry(lora_name=files[0].name, end_percent=0.5)
    (chain,) = comfy.SBAMixEntry(lora_name=files[1].name, start_percent=0.5, loras=chain)
    mixed, _, adapter = comfy.MixLoRAsAsSBA(model=model, clip=clip, loras=chain)

    def slid() -> None:
        sample(comfy.ApplySBAAdapter(model=mixed, adapter=adapter, basis_2=1 / next(numbers))[0])

    times = []
    for work in (merged, keyframed, slid):  # Not in turns: each would pay for undoing the last.
        times.append(in_turns({"ms": partial(clock_ms, work)}, min(ROUNDS, 3))["ms"])
    return [*(f"{ms:.0f}" for ms in times), *(f"{ms / times[2]:.2f}" for ms in times[:2])]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        host = Comfy(Path(temporary))
        waits = [*before_the_first_step(host), *gate_plots(host), *cold_kernels()]
        print_table(["Wait", "ms"], waits)
        print(f"\nFrom a change in a mix to the next picture: {STEPS} steps at {SIDE} px")
        ratios = "Against merging", "Against hooks"
        print_table(["Rank", "Re-merged ms", "Hook LoRAs ms", "SBA ms", *ratios], mixes(host))
