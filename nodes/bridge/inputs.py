"""Sockets and widgets that several nodes share."""

from typing import Any

import folder_paths
from comfy_api.latest import io

from ...sba_core.adapter import MAX_BASES
from ...sba_core.controls import MAX_SLIDER, Controls, look_numbers
from .hearing import first_prompt

CATEGORY = "SBA"
SLIDERS = [f"basis_{k}" for k in range(1, MAX_BASES + 1)]
AdapterSocket = io.Custom("SBA_ADAPTER")
BlockWeightsSocket = io.Custom("SBA_BLOCK_WEIGHTS")


def number(name: str, default: float, low: float, high: float, tooltip: str, **more: Any) -> Any:
    return io.Float.Input(
        name, default=default, min=low, max=high, step=0.01, tooltip=tooltip, **more
    )


def adapter_name() -> Any:
    files = folder_paths.get_filename_list("sba")
    return io.Combo.Input("adapter_name", options=files, tooltip="A file in models/sba.")


def adapter() -> Any:
    return AdapterSocket.Input("adapter", tooltip="From the Load, Train or Mix node.")


def strength() -> Any:
    return number("strength", 1, -100, 100, "Scales the whole adapter. 0 gives the base model.")


def schedule(what: str) -> list[Any]:
    return [
        number("start_percent", 0, 0, 1, f"How far through the steps {what} starts to act."),
        number("end_percent", 1, 0, 1, f"How far through the steps {what} stops."),
    ]


def controls(*, scheduled: bool = True, with_clip: bool = False) -> list[Any]:
    """Workflows store widgets' values by place, so a new widget goes after `always_on`."""
    override = "At 0 the prompt and the step choose what acts. At 1 only the sliders do."
    widgets = [strength(), number("gate_override", 0, 0, 1, override)]
    if scheduled:
        widgets += schedule("the adapter")
    for name in SLIDERS:
        tooltip = "A strength: 0 is off, 1 is as it was made, 2 is double and -1 the opposite."
        look = {"optional": True, "display_mode": io.NumberDisplay.slider}
        widgets.append(number(name, 1, -MAX_SLIDER, MAX_SLIDER, tooltip, **look))
    always_on = "Numbers of the looks that act whatever the prompt, such as 1, 3."
    widgets.append(io.String.Input("always_on", default="", optional=True, tooltip=always_on))

    clip = "Pass CLIP through, as with Load LoRA, so that words in the prompt call looks."
    gate_prompt = "A prompt that chooses the looks in place of the sampler's own prompts."
    return [
        *widgets,
        *([io.Clip.Input("clip", optional=True, tooltip=clip)] if with_clip else []),
        BlockWeightsSocket.Input("block_weights", optional=True, tooltip="From SBA Block Weights."),
        io.Conditioning.Input("gate_prompt", optional=True, tooltip=gate_prompt),
    ]


def read_controls(values: dict[str, Any]) -> Controls:
    prompt = values.get("gate_prompt")
    return Controls(
        values.get("strength", 1.0),
        values.get("gate_override", 0.0),
        tuple(values.get(name, 1.0) for name in SLIDERS),
        values.get("block_weights") or {},
        first_prompt(prompt) if prompt else None,
        look_numbers(values.get("always_on") or ""),
    )


def output_name(default: str, folder: str) -> Any:
    tooltip = f"The file's name in models/{folder}. It may start with a subfolder."
    return io.String.Input("name", default=default, tooltip=tooltip)


def overwrite() -> Any:
    return io.Boolean.Input("overwrite", default=False, tooltip="Replace a file of that name.")
