"""Nodes that put an adapter on a model."""

from typing import Any

from comfy_api.latest import io

from ..sba_core.adapter import Adapter
from .bridge import folders, inputs, panel
from .bridge.patching import Applied, as_hook, with_adapter

SDXL_TRANSFORMERS = {"input_blocks": (4, 5, 7, 8), "output_blocks": (0, 1, 2, 3, 4, 5)}


def _applied(node: Any, adapter: Adapter, values: dict[str, Any]) -> Applied:
    schedule = values.get("start_percent", 0.0), values.get("end_percent", 1.0)
    node_id = node.hidden and node.hidden.unique_id
    return Applied(adapter, inputs.read_controls(values), *schedule, node_id)


class _ReadsFile(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, adapter_name: str, **_: Any) -> object:
        return str(folders.stamp(folders.find("sba", adapter_name)))


class LoadSBAAdapter(_ReadsFile):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadSBAAdapter",
            display_name="Load SBA Adapter",
            category=inputs.CATEGORY,
            description="Applies an adapter whose update follows the timestep and the prompt.",
            inputs=[
                io.Model.Input("model", tooltip="An SDXL model."),
                inputs.adapter_name(),
                *inputs.controls(),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the adapter."),
                inputs.AdapterSocket.Output(tooltip="The file, without this node's settings."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, adapter_name: str, **values: Any) -> io.NodeOutput:
        adapter = folders.adapter_named(adapter_name)
        return io.NodeOutput(with_adapter(model, _applied(cls, adapter, values)), adapter)


class ApplySBAAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ApplySBAAdapter",
            display_name="Apply SBA Adapter",
            category=inputs.CATEGORY,
            description="Applies an adapter that another node has trained, mixed or loaded.",
            inputs=[
                io.Model.Input("model", tooltip="An SDXL model."),
                inputs.adapter(),
                *inputs.controls(),
            ],
            outputs=[io.Model.Output(tooltip="The model with the adapter.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, adapter: Adapter, **values: Any) -> io.NodeOutput:
        adapted = with_adapter(model, _applied(cls, adapter, values))
        return io.NodeOutput(adapted, ui={"sba_adapter": [panel.facts(adapter)]})


class CreateSBAHook(_ReadsFile):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CreateSBAHook",
            display_name="Create SBA Hook",
            category=inputs.CATEGORY,
            description="An adapter for one conditioning only. Attach it with Cond Set Props.",
            inputs=[inputs.adapter_name(), *inputs.controls()],
            outputs=[io.Hooks.Output(tooltip="For Cond Set Props or Combine Hooks.")],
        )

    @classmethod
    def execute(cls, adapter_name: str, **values: Any) -> io.NodeOutput:
        return io.NodeOutput(as_hook(_applied(cls, folders.adapter_named(adapter_name), values)))


class SBABlockWeights(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def weight(name: str, tooltip: str) -> Any:
            return inputs.number(name, 1, -10, 10, tooltip)

        return io.Schema(
            node_id="SBABlockWeights",
            display_name="SBA Block Weights",
            category=inputs.CATEGORY,
            description="Scales an adapter in each part of the UNet.",
            inputs=[
                weight("down", "All input blocks."),
                weight("middle", "The middle block."),
                weight("up", "All output blocks."),
                *(
                    weight(f"{path}_{i}", "This block's transformer, times down or up.")
                    for path, numbers in SDXL_TRANSFORMERS.items()
                    for i in numbers
                ),
            ],
            outputs=[inputs.BlockWeightsSocket.Output(tooltip="For the Load or Apply node.")],
        )

    @classmethod
    def execute(cls, down: float, middle: float, up: float, **each: float) -> io.NodeOutput:
        weights = {
            f"{path}.{i}": common * each.get(f"{path}_{i}", 1.0)
            for path, common in (("input_blocks", down), ("output_blocks", up))
            for i in range(12)  # the refiner's count, which is the most
        }
        return io.NodeOutput(weights | {"middle_block": middle})
