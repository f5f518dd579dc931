"""SDXL UNets with random weights: full size on a GPU, and a fifth as wide on a CPU."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .measuring import CUDA

DEVICE = torch.device("cuda" if CUDA else "cpu")
Size = tuple[int, tuple[int, int]]  # channels, and transformer blocks at the two lower levels
FULL = 320, (2, 10)
# A rehearsal shows that each benchmark runs, at the least size. Its figures mean nothing.
REHEARSAL = os.environ.get("SBA_REHEARSAL") == "1"
DEFAULT = (64, (1, 1)) if REHEARSAL else FULL if CUDA else (64, FULL[1])
POOLED, CONTEXT, LABEL = 1280, 2048, 2816


def randomise(model: nn.Module) -> None:
    """Layers that start at zero would hide the adapter. Tiling one draw is quick at any size."""
    pool = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            values = (pool * 0.5 * weight[0].numel() ** -0.5).repeat(
                weight.numel() // len(pool) + 1
            )
            weight.data.copy_(values[: weight.numel()].view_as(weight))
        else:
            weight.data.fill_(name.endswith("weight"))


def host_config(channels: int, depths: tuple[int, int]) -> dict[str, Any]:
    middle, low = depths
    return {
        "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": channels,
        "channel_mult": [1, 2, 4], "num_res_blocks": [2, 2, 2], "context_dim": CONTEXT,
        "transformer_depth": [0, 0, middle, middle, low, low], "transformer_depth_middle": low,
        "transformer_depth_output": [0] * 3 + [middle] * 3 + [low] * 3, "adm_in_channels": LABEL,
        "num_classes": "sequential", "use_spatial_transformer": True, "legacy": False,
        "use_linear_in_transformer": True,
    }  # fmt: skip


def host_model(dtype: torch.dtype) -> Any:
    """A MODEL. ComfyUI must have been imported."""
    config = import_module("comfy.supported_models").SDXL(host_config(*DEFAULT))
    compute = torch.float16 if CUDA else torch.float32
    config.set_inference_dtype(dtype, compute if dtype.itemsize == 1 else None)
    model = config.get_model({}, device=DEVICE)
    randomise(model.diffusion_model)
    return import_module("comfy.model_patcher").ModelPatcher(model, DEVICE, torch.device("cpu"))


def weightless_model() -> Any:
    """A full-size MODEL on the meta device, for what needs its layers' sizes only."""
    size = DEFAULT if REHEARSAL else FULL
    config = import_module("comfy.supported_models").SDXL(host_config(*size))
    config.set_inference_dtype(torch.float16, None)
    model = config.get_model({}, device=torch.device("meta"))
    return import_module("comfy.model_patcher").ModelPatcher(model, DEVICE, torch.device("cpu"))


def diffusers_unet(dtype: torch.dtype, size: Size = DEFAULT) -> Any:
    from diffusers import UNet2DConditionModel

    channels, depths = size
    widths = channels, 2 * channels, 4 * channels
    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=widths,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, *depths),
            attention_head_dim=tuple(width // 64 for width in widths),
            cross_attention_dim=CONTEXT,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=LABEL,
        )
    randomise(nn.Module.to(unet, dtype).to_empty(device=DEVICE))
    return unet.requires_grad_(False)
