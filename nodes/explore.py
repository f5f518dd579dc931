"""Nodes that show what an adapter does."""

from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io

from ..sba_core.adapter import Adapter
from ..sba_core.controls import Controls, solo
from ..sba_core.gates.study import TIMESTEPS, movement, z_grid
from ..sba_core.report.drawing import sheet
from ..sba_core.report.gate_plots import gate_plots
from .bridge import inputs, pictures, sdxl
from .bridge.patching import Applied, with_adapter, without


class InspectSBAGates(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="InspectSBAGates",
            display_name="Inspect SBA Gates",
            category=inputs.CATEGORY,
            description="Plots each basis's share over the schedule, by block and by prompt.",
            inputs=[
                io.Model.Input("model", tooltip="The model that the adapter is for."),
                io.Clip.Input("clip", tooltip="Encodes the prompts."),
                inputs.adapter(),
                io.String.Input("prompt", multiline=True, tooltip="The prompt to inspect."),
                io.String.Input(
                    "other_prompt", multiline=True, tooltip="One to compare it with, or empty."
                ),
            ],
            outputs=[
                io.Image.Output(
                    "plots", display_name="plots", tooltip="One picture for each plot."
                ),
                io.String.Output(
                    "verdict", display_name="verdict", tooltip="How far the gate moves."
                ),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, clip: Any, adapter: Adapter, prompt: str, other_prompt: str = ""
    ) -> io.NodeOutput:
        sdxl.check_patcher(adapter, model)
        # With no other prompt, the empty one stands in: it is what guidance shows the gate.
        prompts = [prompt, other_prompt]
        pooled = torch.stack([sdxl.pooled_of(sdxl.encode(clip, text)) for text in prompts])
        grid = z_grid(sdxl.time_embedder(model)(TIMESTEPS), pooled)
        verdict = movement(adapter.gate, grid).verdict
        plots = gate_plots(adapter, grid, [text or "(empty)" for text in prompts])
        return io.NodeOutput(pictures.as_image(plots), verdict, ui={"sba_text": [verdict]})


class SBABasisSheet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        samplers = comfy.samplers.KSampler
        return io.Schema(
            node_id="SBABasisSheet",
            display_name="SBA Basis Sheet",
            category=inputs.CATEGORY,
            description="One seed as base, adapted, and each basis alone, on one labelled sheet.",
            inputs=[
                io.Model.Input("model", tooltip="The model, with or without this adapter on it."),
                inputs.adapter(),
                io.Conditioning.Input("positive", tooltip="The prompt."),
                io.Conditioning.Input("negative", tooltip="The negative prompt."),
                io.Latent.Input("latent", tooltip="Gives the size. Only its first is used."),
                io.Vae.Input("vae", tooltip="Decodes the pictures."),
                io.Int.Input(
                    "seed",
                    min=0,
                    max=2**53,
                    control_after_generate=True,
                    tooltip="For all pictures.",
                ),
                io.Int.Input("steps", default=20, min=1, max=1000, tooltip="For each picture."),
                inputs.number("cfg", 5, 0, 100, "Guidance."),
                io.Combo.Input(
                    "sampler_name", options=samplers.SAMPLERS, tooltip="As in KSampler."
                ),
                io.Combo.Input("scheduler", options=samplers.SCHEDULERS, tooltip="As in KSampler."),
                inputs.strength(),
            ],
            outputs=[
                io.Image.Output("sheet", display_name="sheet", tooltip="One labelled picture.")
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, adapter: Adapter, latent: Any, vae: Any, strength: float, **sampling: Any
    ) -> io.NodeOutput:
        base = without(model, adapter)
        # "adapted" keeps the settings of a Load or Apply node that has already put the adapter on.
        adapted = (
            model if base is not model else with_adapter(base, Applied(adapter, Controls(strength)))
        )
        alone = (Controls(strength, 1, solo(k, adapter)) for k in range(adapter.num_bases))
        models = [base, adapted, *(with_adapter(base, Applied(adapter, c)) for c in alone)]
        empty = torch.zeros_like(latent["samples"][:1])
        latents = [pictures.sample(m, latent=empty, **sampling) for m in models]
        cells = [pictures.from_image(vae.decode(sample)) for sample in latents]
        labels = ["base", "adapted", *(f"{label} alone" for label in adapter.labels)]
        return io.NodeOutput(pictures.as_image([sheet(cells, labels)]))
