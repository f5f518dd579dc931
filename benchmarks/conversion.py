"""What mixing, importing and exporting cost and lose: `python -m benchmarks.conversion`."""

import argparse
import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from sba_core.adapter import linears_of
from sba_core.cli.main import main
from scripts.in_process import Comfy

from .first_step import clock_ms, stopping_model, to_first_step, write_lora
from .measuring import hardware, print_table

LORAS = (32, False), (16, False), (64, False), (8, False), (24, True)  # rank, and convolutions
PROMPTS = "a red heart in the meadow", "a blue star in the desert"
MB = 2**20

Rows = Iterator[list[object]]


def cost_of(work: Callable[[], object]) -> list[object]:
    """Seconds, and the most RAM that it adds to this process in MB."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds = clock_ms(work) / 1000
    done.set()
    sizes.append(process.memory_info().rss)
    return [f"{seconds:.1f}", (max(sizes) - sizes[0]) // MB]


def apart(measure: Callable[..., list[object]], *arguments: object) -> list[object]:
    """In a process of its own, where no earlier work has left freed RAM to use again."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def five_loras(base: Path, names: list[str], as_mix: bool) -> list[object]:
    comfy = Comfy(base)
    plain = stopping_model(), comfy.LoadSBADemoModel()[1]
    to_first_step(comfy, *plain)

    def mix() -> None:
        chain = ()
        for name in names:
            (chain,) = comfy.SBAMixEntry(lora_name=name, strength=0.8, loras=chain)
        model, clip, _ = comfy.MixLoRAsAsSBA(model=plain[0], clip=plain[1], loras=chain)
        to_first_step(comfy, model, clip)

    def load() -> None:
        model, clip = plain
        for name in names:
            model, clip = comfy.LoraLoader(
                model=model, clip=clip, lora_name=name, strength_model=0.8
            )
        to_first_step(comfy, model, clip)

    return cost_of(mix if as_mix else load)


def command(*arguments: object) -> list[object]:
    with redirect_stdout(io.StringIO()):
        return cost_of(partial(main, list(map(str, arguments))))


def full_size(comfy: Comfy) -> Rows:
    linears = linears_of(stopping_model().model.diffusion_model)
    folder = comfy.base / "models" / "loras"
    files = []
    for i, (rank, convolutions) in enumerate(LORAS):
        files.append(write_lora(folder / f"{i}.safetensors", linears, rank, convolutions))
    names = [file.name for file in files]
    size = sum(file.stat().st_size for file in files) // MB
    mix, again = folder / "mix.safetensors", folder / "again.safetensors"
    yield ["`sba import-lora`", size, *apart(command, "import-lora", *files, "--output", mix)]
    both = size + files[0].stat().st_size // MB
    combining = apart(command, "combine", mix, files[0], "--output", again)
    yield ["`sba combine` of that and a LoRA", both, *combining]
    yield ["A mix, to the first step", size, *apart(five_loras, comfy.base, names, True)]
    yield ["Five Load LoRA nodes, likewise", size, *apart(five_loras, comfy.base, names, False)]


def exports(comfy: Comfy, name: str) -> Rows:
    """Each look of an adapter for the demo model, and what its LoRA misses."""
    model, clip, _ = comfy.LoadSBADemoModel()
    adapter = comfy.LoadSBAAdapter(model=model, adapter_name=name)[1]
    (latent,) = comfy.EmptyLatentImage(width=192, height=192)
    export = partial(comfy.ExportSBAAsLoRA, model=model, clip=clip, adapter=adapter, latent=latent)
    for look in adapter.looks:
        prompts = "\n".join(f"{prompt}, {look.words}" for prompt in PROMPTS)
        yield [look.name, *(_lost(export, prompts=prompts, cfg=cfg) for cfg in (1.0, 5.0))]


def _lost(export: Callable[..., Any], **values: Any) -> str:
    outputs = []
    try:
        ms = clock_ms(lambda: outputs.extend(export(overwrite=True, **values)))
    except ValueError as refusal:
        return str(refusal).partition(". ")[0]
    return f"{outputs[0]:.0%} in {ms / 1000:.0f} s"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        host = Comfy(Path(temporary))
        print_table(["Five LoRAs", "Input, MB", "Seconds", "Peak RAM added, MB"], full_size(host))
        lost = exports(host, "demo_looks.safetensors")
        print_table(["Export", "Lost at CFG 1", "Lost at CFG 5"], lost)
