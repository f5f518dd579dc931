"""What SBA reads from a Diffusers UNet: its layers, and the sizes of z."""

from typing import Any

from torch import nn

from ..adapter import linears_of
from ..errors import SBAError
from ..sdxl import to_host_name


def unet_linears(unet: Any) -> dict[str, nn.Module]:
    """Under ComfyUI's names. A layer that PEFT has wrapped is given as its wrapper."""
    unet = getattr(unet, "_orig_mod", unet)
    resnets = len(unet.down_blocks[0].resnets)
    found = {}
    for name, module in linears_of(unet).items():
        host_name = to_host_name(name, resnets)
        if host_name:
            found[host_name] = module
    return found


def pooled_width(unet: Any) -> int:
    config = unet.config
    if config.addition_embed_type != "text_time":
        raise SBAError("SBA adapters need an SDXL model, and this UNet takes no pooled text.")
    sizes = 5 if len(config.block_out_channels) == 4 else 6  # The refiner has four levels.
    return config.projection_class_embeddings_input_dim - sizes * config.addition_time_embed_dim


def z_width(unet: Any) -> int:
    return pooled_width(unet) + unet.time_embedding.linear_2.out_features
