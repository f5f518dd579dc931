"""Nodes that train an adapter."""

import gc
import math
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

import comfy.model_management
import folder_paths
import torch
from comfy_api.latest import io, ui

from ..sba_core.adapter import Adapter, Look
from ..sba_core.data.examples import from_tensors
from ..sba_core.errors import SBAError
from ..sba_core.training.job import IfExists, Job, start_of
from ..sba_core.training.run import train
from ..sba_core.training.settings import Settings
from .bridge import folders, inputs, pictures
from .bridge.applied import Applied
from .bridge.applying import put_on, taken_off
from .bridge.hearing import hearing
from .bridge.host_parts import merged_for_training
from .bridge.sources import read_source
from .bridge.training_host import ComfyHost, check_trainable
from .bridge.training_view import TrainingView
from .dataset import CATEGORY, NONE, DatasetSocket, cache_folder

COMMON = ("steps", "rank", "bases", "lr", "batch_size", "seed")  # on the Train node itself
# The editor rounds what is typed to a widget's step.
FINE_STEPS = {"lr": 1e-5, "sparsity": 1e-3, "noise_offset": 1e-4}
ADAPTER_MARK = "SBA: "  # before an adapter in the `start_from` list, as a LoRA may have its name
SettingsSocket = io.Custom("SBA_SETTINGS")


def _widget(spec: Field[Any]) -> Any:
    """The widget for one field of `Settings`."""
    name, allowed = spec.name, spec.metadata["allowed"]
    shared = {"default": spec.default, "tooltip": spec.metadata["help"]}
    if name not in COMMON:
        shared["optional"] = True  # so that a workflow saved before a setting was added still runs
    if isinstance(spec.default, bool):
        return io.Boolean.Input(name, **shared)
    if isinstance(spec.default, str) and allowed:
        return io.Combo.Input(name, list(allowed), **shared)
    if isinstance(spec.default, str):
        return io.String.Input(name, multiline=True, **shared)
    shared |= {"min": allowed[0], "max": allowed[1]}
    if isinstance(spec.default, int):
        # The front end would otherwise draw a new seed after each run, and so start another.
        return io.Int.Input(name, control_after_generate=False, **shared)
    return io.Float.Input(name, step=FINE_STEPS.get(name, 0.01), **shared)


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
                    tooltip="If the name is taken: go on with its run, stop, or start a new one. "
                    "Overwrite keeps the old adapter among the saves, and goes on if this very "
                    "run was stopped.",
                ),
                *(_widget(spec) for spec in fields(Settings) if spec.name in COMMON),
                io.Combo.Input(
                    "start_from",
                    _start_names(),
                    optional=True,
                    tooltip="An adapter to go on from or add a look to, or a LoRA to begin as.",
                ),
                SettingsSocket.Input(
                    "settings", optional=True, tooltip="From SBA Training Settings."
                ),
            ],
            outputs=[
                inputs.AdapterSocket.Output(tooltip="For Apply SBA Adapter."),
                io.Custom("LOSS_MAP").Output(tooltip="For Plot Loss Graph."),
                io.Model.Output(tooltip="The model as it came, for Apply SBA Adapter."),
                io.Clip.Output(tooltip="For the prompts, so that their words call the looks."),
            ],
        )

    @classmethod
    def fingerprint_inputs(
        cls, name: str | None, start_from: str | None = NONE, **_: Any
    ) -> object:
        """Changes when anything but this node changes the output, or the file to start from."""
        if name is None:  # It is linked, and so not known yet.
            return folders.all_outside_changes()
        try:
            output = folders.output_path("sba", name)
            start = output if start_from in (None, NONE) else _start_path(str(start_from))
        except SBAError:
            return None  # It is for `execute` to refuse.
        return folders.outside_changes(output), start != output and str(folders.stamp(start))

    @classmethod
    def execute(
        cls, model: Any, clip: Any, vae: Any, dataset: Any, name: str, if_exists: IfExists,
        start_from: str = NONE, settings: dict[str, Any] | None = None, **common: Any,
    ) -> io.NodeOutput:  # fmt: skip
        chosen = Settings(**common, **(settings or {}))
        output = folders.output_path("sba", name)
        if if_exists not in get_args(IfExists):
            raise SBAError(f"if_exists is {if_exists!r}, not resume, stop or overwrite.")
        check_trainable(model)
        if isinstance(dataset, list):
            scaled = [(model.model.process_latent_in(latent), *text) for latent, *text in dataset]
            dataset = partial(from_tensors, scaled)
        host = partial(_host_with, model, clip, vae)

        view = TrainingView()
        try:
            with view.open(), torch.inference_mode(False):
                start = _read_start(start_from, model)
                job = Job(host, dataset, chosen, output, cache_folder(), if_exists, start)
                adapter, losses = train(job, view)
        finally:
            gc.collect()  # The trainer is a cycle that holds a UNet, and a sampler may be next.
            comfy.model_management.soft_empty_cache()
        folders.note_own_change(output)

        view.plot(losses, len(losses))
        shown = view.show()
        if view.sheet:
            shown |= ui.PreviewImage(pictures.as_image([view.sheet])).as_dict()
        finite = list(filter(math.isfinite, losses))
        return io.NodeOutput(adapter, {"loss": finite}, *_for_apply(model, clip, adapter), ui=shown)


def _for_apply(model: Any, clip: Any, adapter: Adapter) -> tuple[Any, Any]:
    """The model without the adapter, and a CLIP that needs no more wiring to serve it."""
    if not any(look.host_part for look in adapter.looks):
        return model, hearing(clip)
    model, clip = put_on(model, clip, Applied(adapter, provisional=True))
    return taken_off(model, adapter), clip


def _start_names() -> list[str]:
    adapters = [ADAPTER_MARK + name for name in folder_paths.get_filename_list("sba")]
    return [NONE, *adapters, *folders.lora_names()]


def _start_path(name: str) -> Path:
    if name.startswith(ADAPTER_MARK):
        return folders.find("sba", name.removeprefix(ADAPTER_MARK))
    return folders.find_lora(name)


def _read_start(name: str, model: Any) -> Adapter | Look | None:
    if name == NONE:
        return None
    is_adapter = name.startswith(ADAPTER_MARK)
    source = read_source("sba" if is_adapter else "loras", name.removeprefix(ADAPTER_MARK), model)
    return start_of(source, is_adapter)


def _host_with(model: Any, clip: Any, vae: Any, look: Look | None) -> ComfyHost:
    """The models to train on, with the look's host part merged in."""
    if look:
        with torch.inference_mode():
            model, clip = merged_for_training(model, clip, look)
    return ComfyHost(model, clip, vae)
