"""Sockets and widgets that several nodes share."""

from typing import Any

import folder_paths
from comfy_api.latest import io

from ...sba_core.adapter import MAX_BASES
from ...sba_core.controls import MAX_SLIDER, Controls
from . import sdxl

CATEGORY = "SBA"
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
    return number("strength", 1, -100, 100, "Scales the update. 0 gives the base model.")


def schedule(what: str) -> list[Any]:
    return [
        number("start_percent", 0, 0, 1, f"Where in the schedule {what} starts to act."),
        number("end_percent", 1, 0, 1, f"Where in the schedule {what} stops."),
    ]


def controls(*, scheduled: bool = True) -> list[Any]:
    """Workflows store widgets' values by place, so the sliders stay last: add only sockets."""
    slider_tip = "This basis's weight. 0 mutes it. Those past the adapter's last are ignored."
    slider = {"optional": True, "display_mode": io.NumberDisplay.slider}
    return [
        strength(),
        number("gate_override", 0, 0, 1, "From the learnt gate, at 0, to the sliders alone, at 1."),
        *(schedule("the adapter") if scheduled else []),
        *(
            number(f"basis_{k}", 1, 0, MAX_SLIDER, slider_tip, **slider)
            for k in range(1, MAX_BASES + 1)
        ),
        BlockWeightsSocket.Input("block_weights", optional=True, tooltip="From SBA Block Weights."),
        io.Conditioning.Input(
            "gate_prompt",
            optional=True,
            tooltip="The gate reads this in place of each prompt. Connect the positive one, and "
            "guidance no longer exaggerates what it calls up.",
        ),
    ]


def read_controls(values: dict[str, Any]) -> Controls:
    prompt = values.get("gate_prompt")
    return Controls(
        values.get("strength", 1.0),
        values.get("gate_override", 0.0),
        tuple(values.get(f"basis_{k}", 1.0) for k in range(1, MAX_BASES + 1)),
        values.get("block_weights") or {},
        sdxl.pooled_of(prompt) if prompt else None,
    )


def output_name(default: str, folder: str) -> Any:
    tooltip = f"The file's name in models/{folder}. It may start with a subfolder."
    return io.String.Input("name", default=default, tooltip=tooltip)


def overwrite() -> Any:
    return io.Boolean.Input("overwrite", default=False, tooltip="Replace a file of that name.")
