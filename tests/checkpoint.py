"""A checkpoint that the stock loader takes: Segmind Vega's layout, the smallest that it knows."""

from importlib import import_module

import torch
from safetensors.torch import save_file

UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320,
    "channel_mult": [1, 2, 4], "num_res_blocks": [2, 2, 2], "context_dim": 2048,
    "transformer_depth": [0, 0, 1, 1, 2, 2], "transformer_depth_middle": -1,
    "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2], "adm_in_channels": 2816,
    "num_classes": "sequential", "use_spatial_transformer": True, "legacy": False,
    "use_linear_in_transformer": True,
}  # fmt: skip
VAE = {
    "double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3,
    "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [],
}  # fmt: skip


def write_checkpoint(path):
    """Random weights, 3 GB, marked as v-prediction with zero terminal SNR. Needs ComfyUI."""
    config = import_module("comfy.supported_models").Segmind_Vega(UNET)
    config.set_inference_dtype(torch.float16, None)
    model = config.get_model({})
    clip = import_module("comfy.sdxl_clip").SDXLClipModel(dtype=torch.float16)
    vae = import_module("comfy.ldm.models.autoencoder").AutoencoderKL(ddconfig=VAE, embed_dim=4)
    parts = model.diffusion_model, clip, vae.half()
    for part in parts:
        randomise(part)
    tensors = model.state_dict_for_saving(*(part.state_dict() for part in parts))
    tensors |= {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)


def randomise(model):
    """Each matrix is cut from one draw at a place of its own, which is quick at any size."""
    largest = max(weight.numel() for weight in model.parameters())
    pool = torch.randn(largest + 10_000, generator=torch.Generator().manual_seed(0)).half()
    for start, (name, weight) in enumerate(model.named_parameters()):
        if weight.ndim > 1:
            values = pool[start : start + weight.numel()].view_as(weight)
            torch.mul(values, weight[0].numel() ** -0.5, out=weight.data)
        else:
            weight.data.fill_(name.endswith("weight"))
