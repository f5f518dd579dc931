"""The demo model as the trainer's host, on Diffusers."""

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..integrations.checkpoint_file import sdxl_schedule
from ..integrations.diffusers_training import unet_denoiser
from ..training.host import Denoiser
from . import GUIDANCE, NAME, RESOLUTION, UNET_FILE
from .autoencoder import Decoder, encode_pixels
from .text import encode_text
from .unet import build_unet


class DemoHost:
    name, resolution, guidance = NAME, RESOLUTION, GUIDANCE
    encode_pixels = staticmethod(encode_pixels)
    encode_text = staticmethod(encode_text)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.device("meta"):
            self.unet = build_unet()
        self.unet.load_state_dict(load_file(UNET_FILE), assign=True)

    def decode(self, latent: Tensor) -> Tensor:
        return Decoder.pretrained()(latent.cpu())

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        unet = torch.nn.Module.to(self.unet, self.device, dtype)
        return unet_denoiser(unet, sdxl_schedule().alphas_cumprod, v_prediction=True)
