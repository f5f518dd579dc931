"""Nodes that make one adapter of several LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.sd
import folder_paths
from comfy_api.latest import io

from ..sba_core.lora.cues import Cue, with_cues
from ..sba_core.lora.mixing import Mix, mix_loras
from ..sba_core.lora.reading import read_lora
from .bridge import folders, inputs, sdxl
from .bridge.patching import Applied, with_adapter

CATEGORY = f"{inputs.CATEGORY}/LoRA"
EntriesSocket = io.Custom("SBA_LORAS")


@dataclass(frozen=True)
class Entry:
    lora_name: str
    strength: float = 1.0
    cue: Cue = field(default_factory=Cue)


def mixed(model: Any, clip: Any, entries: Sequence[Entry]) -> tuple[Any, Any, Mix]:
    """The mix, and the model and CLIP with its remainders applied as ordinary LoRAs."""
    sampling = model.get_model_object("model_sampling")
    sdxl.check_family(model.model, sampling, "A mix of LoRAs")
    resnets = sdxl.unet_of(model.model).num_res_blocks[0]
    loras = [read_lora(folders.find("loras", entry.lora_name), resnets) for entry in entries]
    mix = mix_loras(loras, [entry.strength for entry in entries])
    sdxl.check_fit(mix, model.model, sampling)
    for _, remainder in mix.remainders:
        model, clip = comfy.sd.load_lora_for_models(model, clip, remainder, 1.0, 1.0)
    return model, clip, mix


class SBAMixEntry(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        loras = folder_paths.get_filename_list("loras")
        return io.Schema(
            node_id="SBAMixEntry",
            display_name="LoRA for SBA Mix",
            category=CATEGORY,
            description="One LoRA of a mix, and when it acts. Chain up to 16.",
            inputs=[
                io.Combo.Input("lora_name", loras, tooltip="A plain SDXL LoRA in models/loras."),
                inputs.number("strength", 1, -100, 100, "As in Load LoRA. Its slider scales this."),
                *inputs.schedule("the LoRA"),
                inputs.number(
                    "fade", Cue.fade, 0.02, 1, "Width of the hand-over at start and end."
                ),
                io.String.Input("prompt", tooltip="Words that call it up. Empty: it is always on."),
                EntriesSocket.Input("loras", optional=True, tooltip="The LoRAs before this one."),
            ],
            outputs=[EntriesSocket.Output("chain", display_name="loras")],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str, **_: Any) -> object:
        return str(folders.stamp(folders.find("loras", lora_name)))

    @classmethod
    def execute(
        cls, lora_name: str, strength: float, start_percent: float, end_percent: float,
        fade: float, prompt: str, loras: Sequence[Entry] = (),
    ) -> io.NodeOutput:  # fmt: skip
        cue = Cue(start_percent, end_percent, fade, prompt.strip())
        return io.NodeOutput((*loras, Entry(lora_name, strength, cue)))


class MixLoRAsAsSBA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MixLoRAsAsSBA",
            display_name="Mix LoRAs as SBA",
            category=CATEGORY,
            description="Makes one adapter of LoRAs, with a slider for each and no merging.",
            inputs=[
                io.Model.Input("model", tooltip="An SDXL model."),
                io.Clip.Input("clip", tooltip="Takes the LoRAs' text encoder parts."),
                EntriesSocket.Input("loras", tooltip="From LoRA for SBA Mix."),
            ],
            outputs=[
                io.Model.Output(
                    tooltip="With the mix. Apply SBA Adapter then takes over its sliders."
                ),
                io.Clip.Output(tooltip="With the LoRAs' text encoder parts."),
                inputs.AdapterSocket.Output(tooltip="For the Apply, Inspect and Save nodes."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, clip: Any, loras: Sequence[Entry]) -> io.NodeOutput:
        model, clip, mix = mixed(model, clip, loras)
        cues = [entry.cue for entry in loras]
        mix, misses = with_cues(
            mix,
            cues,
            sdxl.time_embedder(model),
            lambda text: sdxl.pooled_of(sdxl.encode(clip, text)),
        )
        lines = [
            f"{label}: "
            + (
                f"the gate misses its cue by {miss:.3f}."
                if cue.timed or cue.prompt
                else "always on."
            )
            for label, cue, miss in zip(mix.labels, cues, misses, strict=True)
        ]
        lines += [
            f"{label}: {len(tensors)} tensors act as an ordinary LoRA, and follow no slider."
            for label, tensors in mix.remainders
        ]
        if any(cue.prompt for cue in cues):
            lines.append(
                "Guidance exaggerates a LoRA that only the positive prompt calls. For its usual "
                "strength, connect that prompt to gate_prompt on Apply SBA Adapter."
            )
        adapted = with_adapter(model, Applied(mix, provisional=True))
        return io.NodeOutput(adapted, clip, mix, ui={"sba_text": lines})
