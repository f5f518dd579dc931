"""SBA against LoRA on the demo model, through the real trainer: `python -m benchmarks.quality`.

Finished runs are kept under --out, so the command goes on where it stopped.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Adapter
from sba_core.controls import Controls, solo
from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.demo.host import DemoHost
from sba_core.formula import shares
from sba_core.gates.study import TIMESTEPS, logits_over, movement, z_grid
from sba_core.training.evaluation import acting, fixed_noise_loss
from sba_core.training.run import Job, train
from sba_core.training.settings import Settings

from .measuring import Silent, best_rate
from .quality_report import write_report
from .quality_tasks import SIDE, TASKS, write_task

COMMON = Settings(steps=200, batch_size=4, rank=4, resolution=SIDE, holdout=0, samples=0)
LORA: dict[str, Any] = {"bases": 1, "activation": "none"}
METHODS: dict[str, dict[str, Any]] = {
    "LoRA r": LORA,
    "LoRA 2r": LORA | {"rank": 8},
    "LoRA 4r": LORA | {"rank": 16},
    "SBA, the author's recipe": {"gate": "author", "gate_lr": 5},
    "SBA, default": {},
    "gate frozen": {"gate_lr": 0},
    "SiLU off": {"activation": "none"},
}
EXTENSIONS: dict[str, dict[str, Any]] = {  # These take the default's learning rate.
    "sparsity 0.01": {"sparsity": 0.01},
    "frequency gate": {"gate": "frequency"},
    "shared bases": {"shared_bases": True},
    "adaptive rank": {"adaptive_rank": True},
}
FIRST_RATE = 0.008
SEEDS = 3

host = cache(lambda: DemoHost(torch.device("cpu")))


def score(
    folder: Path, adapter: Adapter | None, controls: Controls | None = None, limit: int = 99
) -> float:
    encoded, denoiser = Cache(folder.parent / "cache", host()), host().denoiser(torch.float32)
    examples = encode_dataset(read_dataset(folder), encoded, SIDE, 0, Silent().progress).train
    chosen = examples[:: -(-len(examples) // limit)]
    return fixed_noise_loss(chosen, encoded, denoiser, acting(denoiser, adapter, controls))


def measure(folder: Path, method: str, lr: float, seed: int) -> dict[str, Any]:
    output = folder / "runs" / f"{method} {lr:g} {seed}.safetensors"
    record = output.with_suffix(".json")
    if record.exists():
        return json.loads(record.read_bytes())
    settings = replace(COMMON, lr=lr, seed=seed, **(METHODS | EXTENSIONS)[method])
    dataset, began = read_dataset(folder / "train"), time.process_time()
    adapter, _ = train(
        Job(host(), dataset, settings, output, folder / "cache", "overwrite"), Silent()
    )
    seconds = time.process_time() - began

    captions = sorted({picture.caption for picture in read_dataset(folder / "test").pictures})
    pooled = torch.stack([host().encode_text(caption)[1] for caption in captions])
    grid = z_grid(host().denoiser(torch.float32).embed_time(TIMESTEPS), pooled)
    result = {
        "lr": lr,
        "file": output.name,
        "loss": score(folder / "test", adapter),
        "seconds": seconds,
        "parameters": parameters(adapter),
        "movement": movement(adapter.gate, grid),
        "top share": float(shares(logits_over(adapter.gate, grid), "softmax").amax(-1).mean()),
    }
    if (folder / "others").exists():
        result["damage"] = score(folder / "others", adapter)
    if folder.name == "four_styles" and method in ("SBA, default", "sparsity 0.01"):
        result["distinct"] = distinctness(folder / "test", adapter)
    record.write_text(json.dumps(result), encoding="utf-8")
    return result


def parameters(adapter: Adapter) -> int:
    """All that the file holds. With one basis the gate is idle, and a LoRA has none."""
    if adapter.num_bases == 1:
        return sum(layer.down.numel() + layer.up.numel() for layer in adapter.layers.values())
    return sum(tensor.numel() for tensor in adapter.tensors())


def distinctness(folder: Path, adapter: Adapter) -> float:
    """Over the styles: the mean slider's loss, divided by the best slider's."""
    alone = [Controls(sliders=solo(k, adapter)) for k in range(adapter.num_bases)]
    losses = torch.tensor(
        [
            [score(style, adapter, c, 2) for c in alone]
            for style in folder.iterdir()
            if style.name != "cache"
        ]
    )
    return float((losses.mean(1) / losses.amin(1)).mean())


def tuned_rate(folder: Path, method: str) -> float:
    """By the first seed. It may be lucky at the edge of divergence, so the rest may overrule."""

    def mean_loss(lr: float, seeds: int = 1) -> float:
        return statistics.mean(measure(folder, method, lr, seed)["loss"] for seed in range(seeds))

    best = best_rate(mean_loss, FIRST_RATE)
    if mean_loss(best / 2) < mean_loss(best, SEEDS):
        return min(best, best / 2, key=lambda lr: mean_loss(lr, SEEDS))
    return best


def run_task(folder: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    write_task(folder.name, folder)
    rates = {method: tuned_rate(folder, method) for method in METHODS}
    rates |= dict.fromkeys(EXTENSIONS, rates["SBA, default"])
    runs = {m: [measure(folder, m, lr, seed) for seed in range(SEEDS)] for m, lr in rates.items()}
    base = {
        part.name: score(part, None)
        for part in (folder / "test", folder / "others")
        if part.exists()
    }
    return {"runs": runs, "base": base}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/quality"))
    parser.add_argument("--jobs", type=int, default=2, help="tasks to run at once, on a core each")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        results = pool.map(run_task, [args.out / task for task in TASKS])
        write_report(dict(zip(TASKS, results, strict=True)), args.out, host())
