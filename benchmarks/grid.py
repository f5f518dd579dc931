"""What a grid of saves costs beyond its pictures: `python -m benchmarks.grid`. In CPU seconds."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image
from skimage import data

from sba_core.adapter import Adapter, linears_of
from sba_core.file_format import save_adapter
from sba_core.report.comparison import Comparison
from sba_core.training.saves import save_path
from scripts.in_process import Comfy

from .adapters import random_look
from .measuring import hardware, in_turns, print_table
from .models import weightless_model

SAVES = 7
STRENGTHS = 0.5, 0.8, 1.1
PROMPTS = "a red heart in the meadow", ", ".join(f"tag {number}" for number in range(40))
SAMPLING = {"steps": 4, "cfg": 5.0, "seed": 0}


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def write_saves(model: Any, output: Path, rank: int) -> list[Path]:
    adapter = Adapter((random_look(linears_of(model.model.diffusion_model), [rank]),))
    files = [save_path(output, 1, step) for step in range(1, SAVES + 1)]
    for file in files:
        save_adapter(adapter, file)
    return files


def on_the_demo_model(comfy: Comfy) -> dict[str, float]:
    """The node, and the same pictures from Load SBA Adapter, KSampler and VAE Decode."""
    model, clip, vae = comfy.LoadSBADemoModel()
    (latent,) = comfy.EmptyLatentImage(width=96, height=64)
    folder = comfy.base / "models" / "sba"
    files = write_saves(model, folder / "demo.safetensors", rank=8)
    names = [str(file.relative_to(folder)) for file in files]

    def one_by_one() -> None:
        cases = [(names[0], 0.0), *product(names, STRENGTHS)]
        for (name, strength), prompt in product(cases, PROMPTS):
            loading = {"adapter_name": name, "strength": strength}
            adapted, _, heard = comfy.LoadSBAAdapter(model=model, clip=clip, **loading)
            (positive,) = comfy.CLIPTextEncode(clip=heard, text=prompt)
            (negative,) = comfy.CLIPTextEncode(clip=heard, text="")
            (samples,) = comfy.KSampler(
                model=adapted, positive=positive, negative=negative, latent_image=latent, **SAMPLING
            )
            comfy.VAEDecode(samples=samples, vae=vae)

    node = partial(
        comfy.CompareSBASaves, model=model, clip=clip, vae=vae, latent=latent,
        adapter_name=names[0], prompts="\n".join(PROMPTS), strengths=str(STRENGTHS)[1:-1],
        scheduler="normal", **SAMPLING,
    )  # fmt: skip
    return in_turns({"node": partial(seconds, node), "alone": partial(seconds, one_by_one)}, 2)


def at_full_size(folder: Path) -> float:
    """All but the sampling, for SDXL's rank 32 and pictures of 1024 px: files, layout and PNG."""
    files = write_saves(weightless_model(), folder / "full.safetensors", rank=32)
    photo = Image.fromarray(data.astronaut()).resize((1024, 1024))

    def work() -> None:
        comparison = Comparison(files, STRENGTHS, PROMPTS)
        comparison.remarks()
        comparison.draw(lambda *_: photo, lambda *_: None).save(BytesIO(), "PNG")

    return seconds(work)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        comfy = Comfy(Path(scratch))
        demo = on_the_demo_model(comfy)
        rows = [
            ["Compare SBA Saves on the demo model", f"{demo['node']:.1f}"],
            ["The same pictures, one by one", f"{demo['alone']:.1f}"],
            ["All but the sampling, at SDXL's size", f"{at_full_size(Path(scratch)):.1f}"],
        ]
    print_table([f"{SAVES} saves, {len(STRENGTHS)} strengths, {len(PROMPTS)} prompts", "s"], rows)


if __name__ == "__main__":
    main()
