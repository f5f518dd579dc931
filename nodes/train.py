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

from ..sba_core.data.examples import from_tensors
from ..sba_core.training import run
from ..sba_core.training.settings import Settings
from .bridge import folders, inputs, pictures
from .bridge.hearing import hearing
from .bridge.training_host import ComfyHost
from .bridge.training_view import TrainingView
from .dataset import CATEGORY, NONE, DatasetSocket
from .lora_mix import Entry, mixed

COMMON = ("steps", "rank", "bases", "lr", "batch_size", "seed")  # on the Train node itself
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
            lora = mix.looks[0]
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
        return io.NodeOutput(adapter, {"loss": finite}, model, hearing(clip), ui=shown)
