"""Nodes that train an adapter."""

import gc
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy_api.latest import io, ui

from ..sba_core.errors import SBAError
from ..sba_core.lora.mixing import write_remainders
from ..sba_core.training import run
from ..sba_core.training.dataset import list_files, read_dataset
from ..sba_core.training.examples import from_tensors
from ..sba_core.training.host import digest
from ..sba_core.training.settings import Settings
from . import folders, inputs, pictures, sdxl
from .lora_mix import Entry, mixed
from .training_host import ComfyHost
from .training_view import TrainingView

CATEGORY = f"{inputs.CATEGORY}/training"
NONE = "(none)"
COMMON = ("steps", "rank", "bases", "lr", "batch_size", "seed")  # on the Train node itself
DatasetSocket = io.Custom("SBA_DATASET")
SettingsSocket = io.Custom("SBA_SETTINGS")


def _widget(spec: Field[Any]) -> Any:
    name, allowed = spec.name, spec.metadata["allowed"]
    shared = {"default": spec.default, "tooltip": spec.metadata["help"]}
    if name not in COMMON:
        shared["optional"] = True  # so that a workflow saved before a setting was added still runs
    if isinstance(spec.default, bool):
        return io.Boolean.Input(name, **shared)
    if isinstance(spec.default, str):
        return (
            io.Combo.Input(name, list(allowed), **shared)
            if allowed
            else io.String.Input(name, **shared)
        )
    shared |= {"min": allowed[0], "max": allowed[1]}
    if isinstance(spec.default, int):
        # The front end would otherwise draw a new seed after each run, and so start another.
        return io.Int.Input(name, control_after_generate=False, **shared)
    return io.Float.Input(name, step=1e-5 if name == "lr" else 0.01, **shared)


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


class SBATrainingSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SBATrainingSettings",
            display_name="SBA Training Settings",
            category=CATEGORY,
            description="The settings of Train SBA Adapter that most runs leave alone.",
            inputs=[_widget(spec) for spec in fields(Settings) if spec.name not in COMMON],
            outputs=[SettingsSocket.Output("settings", display_name="settings")],
        )

    @classmethod
    def execute(cls, **values: Any) -> io.NodeOutput:
        return io.NodeOutput(values)


class TrainSBAAdapter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TrainSBAAdapter",
            display_name="Train SBA Adapter",
            category=CATEGORY,
            description="Trains an adapter and saves it in models/sba. Cancel saves too.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The SDXL model to adapt. It is not changed."),
                io.Clip.Input("clip", tooltip="Encodes the captions. It stays frozen."),
                io.Vae.Input("vae", tooltip="Encodes the pictures."),
                DatasetSocket.Input("dataset", tooltip="From an SBA dataset node."),
                inputs.output_name("my_style", "sba"),
                io.Combo.Input(
                    "if_exists",
                    ["resume", "stop", "overwrite"],
                    tooltip="If the name is taken: go on with its run, stop, or start again.",
                ),
                *(_widget(spec) for spec in fields(Settings) if spec.name in COMMON),
                io.Combo.Input(
                    "start_from",
                    [NONE, *folder_paths.get_filename_list("loras")],
                    optional=True,
                    tooltip="A LoRA to begin as. The adapter then has its layers and ranks.",
                ),
                SettingsSocket.Input(
                    "settings", optional=True, tooltip="From SBA Training Settings."
                ),
            ],
            outputs=[
                inputs.AdapterSocket.Output(tooltip="For Apply SBA Adapter."),
                io.Custom("LOSS_MAP").Output(tooltip="For Plot Loss Graph."),
                io.Model.Output(
                    tooltip="The base model, with what start_from has outside the adapter."
                ),
                io.Clip.Output(tooltip="The same for the text encoders."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, dataset: Any, name: str, if_exists: run.IfExists,
        start_from: str = NONE, settings: dict[str, Any] | None = None, **common: Any,
    ) -> io.NodeOutput:  # fmt: skip
        chosen, output = Settings(**common, **(settings or {})), folders.output_path("sba", name)
        run.check_output(output, if_exists)
        lora = None
        if start_from != NONE:
            model, clip, mix = mixed(model, clip, [Entry(start_from)])
            overwrite = if_exists == "overwrite"
            lora = write_remainders(mix, output.stem, folders.output_folder("loras"), overwrite)
        if isinstance(dataset, list):
            scaled = [(model.model.process_latent_in(latent), *text) for latent, *text in dataset]
            dataset = partial(from_tensors, scaled)

        cache = Path(folder_paths.get_user_directory(), "sba_cache")
        job = run.Job(ComfyHost(model, clip, vae), dataset, chosen, output, cache, if_exists, lora)
        view = TrainingView(cls.hidden and cls.hidden.unique_id)
        try:
            with torch.inference_mode(False):
                adapter, losses = run.train(job, view)
        finally:
            gc.collect()  # The trainer is a cycle that holds a UNet, and a sampler may be next.
            comfy.model_management.soft_empty_cache()

        view.show_losses(losses, chosen.steps)
        shown = {"sba_training": [view.state | {"status": f"Saved {output.name}"}]}
        if view.samples:
            shown |= ui.PreviewImage(pictures.as_image(view.samples)).as_dict()
        finite = [loss for loss in losses if loss == loss]
        return io.NodeOutput(adapter, {"loss": finite}, model, clip, ui=shown)
