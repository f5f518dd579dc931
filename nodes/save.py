"""Saves a copy of an adapter under one's own names and words."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..sba_core.adapter import Adapter
from ..sba_core.editing import with_slider_names, with_words
from ..sba_core.file_format import is_saved_as, save_adapter
from ..sba_core.log import log
from ..sba_core.metadata import for_a_copy
from ..sba_core.report.description import as_text
from .bridge import folders, inputs, results


class SaveSBAAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SaveSBAAdapter",
            display_name="Save SBA Adapter",
            category=inputs.CATEGORY,
            description="Writes a copy of an adapter, with your slider names and trigger words.",
            is_output_node=True,
            inputs=[
                inputs.adapter(),
                inputs.output_name("my_adapter", "sba"),
                io.String.Input(
                    "basis_names",
                    multiline=True,
                    tooltip="The sliders' names, on lines or between commas. A gap keeps its name.",
                ),
                io.String.Input(
                    "trigger_words",
                    multiline=True,
                    tooltip="A line for each look, with commas between words that each call it. "
                    "An empty line keeps a look's words, and a lone - makes it always act.",
                ),
                inputs.overwrite(),
            ],
            outputs=[],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> object:
        return folders.output_stamp("sba", name)

    @classmethod
    def execute(
        cls, adapter: Adapter, name: str, basis_names: str, trigger_words: str, overwrite: bool
    ) -> io.NodeOutput:
        path = folders.output_path("sba", name)
        copy = with_words(with_slider_names(adapter, basis_names), trigger_words)
        copy = replace(copy, metadata=for_a_copy(copy.metadata, path.stem), name=path.name)
        if not is_saved_as(copy, path):
            if path.exists() and not overwrite:  # An error would also stop the graph's sampler.
                refusal = (
                    f"Not saved: {path.name} exists already, and is another adapter. "
                    "Choose another name, or turn on overwrite."
                )
                log.warning(refusal)
                return io.NodeOutput(ui=results.text([refusal]))
            save_adapter(copy, path)
        return io.NodeOutput(ui=results.text([f"Saved {as_text(copy)}"]))
