"""Sampling with SBA adapters in a Diffusers SDXL pipeline."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter import Adapter, linears_of
from ..controls import Controls
from ..errors import SBAError
from ..file_format import load_adapter
from ..sampling.stack import Stack
from ..sdxl import to_host_name


def attach(
    pipeline: Any,
    adapter: Adapter | str | PathLike[str],
    strength: float = 1.0,
    sliders: Sequence[float] = (),
    gate_override: float = 0.0,
    block_weights: Mapping[str, float] | None = None,
    gate_prompt: Tensor | None = None,
) -> None:
    """Adds an adapter to a pipeline or a UNet, on top of those that it has."""
    unet = getattr(pipeline, "unet", pipeline)
    if not isinstance(adapter, Adapter):
        adapter = load_adapter(adapter)
    pooled = None if gate_prompt is None else gate_prompt.flatten()
    controls = Controls(strength, gate_override, tuple(sliders), dict(block_weights or {}), pooled)
    controls.check(adapter)
    adapter.check_fits("sdxl", unet_linears(unet), z_width(unet))
    if not controls.is_silent(adapter):
        if not hasattr(unet, "sba_hooks"):
            unet.sba_hooks = _Hooks(unet)
        unet.sba_hooks.add(adapter, controls)


def detach(pipeline: Any) -> None:
    """Removes every adapter. The model is then bit for bit what it was."""
    unet = getattr(pipeline, "unet", pipeline)
    if hasattr(unet, "sba_hooks"):
        unet.sba_hooks.remove()
        del unet.sba_hooks


def unet_linears(unet: Any) -> dict[str, nn.Module]:
    """Under ComfyUI's names. A layer that PEFT has wrapped is given as its wrapper."""
    unet = getattr(unet, "_orig_mod", unet)
    resnets = len(unet.down_blocks[0].resnets)
    named = ((to_host_name(name, resnets), module) for name, module in linears_of(unet).items())
    return {name: module for name, module in named if name}


def z_width(unet: Any) -> int:
    config = unet.config
    if config.addition_embed_type != "text_time":
        raise SBAError("SBA adapters need an SDXL model, and this UNet takes no pooled text.")
    sizes = 5 if len(config.block_out_channels) == 4 else 6  # The refiner has four levels.
    pooled = config.projection_class_embeddings_input_dim - sizes * config.addition_time_embed_dim
    return unet.time_embedding.linear_2.out_features + pooled


class _Hooks:
    """Reads z from the UNet's own embeddings, and adapts the layers until the call ends.

    These are torch's hooks because Accelerate's offloading resets the UNet's `forward`.
    """

    def __init__(self, unet: Any) -> None:
        self.unet, self.z_width = unet, z_width(unet)
        self.applied: list[tuple[Adapter, Controls]] = []
        self.stacks: dict[object, Stack] = {}
        self.call = ExitStack()
        self.time = torch.empty(0)
        # To Dynamo these are a break before the blocks and one after. The blocks compile whole.
        eager = torch.compiler.disable
        self.handles = [
            unet.time_embedding.register_forward_hook(eager(self._note_time)),
            unet.add_embedding.register_forward_hook(eager(self._begin)),
            unet.register_forward_hook(eager(self._end), always_call=True),
        ]

    def add(self, adapter: Adapter, controls: Controls) -> None:
        self.applied.append((adapter, controls))
        self.stacks.clear()

    def remove(self) -> None:
        self._end()
        for handle in self.handles:
            handle.remove()

    def _note_time(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self.time = output

    def _begin(self, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self._end()  # Ctrl-C skips even the hooks that are always called.
        if getattr(
            self.unet.mid_block.attentions[0].transformer_blocks[0].attn1,
            "fused_projections",
            False,
        ):
            raise SBAError("SBA can't act on fused projections. Call unfuse_qkv_projections().")
        time = self.time
        # Loading a LoRA puts new modules in the layers' places.
        key = time.device, time.dtype, tuple(getattr(self.unet, "peft_config", ()))
        if key not in self.stacks:
            self.stacks = {key: Stack(self.applied, unet_linears(self.unet), *key[:2])}
        pooled = inputs[0][:, : self.z_width - time.shape[1]].to(time.device)
        self.call.enter_context(self.stacks[key].acting(torch.cat([time, pooled], 1)))

    def _end(self, *_: Any) -> None:
        self.call.close()
