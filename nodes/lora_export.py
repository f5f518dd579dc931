"""Exports an adapter's looks as the LoRAs that come closest to them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..sba_core.adapter import Adapter
from ..sba_core.controls import Controls
from ..sba_core.errors import SBAError
from ..sba_core.log import log
from ..sba_core.lora.export import MAX_CFG, export, plan
from ..sba_core.lora.mixing import remainder_notes
from ..sba_core.training.host import SDXL_GUIDANCE
from .bridge import exporting, folders, inputs, results, sdxl
from .bridge.applied import Applied
from .bridge.applying import taken_off
from .bridge.patching import settings_on
from .lora_mix import CATEGORY


class ExportSBAAsLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        cfg = "The CFG that you sample at. The LoRA is fitted and measured at it."
        return io.Schema(
            node_id="ExportSBAAsLoRA",
            display_name="Export SBA as LoRA",
            category=CATEGORY,
            description="Writes a LoRA for each look that these prompts call, as you have set it.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="From Load or Apply, whose sliders are taken."),
                io.Clip.Input("clip", tooltip="Encodes the prompts."),
                inputs.adapter(),
                io.Latent.Input("latent", tooltip="Gives the size of picture to fit on."),
                io.String.Input(
                    "prompts", multiline=True, tooltip="One on each line, with the looks' words."
                ),
                inputs.output_name("my_lora", "loras"),
                inputs.overwrite(),
                *inputs.controls(scheduled=False),
                inputs.number("cfg", SDXL_GUIDANCE, 0, MAX_CFG, cfg, optional=True),
                io.String.Input(
                    "negative", default="", optional=True, tooltip="Your negative prompt."
                ),
            ],
            outputs=[
                io.Float.Output(
                    "lost",
                    display_name="lost",
                    tooltip="The largest share of a look's effect that its LoRA misses.",
                )
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> object:
        return exporting.fingerprint(name)

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any,
        adapter: Adapter,
        latent: Any,
        prompts: str,
        name: str,
        overwrite: bool,
        cfg: float = SDXL_GUIDANCE,
        negative: str = "",
        **values: Any,
    ) -> io.NodeOutput:
        if not 0 <= cfg <= MAX_CFG:
            raise SBAError(f"cfg is {cfg}, not 0 to {MAX_CFG}.")
        sdxl.check_patcher(adapter, model)
        seen = _settings_of(model, adapter)
        controls = _overridden(seen.controls, inputs.read_controls(values))
        lines = [line for line in prompts.splitlines() if line.strip()]
        planned = plan(adapter, controls, lines, folders.output_path("loras", name), seen.window)

        in_the_way = {} if overwrite else exporting.namesakes(planned.files)
        free = {path: target for path, target in planned.files.items() if path not in in_the_way}
        report = [_not_saved(path) for path in in_the_way]  # An error would stop the sampler too.
        lost = ExecutionBlocker(None)
        if free:
            sampler = exporting.sampler(taken_off(model, adapter), clip, latent, negative, cfg)
            outcome = export(replace(planned, files=free), sampler)
            report += outcome.lines + remainder_notes(adapter)
            lost = outcome.lost
        exporting.remember(name, [*free, *in_the_way.values()])
        return io.NodeOutput(lost, ui=results.text(report))


def _not_saved(path: Path) -> str:
    refusal = (
        f"Not saved: a LoRA named {path.name} exists already. "
        "Choose another name, or turn on overwrite."
    )
    log.warning(refusal)
    return refusal


def _settings_of(model: Any, adapter: Adapter) -> Applied:
    """Those of the node that put the adapter on the model, or else the defaults."""
    found = settings_on(model, adapter)
    if len(found) > 1:
        raise SBAError(
            f"{adapter.name} is on this model {len(found)} times, each with its own sliders. "
            "Give Export the model from the first of those nodes, or from before them."
        )
    return found[0] if found else Applied(adapter)


def _overridden(seen: Controls, own: Controls) -> Controls:
    """Each of Export's own widgets that has been moved takes the place of the model's value."""
    sliders = [*seen.sliders, *[1.0] * len(own.sliders)]
    for k, value in enumerate(own.sliders):
        if value != 1:
            sliders[k] = value
    return replace(
        seen,
        strength=seen.strength if own.strength == 1 else own.strength,
        gate_override=own.gate_override or seen.gate_override,
        sliders=sliders,
        block_weights=own.block_weights or seen.block_weights,
        gate_prompt=own.gate_prompt or seen.gate_prompt,
        always_on=own.always_on or seen.always_on,
    )
