"""Exports an adapter as the LoRA that comes closest to it."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from ..sba_core.adapter import Adapter, Linears, Look, linears_of
from ..sba_core.controls import Controls, Term
from ..sba_core.errors import SBAError
from ..sba_core.lora.export import StaticFit, kohya_tensors
from ..sba_core.report.description import describe
from ..sba_core.sampling.stack import Stack
from ..sba_core.storage import refuse_existing, write_tensors
from .bridge import folders, inputs, pictures, sdxl
from .bridge.patching import without
from .lora_mix import CATEGORY

ROUNDS, STEPS = 4, 12
MAX_PROMPTS = 64

Watcher = Callable[[Callable[[], Tensor], Linears, Tensor], Tensor]
"""Given one call of the model, its layers and its z, returns what the sampler goes on with."""


class ExportSBAAsLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ExportSBAAsLoRA",
            display_name="Export SBA as LoRA",
            category=CATEGORY,
            description="Writes the LoRA that comes closest to an adapter on these prompts.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The model that the adapter is for."),
                io.Clip.Input("clip", tooltip="Encodes the prompts."),
                inputs.adapter(),
                io.Latent.Input("latent", tooltip="Gives the size of picture to fit on."),
                io.String.Input("prompts", multiline=True, tooltip="One on each line."),
                inputs.output_name("my_lora", "loras"),
                inputs.overwrite(),
                *inputs.controls(scheduled=False),
            ],
            outputs=[
                io.Float.Output(
                    "lost", display_name="lost", tooltip="The share of the effect, 0 to 1."
                )
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, clip: Any, adapter: Adapter, latent: Any, prompts: str, name: str,
        overwrite: bool, **values: Any,
    ) -> io.NodeOutput:  # fmt: skip
        path, controls = folders.output_path("loras", name), inputs.read_controls(values)
        lines = [line for line in prompts.splitlines() if line.strip()]
        if not 1 <= len(lines) <= MAX_PROMPTS:
            raise SBAError(f"Give 1 to {MAX_PROMPTS} prompts to fit {adapter.name} on.")
        if not overwrite:
            refuse_existing(path)
        controls.check(adapter)
        sdxl.check_patcher(adapter, model)
        conditionings = [sdxl.encode(clip, line) for line in lines]

        def watch(watcher: Watcher, seed: int) -> None:
            watched = _watched(without(model, adapter), watcher)
            empty = torch.zeros_like(latent["samples"][:1])
            for i, positive in enumerate(conditionings):
                pictures.sample(watched, positive, positive, empty, seed + i, STEPS, cfg=1)

        fit = StaticFit(controls.terms(adapter)[0])

        def observe(call: Callable[[], Tensor], linears: Linears, z: Tensor) -> Tensor:
            with fit.observing(linears, z):
                return call()

        for _ in range(ROUNDS):
            watch(observe, seed=0)
            fit.end_round()
        lora = fit.lora()
        lost = _lost(adapter, controls, lora, model, lambda watcher: watch(watcher, MAX_PROMPTS))

        facts = describe(adapter)
        metadata = {"ss_network_module": "networks.lora", "ss_base_model_version": "sdxl_base_v1-0"}
        write_tensors(
            path, kohya_tensors(lora), metadata | {"modelspec.trigger_phrase": facts["trigger"]}
        )
        report = [
            f"Saved {path.name}. It loses {lost:.0%} of the adapter's effect on the UNet's output."
        ]
        report += [f"Also load {remainder}." for remainder in facts["remainders"]]
        return io.NodeOutput(lost, ui={"sba_text": report, "sba_adapter": [describe(adapter)]})


def _watched(patcher: Any, watcher: Watcher) -> Any:
    def wrapper(executor: Any, x: Tensor, sigma: Tensor, *args: Any, **conds: Any) -> Tensor:
        model = executor.class_obj
        z = sdxl.z_of_call(model, model.model_sampling.timestep(sigma), conds["y"])
        return watcher(
            lambda: executor(x, sigma, *args, **conds), linears_of(sdxl.unet_of(model)), z
        )

    clone = patcher.clone()
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "sba_export", wrapper)
    return clone


def _lost(
    adapter: Adapter,
    controls: Controls,
    lora: Look,
    patcher: Any,
    watch: Callable[[Watcher], None],
) -> float:
    """The mean over calls of |LoRA − adapter| / |adapter − base|, on seeds not fitted to."""
    shares = []

    def compare(call: Callable[[], Tensor], linears: Linears, z: Tensor) -> Tensor:
        outputs = []
        for terms in (controls.terms(adapter), [Term(lora, Controls(), 1)]):
            with Stack(terms, linears, z.device, sdxl.dtype_of(patcher.model)).adapted(z):
                outputs.append(call())
        effect = (outputs[0] - call()).norm().clamp(min=1e-12)
        shares.append(float((outputs[1] - outputs[0]).norm() / effect))
        return outputs[0]

    watch(compare)
    return sum(shares) / len(shares)
