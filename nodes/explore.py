"""Nodes that show what an adapter does."""

from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io

from ..sba_core.adapter import Adapter
from ..sba_core.controls import Controls, alone
from ..sba_core.gates.study import TIMESTEPS, z_grid
from ..sba_core.report.drawing import sheet
from ..sba_core.report.gate_plots import gate_plots, verdict
from .bridge import inputs, pictures, results, sdxl
from .bridge.applied import Applied
from .bridge.applying import put_on, taken_off
from .bridge.hearing import first_prompt
from .bridge.patching import settings_on


class InspectSBAGates(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="InspectSBAGates",
            display_name="Inspect SBA Gates",
            category=inputs.CATEGORY,
            description="Plots which looks two prompts call, and which bases act at each step.",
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
                    "verdict",
                    display_name="verdict",
                    tooltip="What the plots show, in words.",
                ),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, clip: Any, adapter: Adapter, prompt: str, other_prompt: str = ""
    ) -> io.NodeOutput:
        sdxl.check_patcher(adapter, model)
        prompts = [prompt, other_prompt]
        pooled = torch.stack([sdxl.pooled_of(sdxl.encode(clip, text)) for text in prompts])
        grid = z_grid(sdxl.time_embedder(model)(TIMESTEPS), pooled)
        plots = pictures.as_image(gate_plots(adapter, grid, prompts))
        said = verdict(adapter, grid, prompts)
        return io.NodeOutput(plots, said, ui=results.text(said.splitlines()))


class SBABasisSheet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        samplers = comfy.samplers.KSampler
        return io.Schema(
            node_id="SBABasisSheet",
            display_name="SBA Basis Sheet",
            category=inputs.CATEGORY,
            description="One seed as base, adapted, and with each slider alone, on one sheet.",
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
                inputs.number("cfg", 5, 0, 100, "As in KSampler."),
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
        base = taken_off(model, adapter)
        # "adapted" keeps the settings of a Load or Apply node that has already put the adapter on.
        if not settings_on(model, adapter):
            model, _ = put_on(base, None, Applied(adapter, Controls(strength)))
        label = _adapted_label(settings_on(model, adapter)[-1], sampling["positive"])
        cases = [("base", base), (label, model)]
        for k, name in enumerate(adapter.slider_names):
            only, _ = put_on(base, None, Applied(adapter, alone(adapter, k, strength=strength)))
            cases.append((f"{name} alone", only))

        empty = torch.zeros_like(latent["samples"][:1])
        latents = [pictures.sample(patcher, latent=empty, **sampling) for _, patcher in cases]
        cells = [pictures.from_image(vae.decode(sample)) for sample in latents]
        return io.NodeOutput(pictures.as_image([sheet(cells, [label for label, _ in cases])]))


def _adapted_label(applied: Applied, positive: Any) -> str:
    """With several looks, it names those that the prompt calls."""
    adapter = applied.adapter
    if len(adapter.looks) == 1 or len(positive) > 1 or applied.silent:
        return "adapted"
    called = applied.called(first_prompt(positive, [applied.ear]).text)
    terms = zip(applied.controls.terms(adapter), called, strict=True)
    names = [term.look.name for term, is_called in terms if term.may_act(is_called)]
    return f"adapted: {' + '.join(names) or 'no look called'}"
