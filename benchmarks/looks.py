"""What looks cost in ComfyUI where there are several: `python -m benchmarks.looks`."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sba_core.adapter import Adapter, linears_of
from sba_core.file_format import save_adapter
from scripts.in_process import Comfy

from .adapters import lora_tensors, random_look
from .measuring import CUDA, cpu_ms, hardware, median_and_spread, print_table, wall_ms
from .models import CONTEXT, REHEARSAL, host_model

SIDE, STEPS = (64, 1) if REHEARSAL else (1024, 25) if CUDA else (256, 3)
PAIRS = 1 if REHEARSAL else 7
Picture = Callable[[], object]


class Graph:
    """A UNet of SDXL's layout, with sixteen looks of rank 8 that are called by word0 to word15."""

    def __init__(self, comfy: Comfy) -> None:
        self.comfy = comfy
        self.model = host_model(torch.float16 if CUDA else torch.float32)
        linears = linears_of(self.model.model.diffusion_model)
        self.looks = [
            replace(random_look(linears, [8], seed=i), words=f"word{i}") for i in range(16)
        ]
        # The demo's text encoder, widened to SDXL's context.
        self.clip = comfy.LoadSBADemoModel()[1]
        encode = self.clip.cond_stage_model.encode_token_weights

        def widened(tokens: Any) -> tuple[torch.Tensor, torch.Tensor]:
            context, pooled = encode(tokens)
            return context.repeat(1, 5, CONTEXT // context.shape[2])[:, :77], pooled

        self.clip.cond_stage_model.encode_token_weights = widened

    def loaded(self, count: int) -> tuple[Any, Callable[[str], Any]]:
        """The model with the first looks, and a way to encode prompts for it."""
        name = f"{count} looks.safetensors"
        save_adapter(Adapter(tuple(self.looks[:count])), self.comfy.base / "models" / "sba" / name)
        model, _, clip = self.comfy.LoadSBAAdapter(
            model=self.model, clip=self.clip, adapter_name=name
        )
        return model, lambda text: self.comfy.CLIPTextEncode(clip=clip, text=text)[0]

    def picture(self, model: Any, positive: Any, negative: Any) -> Picture:
        (latent,) = self.comfy.EmptyLatentImage(width=SIDE, height=SIDE)
        inputs = {"positive": positive, "negative": negative, "latent_image": latent}
        return lambda: self.comfy.KSampler(model=model, steps=STEPS, **inputs)

    def in_half(self, conditioning: Any, half: int, hooks: Any = None) -> Any:
        mask = torch.zeros(1, SIDE, SIDE)
        mask.chunk(2, -1)[half].fill_(1)
        return self.comfy.ConditioningSetProperties(cond_NEW=conditioning, mask=mask, hooks=hooks)[
            0
        ]


def one_of_sixteen(graph: Graph) -> list[Picture]:
    pictures = []
    for count in (16, 1):
        model, encode = graph.loaded(count)
        pictures.append(graph.picture(model, encode("word0"), encode("")))
    return pictures


def two_regions(graph: Graph, hooked: bool) -> list[Picture]:
    """The other picture has a negative in each region too, so that both draw the same way.

    Without hooks it has no adapter at all, and so shows the least that those passes can cost.
    """
    model, encode = graph.loaded(2)
    create_hook = import_module("comfy.hooks").create_hook_lora
    ours, positive, negative = [], [], []
    for half in (0, 1):
        prompt = encode(f"word{half}")
        ours += graph.in_half(prompt, half)
        hooks = create_hook(lora_tensors(graph.looks[half]), 1, 0) if hooked else None
        positive += graph.in_half(prompt, half, hooks)
        negative += graph.in_half(encode(""), half, hooks)
    other = graph.picture(graph.model.clone(), positive, negative)
    return [graph.picture(model, ours, encode("")), other]


def rows(graph: Graph) -> Iterator[list[str]]:
    clock = wall_ms if CUDA else cpu_ms
    cases: dict[str, Callable[[Graph], list[Picture]]] = {
        "Sixteen looks with one called, against that look alone": one_of_sixteen,
        "Two looks in two regions, against hook LoRAs": partial(two_regions, hooked=True),
        "The same, against no adapter": partial(two_regions, hooked=False),
    }
    for name, case in cases.items():
        ours, other = case(graph)
        pairs = [(clock(ours), clock(other)) for _ in range(PAIRS + 1)][1:]
        times = [median_and_spread(column, 0) for column in zip(*pairs, strict=True)]
        yield [name, *times, median_and_spread([a / b for a, b in pairs], 2)]


if __name__ == "__main__":
    print(f"A whole picture: {STEPS} steps with CFG at {SIDE} px. {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Case", "SBA, ms", "The other, ms", "Ratio"], rows(Graph(Comfy(Path(folder)))))
