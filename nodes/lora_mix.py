"""Nodes that make one adapter of several LoRAs and adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from comfy_api.latest import io

from ..sba_core.adapter import MAX_LOOKS, Window
from ..sba_core.errors import SBAError
from ..sba_core.lora.mixing import MAX_STRENGTH, Source, Tuning, combine, order_notes
from .bridge import folders, inputs
from .bridge.applied import Applied
from .bridge.applying import put_on
from .bridge.sources import read_source

CATEGORY = f"{inputs.CATEGORY}/LoRA"
EntriesSocket = io.Custom("SBA_LORAS")

# The host drops a node's result before it runs the node again. This keeps each mix's files for
# as long as the checkpoint stays, so that changing an entry's words or strength reads nothing.
_last_read: WeakKeyDictionary[Any, dict[str | None, list[Source]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Entry:
    """One file of a mix."""

    folder: str  # `loras` or `sba`
    name: str
    tuning: Tuning


def _entry_inputs(words_tooltip: str) -> list[Any]:
    strength = "As in Load LoRA. The sliders on Apply SBA Adapter multiply it."
    text = "Strength in the text encoders, times strength. 0 leaves that part out."
    return [
        inputs.number("strength", 1, -MAX_STRENGTH, MAX_STRENGTH, strength),
        *inputs.schedule("it"),
        inputs.number("fade", 0.2, 0, 1, "Length of the fade: half before start, half after end."),
        io.String.Input("prompt", tooltip=words_tooltip),
        EntriesSocket.Input("loras", optional=True, tooltip="The entries before this one."),
        inputs.number("text_strength", 1, -MAX_STRENGTH, MAX_STRENGTH, text, optional=True),
    ]


def _chained(
    folder: str,
    name: str,
    strength: float,
    start_percent: float,
    end_percent: float,
    fade: float,
    prompt: str,
    loras: Sequence[Entry] = (),
    text_strength: float = 1.0,
) -> io.NodeOutput:
    if len(loras) >= MAX_LOOKS:
        raise SBAError(f"A mix takes {MAX_LOOKS} entries at most, and {name} is one too many.")
    window = Window(start_percent, end_percent, fade)
    tuning = Tuning(strength, text_strength, prompt.strip(), window)
    return io.NodeOutput((*loras, Entry(folder, name, tuning)))


class SBAMixEntry(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = folders.lora_names()
        return io.Schema(
            node_id="SBAMixEntry",
            display_name="LoRA for SBA Mix",
            category=CATEGORY,
            description="One LoRA of a mix, and when it acts. Chain up to 16.",
            inputs=[
                io.Combo.Input("lora_name", names, tooltip="An SDXL LoRA in models/loras."),
                *_entry_inputs("Words that call it, between commas. Empty: it always acts."),
            ],
            outputs=[EntriesSocket.Output("chain", display_name="loras")],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str, **_: Any) -> object:
        return str(folders.stamp(folders.find_lora(lora_name)))

    @classmethod
    def execute(cls, lora_name: str, **values: Any) -> io.NodeOutput:
        return _chained("loras", lora_name, **values)


class SBAMixAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        words = "Words that call its looks, in place of their own. A lone - makes them always act."
        return io.Schema(
            node_id="SBAMixAdapter",
            display_name="Adapter for SBA Mix",
            category=CATEGORY,
            description="Adds an adapter's looks to a mix.",
            inputs=[inputs.adapter_name(), *_entry_inputs(words)],
            outputs=[EntriesSocket.Output("chain", display_name="loras")],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str, **_: Any) -> object:
        return str(folders.stamp(folders.find("sba", adapter_name)))

    @classmethod
    def execute(cls, adapter_name: str, **values: Any) -> io.NodeOutput:
        return _chained("sba", adapter_name, **values)


class MixLoRAsAsSBA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MixLoRAsAsSBA",
            display_name="Mix LoRAs as SBA",
            category=CATEGORY,
            description="Makes one adapter of LoRAs and adapters, with a slider for each look.",
            inputs=[
                io.Model.Input("model", tooltip="An SDXL model."),
                io.Clip.Input("clip", tooltip="Pass CLIP through, as with Load LoRA."),
                EntriesSocket.Input("loras", tooltip="From LoRA or Adapter for SBA Mix."),
            ],
            outputs=[
                io.Model.Output(tooltip="With the mix. Apply SBA Adapter takes over its sliders."),
                io.Clip.Output(tooltip="For CLIP Text Encode, so that words call the looks."),
                inputs.AdapterSocket.Output(tooltip="For the Apply, Save and Export nodes."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, clip: Any, loras: Sequence[Entry]) -> io.NodeOutput:
        node_id = cls.hidden and cls.hidden.unique_id
        sources = [read_source(entry.folder, entry.name, model) for entry in loras]
        _last_read.setdefault(model.model, {})[node_id] = sources
        mix = combine([e.tuning.on(source) for e, source in zip(loras, sources, strict=True)])

        notes = [note for source in sources for note in source.notes] + order_notes(mix.looks)
        applied = Applied(mix, node_id=node_id, provisional=True)
        return io.NodeOutput(*put_on(model, clip, applied, notes), mix)
