"""Nodes that make one adapter of several LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.sd
import folder_paths
from comfy_api.latest import io

from ..sba_core.adapter import Adapter, Window
from ..sba_core.lora.mixing import as_look
from ..sba_core.lora.reading import read_lora
from .bridge import folders, inputs, sdxl
from .bridge.applied import Applied
from .bridge.applying import put_on

CATEGORY = f"{inputs.CATEGORY}/LoRA"
EntriesSocket = io.Custom("SBA_LORAS")


@dataclass(frozen=True)
class Entry:
    lora_name: str
    strength: float = 1.0
    words: str = ""
    window: Window = Window()


def mixed(model: Any, clip: Any, entries: Sequence[Entry]) -> tuple[Any, Any, Adapter]:
    """The mix, and the model and CLIP with its host parts applied as ordinary LoRAs."""
    sdxl.check_family(model.model, model.get_model_object("model_sampling"), "A mix of LoRAs")
    resnets = sdxl.unet_of(model.model).num_res_blocks[0]
    looks = []
    for entry in entries:
        lora = read_lora(folders.find("loras", entry.lora_name), resnets)
        looks.append(as_look(lora, entry.strength, entry.words, entry.window))
    mix = Adapter(tuple(looks), name=" + ".join(entry.lora_name for entry in entries))
    sdxl.check_patcher(mix, model)
    for look in looks:
        if part := look.host_part:
            strengths = part.model_strength, part.clip_strength
            model, clip = comfy.sd.load_lora_for_models(model, clip, part.tensors, *strengths)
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
                inputs.number("fade", 0.2, 0, 1, "Width of the hand-over at start and end."),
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
        window = Window(start_percent, end_percent, fade)
        return io.NodeOutput((*loras, Entry(lora_name, strength, prompt.strip(), window)))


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
        return io.NodeOutput(*put_on(model, clip, Applied(mix, provisional=True)), mix)
