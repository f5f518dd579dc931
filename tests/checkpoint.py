"""A checkpoint that the stock loader takes: Segmind Vega's layout, the smallest that it knows."""

from importlib import import_module

import torch
from safetensors.torch import save_file

from benchmarks.models import host_config, randomise


def write_checkpoint(path):
    """Random weights, 3 GB. ComfyUI must have been imported."""
    config = import_module("comfy.supported_models").Segmind_Vega(
        host_config(320, (1, 2)) | {"transformer_depth_middle": -1}
    )
    config.set_inference_dtype(torch.float16, None)
    model = config.get_model({})
    clip = import_module("comfy.sdxl_clip").SDXLClipModel(dtype=torch.float16)
    shape = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3}
    shape |= {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    vae = (
        import_module("comfy.ldm.models.autoencoder")
        .AutoencoderKL(ddconfig=shape, embed_dim=4)
        .half()
    )
    for part in (model.diffusion_model, clip, vae):
        randomise(part)
    tensors = model.state_dict_for_saving(
        model.diffusion_model.state_dict(), clip.state_dict(), vae.state_dict()
    )
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
