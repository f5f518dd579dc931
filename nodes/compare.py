"""The node that draws an adapter's saves side by side."""

from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io
from PIL import Image

from ..sba_core.adapter import Adapter
from ..sba_core.controls import Controls
from ..sba_core.data.files import stamp
from ..sba_core.errors import SBAError
from ..sba_core.report.comparison import Comparison, with_saves
from .bridge import folders, inputs, pictures, results, sdxl
from .bridge.applied import Applied
from .bridge.applying import put_on, taken_off
from .bridge.patching import applied_on
from .dataset import CATEGORY


class CompareSBASaves(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        samplers = comfy.samplers.KSampler
        prompts = "One prompt on each line, with the trigger word."
        return io.Schema(
            node_id="CompareSBASaves",
            display_name="Compare SBA Saves",
            category=CATEGORY,
            description="Draws an adapter and its saves on one seed, to pick the best from.",
            inputs=[
                io.Model.Input("model", tooltip="The model that the adapter is for."),
                io.Clip.Input("clip", tooltip="Encodes the prompts."),
                io.Vae.Input("vae", tooltip="Decodes the pictures."),
                io.Latent.Input("latent", tooltip="Gives the size. Only its first is used."),
                inputs.adapter_name(),
                io.String.Input("prompts", multiline=True, tooltip=prompts),
                io.String.Input("negative", multiline=True, tooltip="The negative prompt."),
                io.String.Input("strengths", default="1", tooltip="One or more, such as 0.6, 1."),
                io.Int.Input(
                    "seed", min=0, max=2**53, control_after_generate=False, tooltip="For all."
                ),
                io.Int.Input("steps", default=20, min=1, max=1000, tooltip="For each picture."),
                inputs.number("cfg", 5, 0, 100, "As in KSampler."),
                io.Combo.Input("sampler_name", samplers.SAMPLERS, tooltip="As in KSampler."),
                io.Combo.Input("scheduler", samplers.SCHEDULERS, tooltip="As in KSampler."),
            ],
            outputs=[io.Image.Output("grid", display_name="grid", tooltip="One labelled picture.")],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str, **_: Any) -> object:
        return [stamp(file) for file in with_saves(folders.find("sba", adapter_name))]

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, latent: Any, adapter_name: str, prompts: str,
        negative: str, strengths: str, **sampling: Any,
    ) -> io.NodeOutput:  # fmt: skip
        if not 0 <= sampling["cfg"] <= 100:
            raise SBAError(f"cfg is {sampling['cfg']}, not 0 to 100.")
        files = with_saves(folders.find("sba", adapter_name))
        lines = [line.strip() for line in prompts.splitlines() if line.strip()]
        comparison = Comparison(files, _numbers(strengths), lines, negative)
        for outline in comparison.outlines:
            sdxl.check_patcher(outline, model)
        names = {outline.name for outline in comparison.outlines}
        for applied in applied_on(model):
            if applied.adapter.name in names:  # It would act in every picture.
                model = taken_off(model, applied.adapter)
        remarks = comparison.remarks()
        if len(files) == 1:
            remarks.append(f"{files[0].name} has no saves beside it.")
        empty = torch.zeros_like(latent["samples"][:1])

        def draw(adapter: Adapter | None, strength: float, prompt: str) -> Image.Image:
            patcher, encoder = model, clip
            if adapter:
                patcher, encoder = put_on(model, clip, Applied(adapter, Controls(strength)))
            conditionings = sdxl.encode(encoder, prompt), sdxl.encode(encoder, negative)
            samples = pictures.sample(patcher, *conditionings, empty, **sampling)
            return pictures.from_image(vae.decode(samples))

        def count(done: int, total: int) -> None:
            results.text([f"Picture {done} of {total}", *remarks])

        page = comparison.draw(draw, count)
        shown = results.text([f"{comparison.cells} pictures", *remarks])
        return io.NodeOutput(pictures.as_image([page]), ui=shown)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise SBAError(f"strengths is {text[:40]!r}. It takes numbers, such as 0.6, 1.") from None
