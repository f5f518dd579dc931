"""Nodes that put an adapter on a model."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from comfy_api.latest import io

from ..sba_core.adapter import Adapter, Window
from .bridge import folders, inputs
from .bridge.applied import Applied
from .bridge.applying import hooks_for, put_on
from .bridge.graph import sources, typed_text

# Widgets keep their places: first the blocks that have a transformer in SDXL, and then the rest.
TRANSFORMER_BLOCKS = {"input_blocks": (4, 5, 7, 8), "output_blocks": (0, 1, 2, 3, 4, 5)}
OTHER_BLOCKS = {"input_blocks": (0, 1, 2, 3, 6), "output_blocks": (6, 7, 8)}
MOST_BLOCKS = 12  # on each side of the refiner

# The host drops a node's result before it runs the node again. This keeps each node's file for
# as long as the checkpoint stays, so that moving a slider reads nothing.
_last_loaded: WeakKeyDictionary[Any, dict[str | None, Adapter]] = WeakKeyDictionary()


def _applied(node: Any, adapter: Adapter, values: dict[str, Any]) -> Applied:
    window = Window(values.get("start_percent", 0.0), values.get("end_percent", 1.0))
    node_id = node.hidden and node.hidden.unique_id
    controls = inputs.read_controls(values)
    gate_prompt, graph = controls.gate_prompt, node.hidden and node.hidden.prompt
    if gate_prompt and gate_prompt.text is None and graph and node_id in graph:
        # It was encoded before this node, so no ear has heard it, but the graph may tell its words.
        text = typed_text(graph, sources(graph, node_id).get("gate_prompt"))
        controls = replace(controls, gate_prompt=gate_prompt._replace(text=text))
    return Applied(adapter, controls, window, node_id=node_id)


def _clip_output() -> Any:
    return io.Clip.Output(tooltip="For CLIP Text Encode, so that the prompt's words call looks.")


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
            description="Adds a file's looks to a model. Words in the prompt call them up.",
            inputs=[
                io.Model.Input("model", tooltip="An SDXL model."),
                inputs.adapter_name(),
                *inputs.controls(with_clip=True),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the adapter."),
                inputs.AdapterSocket.Output(tooltip="The file, without this node's settings."),
                _clip_output(),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(
        cls, model: Any, adapter_name: str, clip: Any = None, **values: Any
    ) -> io.NodeOutput:
        applied = _applied(cls, folders.adapter_named(adapter_name), values)
        _last_loaded.setdefault(model.model, {})[applied.node_id] = applied.adapter
        model, clip = put_on(model, clip, applied)
        return io.NodeOutput(model, applied.adapter, clip)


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
                *inputs.controls(with_clip=True),
            ],
            outputs=[io.Model.Output(tooltip="The model with the adapter."), _clip_output()],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(
        cls, model: Any, adapter: Adapter, clip: Any = None, **values: Any
    ) -> io.NodeOutput:
        return io.NodeOutput(*put_on(model, clip, _applied(cls, adapter, values)))


class CreateSBAHook(_ReadsFile):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CreateSBAHook",
            display_name="Create SBA Hook",
            category=inputs.CATEGORY,
            description="An adapter for one prompt or region only. Attach it with Cond Set Props.",
            inputs=[inputs.adapter_name(), *inputs.controls()],
            outputs=[io.Hooks.Output(tooltip="For Cond Set Props or Combine Hooks.")],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(cls, adapter_name: str, **values: Any) -> io.NodeOutput:
        return io.NodeOutput(hooks_for(_applied(cls, folders.adapter_named(adapter_name), values)))


class SBABlockWeights(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def weight(name: str, tooltip: str, **more: Any) -> Any:
            return inputs.number(name, 1, -10, 10, tooltip, **more)

        widgets = [
            weight("down", "All input blocks."),
            weight("middle", "The middle block."),
            weight("up", "All output blocks."),
        ]
        for blocks in (TRANSFORMER_BLOCKS, OTHER_BLOCKS):
            for path, numbers in blocks.items():
                tooltip = "This block, times down or up. It acts if the adapter has layers there."
                optional = blocks is OTHER_BLOCKS
                widgets += [weight(f"{path}_{i}", tooltip, optional=optional) for i in numbers]
        return io.Schema(
            node_id="SBABlockWeights",
            display_name="SBA Block Weights",
            category=inputs.CATEGORY,
            description="Scales an adapter in each part of the UNet.",
            inputs=widgets,
            outputs=[inputs.BlockWeightsSocket.Output(tooltip="For the Load or Apply node.")],
        )

    @classmethod
    def execute(cls, down: float, middle: float, up: float, **each: float) -> io.NodeOutput:
        weights = {"middle_block": middle}
        for path, common in (("input_blocks", down), ("output_blocks", up)):
            for i in range(MOST_BLOCKS):
                weights[f"{path}.{i}"] = common * each.get(f"{path}_{i}", 1.0)
        return io.NodeOutput(weights)
