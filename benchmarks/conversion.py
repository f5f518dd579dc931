"""How true mixes and exports are, on the demo model: `python -m benchmarks.conversion`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sba_core.controls import solo
from scripts.in_process import Comfy

from .measuring import print_table

PROMPT, LORA = "a red heart in the meadow", "sba_demo_ink.safetensors"


def guidance(comfy: Comfy, model: Any, clip: Any, latent: Any) -> Iterator[list[object]]:
    """How far a prompt-called LoRA moves the picture, as a multiple of how far Load LoRA does."""
    (entry,) = comfy.SBAMixEntry(lora_name=LORA, prompt="ink")
    mixed, _, adapter = comfy.MixLoRAsAsSBA(model=model, clip=clip, loras=entry)
    positive, negative = (
        comfy.CLIPTextEncode(clip=clip, text=t)[0] for t in (f"{PROMPT}, ink", "")
    )
    (steady,) = comfy.ApplySBAAdapter(model=mixed, adapter=adapter, gate_prompt=positive)
    (merged,) = comfy.LoraLoaderModelOnly(model=model, lora_name=LORA)
    for cfg in (1, 3, 7):
        sampling = {"positive": positive, "negative": negative, "latent_image": latent, "cfg": cfg}
        base, usual, *ours = (
            comfy.KSampler(model=m, **sampling)[0]["samples"]
            for m in (model, merged, mixed, steady)
        )
        yield [cfg, *(f"{(x - base).norm() / (usual - base).norm():.2f}" for x in ours)]


def exports(comfy: Comfy, model: Any, clip: Any, latent: Any) -> Iterator[list[object]]:
    _, adapter = comfy.LoadSBAAdapter(model=model, adapter_name="demo_styles.safetensors")
    shared = {"model": model, "clip": clip, "adapter": adapter, "latent": latent, "overwrite": True}
    for k, label in enumerate(adapter.labels):
        sliders = {f"basis_{j + 1}": w for j, w in enumerate(solo(k, adapter))}
        (lost,) = comfy.ExportSBAAsLoRA(prompts=PROMPT, **shared, **sliders)
        yield [f"{label} alone", f"{lost:.0%}"]
    both = f"{PROMPT}, ink\n{PROMPT}, neon"
    yield ["ink and neon, by prompt", f"{comfy.ExportSBAAsLoRA(prompts=both, **shared)[0]:.0%}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        host = Comfy(Path(folder))
        inputs = host, *host.LoadSBADemoModel()[:2], *host.EmptyLatentImage(width=192, height=192)
        print_table(["CFG", "Called by prompt", "With gate_prompt"], guidance(*inputs))
        print_table(["Export of the demo adapter", "Effect lost"], exports(*inputs))
