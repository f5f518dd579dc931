"""Nodes that give the trainer its pictures."""

from itertools import cycle
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io, ui

from ..sba_core.data.dataset import read_dataset
from ..sba_core.data.files import list_files, stamp
from ..sba_core.demo.dataset import demo_dataset
from ..sba_core.errors import SBAError
from ..sba_core.report.dataset_report import report_lines, thumbnail_sheet
from ..sba_core.storage import digest
from .bridge import input_folders, inputs, pictures, results, sdxl

CATEGORY = f"{inputs.CATEGORY}/training"
NONE = "(none)"
DEMO = "(demo pictures)"
NAMES_IN_A_LINE = 8
DatasetSocket = io.Custom("SBA_DATASET")


def cache_folder() -> Path:
    """Where checked and encoded pictures are kept between runs."""
    return Path(folder_paths.get_user_directory(), "sba_cache")


def chosen_folder(name: str) -> Path:
    """The folder that a value of the `folder` widget stands for."""
    return demo_dataset(cache_folder()) if name == DEMO else input_folders.find(name)


class SBADataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        found = input_folders.listed()
        return io.Schema(
            node_id="SBADataset",
            display_name="SBA Dataset",
            category=CATEGORY,
            description="Reads a folder of pictures and captions, and shows what it found.",
            is_output_node=True,  # so that a folder can be checked without training on it
            inputs=[
                io.Combo.Input(
                    "folder",
                    [*found, DEMO],
                    tooltip="A folder in ComfyUI's input folder, with pictures at any depth.",
                ),
                io.String.Input(
                    "trigger",
                    tooltip="The word that will call the look. Captions that lack it get it.",
                ),
                io.Boolean.Input(
                    "folders_as_bases",
                    default=False,
                    tooltip="Train a look for each subfolder, called by that folder's name.",
                ),
                io.Combo.Input(
                    "regularisation", [NONE, *found], tooltip="Pictures of what must not change."
                ),
            ],
            outputs=[DatasetSocket.Output("dataset", display_name="dataset")],
        )

    @classmethod
    def validate_inputs(cls, folder: str | None, regularisation: str | None) -> bool | str:
        """Takes the place of the host's check, which refuses a folder that the list leaves out."""
        try:
            for name in (folder, regularisation):
                if name not in (None, NONE, DEMO):  # A linked input has no value yet.
                    input_folders.find(str(name))
        except SBAError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, folder: str, regularisation: str = NONE, **_: Any) -> object:
        stamps: list[object] = []
        for name in (folder, regularisation):
            if name != NONE:
                stamps += map(stamp, list_files(chosen_folder(name)))
        return digest(stamps)

    @classmethod
    def execute(
        cls, folder: str, trigger: str, folders_as_bases: bool, regularisation: str = NONE
    ) -> io.NodeOutput:
        others = None if regularisation == NONE else chosen_folder(regularisation)
        dataset = read_dataset(
            chosen_folder(folder), trigger, folders_as_bases, others, cache_folder()
        )
        lines = report_lines(dataset, NAMES_IN_A_LINE)
        thumbnails, shown = thumbnail_sheet(dataset)
        if shown < len(dataset.pictures) + len(dataset.regularisation):
            lines.append(f"The sheet shows {shown} of the pictures.")
        preview = ui.PreviewImage(pictures.as_image([thumbnails])).as_dict()
        return io.NodeOutput(dataset, ui=results.text(lines) | preview)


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
        texts = []
        for group in conditioning:
            texts += [(one[0][0], sdxl.pooled_of([one])) for one in group]
        if len(texts) not in (1, len(samples)):
            raise SBAError(f"There are {len(samples)} latents and {len(texts)} conditionings.")
        return io.NodeOutput([(sample, *text) for sample, text in zip(samples, cycle(texts))])
