"""Saves a copy of an adapter under one's own names."""

from dataclasses import replace

from comfy_api.latest import io

from ..sba_core.adapter import Adapter
from ..sba_core.errors import SBAError
from ..sba_core.lora.mixing import save_with_remainders
from ..sba_core.report.description import as_text
from .bridge import folders, inputs


class SaveSBAAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SaveSBAAdapter",
            display_name="Save SBA Adapter",
            category=inputs.CATEGORY,
            description="Writes a copy of an adapter, with your own basis names and trigger words.",
            is_output_node=True,
            inputs=[
                inputs.adapter(),
                inputs.output_name("my_adapter", "sba"),
                io.String.Input(
                    "basis_names",
                    multiline=True,
                    tooltip="One on each line. Empty lines keep theirs.",
                ),
                io.String.Input("trigger_words", tooltip="Empty keeps the adapter's own."),
                inputs.overwrite(),
            ],
            outputs=[],
        )

    @classmethod
    def execute(
        cls, adapter: Adapter, name: str, basis_names: str, trigger_words: str, overwrite: bool
    ) -> io.NodeOutput:
        path = folders.output_path("sba", name)
        given = dict(enumerate(line.strip() for line in basis_names.rstrip().splitlines()))
        if len(given) > adapter.num_bases:
            raise SBAError(f"{adapter.name} has {adapter.num_bases} bases, not {len(given)}.")
        labels = tuple(given.get(k) or label for k, label in enumerate(adapter.labels))
        metadata = adapter.metadata | {"modelspec.title": path.stem, "ss_output_name": path.stem}
        if trigger_words.strip():
            metadata["modelspec.trigger_phrase"] = trigger_words.strip()
        metadata.pop("sba.run", None)  # Resuming a run must never replace this copy.
        copy = replace(adapter, basis_names=labels, metadata=metadata)
        saved = save_with_remainders(copy, path, folders.output_folder("loras"), overwrite)
        return io.NodeOutput(ui={"sba_text": [f"Saved {as_text(saved)}"]})
