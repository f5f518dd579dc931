"""What an adapter adds to a sampling step, beside its peer: `python -m benchmarks.sampling`.

In ComfyUI it is timed through the nodes and KSampler, against the host's bypass LoRA. In
Diffusers it is timed against unmerged PEFT.
"""

import argparse
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sba_core.adapter import Adapter, linears_of
from scripts.in_process import Comfy

from .adapters import random_look, save_both
from .laps import Clock, Laps, cpu_laps, fastest, mark_blocks, one_lap
from .measuring import CUDA, gpu_ms, hardware, median_and_spread, print_table, wall_ms
from .models import CONTEXT, DEVICE, POOLED, REHEARSAL, diffusers_unet, host_model

STEPS = 1 if REHEARSAL else 8 if CUDA else 2
TURNS = 1 if REHEARSAL or CUDA else 3  # of each contender, in a round
SIDE = 64 if REHEARSAL else 1024 if CUDA else 256


@dataclass(frozen=True)
class Case:
    name: str = "rank 8"
    ranks: tuple[int, ...] = (8,)
    targets: str = "attention"
    size: tuple[float, float] = (1, 1)  # times SIDE
    batch: int = 1
    dtype: torch.dtype = torch.float16 if CUDA else torch.float32
    stack: int = 1
    compiled: bool = False
    diffusers: bool = False


MAIN = Case()
WIDE = [
    replace(MAIN, name="three stacked", stack=3),
    *(replace(MAIN, name=f"rank {r}", ranks=(r,)) for r in (4, 32, 128)),
    replace(MAIN, name="mixed ranks", ranks=(4, 8, 16, 24, 64)),
    replace(MAIN, name="with feed-forward", targets="attention+feed_forward"),
    replace(MAIN, name=f"{SIDE // 2} px", size=(0.5, 0.5)),
    replace(MAIN, name=f"{SIDE * 3 // 2} px", size=(1.5, 1.5)),
    replace(MAIN, name="odd aspect", size=(0.65625, 1.46875)),
    replace(MAIN, name="batch 8" if CUDA else "batch 3", batch=8 if CUDA else 3),
    replace(MAIN, name="fp8 weights", dtype=torch.float8_e4m3fn),
    replace(MAIN, name="Diffusers, against PEFT", diffusers=True),
]
GPU_ONLY = [
    replace(MAIN, name="bf16", dtype=torch.bfloat16),
    replace(MAIN, name="TorchCompileModel", compiled=True),
]
REHEARSED = ("rank 8", "three stacked", "Diffusers, against PEFT")
Contenders = dict[str, Callable[[Clock], list[Laps]]]  # Each samples, and times every step.


def in_comfyui(comfy: Comfy, model: Any, case: Case) -> tuple[Contenders, int]:
    linears, files = linears_of(model.model.diffusion_model), comfy.base / "models"
    mark_blocks(model.model.diffusion_model)
    bypass, adapted, size = model.clone(), model, 0
    injections = []
    for i in range(case.stack):
        name = save_both(random_look(linears, case.ranks, case.targets, i), files, str(i))
        size += (files / "sba" / name).stat().st_size
        adapted, *_ = comfy.LoadSBAAdapter(model=adapted, adapter_name=name, strength=0.8)
        lora = load_file(files / "loras" / name)
        one, _ = import_module("comfy.sd").load_bypass_lora_for_models(model, None, lora, 0.8, 0)
        injections += one.injections["bypass_lora"]
    # Of chained bypass nodes only the last acts, so stack them by hand, and undo them in reverse.
    stacked = import_module("comfy.patcher_extension").PatcherInjection(
        lambda patcher: [injection.inject(patcher) for injection in injections],
        lambda patcher: [injection.eject(patcher) for injection in reversed(injections)],
    )
    bypass.set_injections("bypass_lora", [stacked])
    models = {"base": model.clone(), "peer": bypass, "sba": adapted}
    if case.compiled:
        models = {name: comfy.TorchCompileModel(model=m)[0] for name, m in models.items()}

    width, height = (round(SIDE * part) for part in case.size)
    (latent,) = comfy.EmptyLatentImage(width=width, height=height, batch_size=case.batch)
    prompts = {
        name: [[torch.randn(1, 77, CONTEXT), {"pooled_output": torch.randn(1, POOLED)}]]
        for name in ("positive", "negative")
    }

    def sample(patcher: Any, clock: Clock) -> list[Laps]:
        times = []

        def timed(apply_model: Any, call: dict[str, Any]) -> Any:
            output = []
            inputs = call["input"], call["timestep"]
            times.append(clock(lambda: output.append(apply_model(*inputs, **call["c"]))))
            return output[0]

        patcher.set_model_unet_function_wrapper(timed)
        comfy.KSampler(model=patcher, latent_image=latent, steps=STEPS, **prompts)
        return times

    return {name: partial(sample, patcher) for name, patcher in models.items()}, size


