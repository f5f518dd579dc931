"""Nodes that give the trainer its pictures."""

from typing import Any

from comfy_api.latest import io

from ..sba_core.data.dataset import list_files, read_dataset
from ..sba_core.errors import SBAError
from ..sba_core.storage import digest
from .bridge import folders, inputs, sdxl

CATEGORY = f"{inputs.CATEGORY}/training"
NONE = "(none)"
DatasetSocket = io.Custom("SBA_DATASET")


class SBADataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        found = folders.input_folders()
        return io.Schema(
            node_id="SBADataset",
            display_name="SBA Dataset",
            category=CATEGORY,
            description="A folder of pictures and captions in ComfyUI's input folder.",
            inputs=[
                io.Combo.Input("folder", found, tooltip="Pictures at any depth, with captions."),
                io.String.Input(
                    "trigger", tooltip="Words put before every caption that lacks them."
                ),
                io.Boolean.Input(
                    "folders_as_bases", default=False, tooltip="Make each subfolder a named basis."
                ),
                io.Combo.Input(
                    "regularisation", [NONE, *found], tooltip="Pictures of what must not change."
                ),
            ],
            outputs=[DatasetSocket.Output("dataset", display_name="dataset")],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str, regularisation: str = NONE, **_: Any) -> object:
        read = [folders.input_folder(name) for name in (folder, regularisation) if name != NONE]
        return digest([folders.stamp(file) for path in read for file in list_files(path)])

    @classmethod
    def execute(
        cls, folder: str, trigger: str, folders_as_bases: bool, regularisation: str = NONE
    ) -> io.NodeOutput:
        others = None if regularisation == NONE else folders.input_folder(regularisation)
        dataset = read_dataset(folders.input_folder(folder), trigger, folders_as_bases, others)
        lines = [f"{len(dataset.pictures)} pictures. The first: {dataset.pictures[0].caption}"]
        if dataset.basis_names:
            lines.append(f"Bases: {', '.join(dataset.basis_names)}")
        return io.NodeOutput(dataset, ui={"sba_text": lines})


class SBADatasetFromLatents(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SBADatasetFromLatents",
            display_name="SBA Dataset from Latents",
            category=CATEGORY,
            description="Takes what ComfyUI's own dataset nodes have encoded.",
            is_input_list=True,
            inputs=[
                io.Latent.Input("latents", tooltip="As from Make Training Dataset."),
                io.Conditioning.Input(
                    "conditioning", tooltip="One for each picture, or one for all."
                ),
            ],
            outputs=[DatasetSocket.Output("dataset", display_name="dataset")],
        )

    @classmethod
    def execute(cls, latents: list[Any], conditioning: list[Any]) -> io.NodeOutput:
        samples = [sample for batch in latents for sample in batch["samples"]]
        texts = [(one[0][0], sdxl.pooled_of([one])) for group in conditioning for one in group]
        if len(texts) not in (1, len(samples)):
            raise SBAError(f"There are {len(samples)} latents and {len(texts)} conditionings.")
        return io.NodeOutput([(s, *texts[i % len(texts)]) for i, s in enumerate(samples)])