def in_diffusers(case: Case) -> tuple[Contenders, int]:
    from peft import LoraConfig

    from sba_core.integrations.diffusers import attach
    from sba_core.integrations.diffusers_unet import unet_linears

    from .peft_peer import TARGETS

    unets = {name: diffusers_unet(case.dtype) for name in ("base", "peer", "sba")}
    for unet in unets.values():
        mark_blocks(unet)
    unets["peer"].add_adapter(LoraConfig(r=case.ranks[0], target_modules=TARGETS))
    adapter = Adapter((random_look(unet_linears(unets["sba"]), case.ranks),))
    attach(unets["sba"], adapter, 0.8)
    draw = partial(torch.randn, device=DEVICE, dtype=case.dtype)
    x, context = draw(2, 4, SIDE // 8, SIDE // 8), draw(2, 77, CONTEXT)
    # Under a pipeline, the gate reads the positive prompt on both rows.
    added = {"text_embeds": draw(1, POOLED).repeat(2, 1), "time_ids": draw(2, 6)}

    @torch.no_grad()
    def sample(unet: Any, clock: Clock) -> list[Laps]:
        return [clock(lambda: unet(x, 500, context, added_cond_kwargs=added)) for _ in range(STEPS)]

    size = sum(tensor.nbytes for tensor in adapter.tensors())
    return {name: partial(sample, unet) for name, unet in unets.items()}, size


def added(contenders: Contenders, clock: Clock, rounds: int) -> list[str]:
    """The contenders take turns. Each round's added times are against that round's base."""
    base, peer, sba = [], [], []
    for _ in range(rounds):
        steps: dict[str, list[Laps]] = {name: [] for name in contenders}
        for _ in range(TURNS):
            for name, run in contenders.items():
                steps[name] += run(clock)
        base.append(fastest(steps["base"]))
        peer.append(fastest(steps["peer"]) - base[-1])
        sba.append(fastest(steps["sba"]) - base[-1])
    ratio = statistics.median(sba) / (statistics.median(peer) or math.nan)
    spreads = [median_and_spread(times) for times in (peer, sba)]
    return [f"{statistics.median(base):.0f}", *spreads, f"{ratio:.2f}"]


def peak_mb(run: Callable[[Clock], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    run(one_lap(wall_ms))
    return torch.cuda.max_memory_allocated() / 1e6


def rows(cases: list[Case], rounds: int, scratch: Path) -> Iterator[list[str]]:
    comfy, model_in = Comfy(scratch), cache(host_model)
    for case in cases:
        contenders, size = (
            in_diffusers(case) if case.diffusers else in_comfyui(comfy, model_in(case.dtype), case)
        )
        row = [case.name, *added(contenders, one_lap(wall_ms) if CUDA else cpu_laps, rounds)]
        if CUDA:
            row += added(contenders, one_lap(gpu_ms), 1)
            extra = peak_mb(contenders["sba"]) - peak_mb(contenders["base"])
            row.append(f"{extra:.0f} of {2 * size / 1e6 + 100:.0f}")
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="other ranks, sizes and formats too")
    parser.add_argument("--rounds", type=int, default=1 if REHEARSAL else 7 if CUDA else 5)
    args = parser.parse_args()
    header = ["Case", "Base ms", "Peer adds", "SBA adds", "Ratio"]
    header += ["Base GPU ms", "Peer adds", "SBA adds", "Ratio", "Extra MB"] if CUDA else []
    chosen = [MAIN, *(WIDE + (GPU_ONLY if CUDA else []) if args.wide else [])]
    if REHEARSAL:
        chosen = [case for case in chosen if case.name in REHEARSED]
    print(f"One step with CFG at {SIDE} px. {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, rows(chosen, args.rounds, Path(folder)))
