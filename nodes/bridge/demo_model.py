"""The demo model, in the forms that the host's stock nodes take."""

from typing import Any

import comfy.latent_formats
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.supported_models_base
import comfy.utils
import torch
from safetensors.torch import load_file
from torch import Tensor

from ...sba_core import demo
from ...sba_core.demo.autoencoder import CELL, CONTRAST, Decoder, encode_pixels
from ...sba_core.demo.text import encode_text, words_of
from .hearing import Tokens

UNET_CONFIG = {
    "image_size": demo.RESOLUTION // CELL,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": demo.CHANNELS[0],
    "channel_mult": [width // demo.CHANNELS[0] for width in demo.CHANNELS],
    "num_res_blocks": [1, 1, 1],
    "transformer_depth": [0, 1, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 1, 1, 1, 1],
    "context_dim": demo.CONTEXT_WIDTH,
    "adm_in_channels": demo.POOLED_WIDTH + 6 * 256,
    "num_classes": "sequential",
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "legacy": False,
}


class DemoLatents(comfy.latent_formats.LatentFormat):
    """Unscaled, and previewed as the colours that they are."""

    latent_rgb_factors = (torch.eye(4, 3) * 2 / CONTRAST).tolist()


class DemoConfig(comfy.supported_models.SDXL):
    latent_format = DemoLatents


class DemoTokenizer:
    def __init__(self, **_: Any) -> None:
        pass

    def tokenize_with_weights(self, text: str, *_: Any, **__: Any) -> Tokens:
        return {"demo": [[(word, 1.0) for word in ("", *words_of(text))]]}


class DemoTextEncoder(torch.nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def set_clip_options(self, *_: Any) -> None:
        """There are no layers to skip."""

    reset_clip_options = set_clip_options

    def encode_token_weights(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        words = [word for chunk in tokens["demo"] for word, *_ in chunk]
        context, pooled = encode_text(" ".join(words))
        return context[None], pooled[None]


class DemoVAE:
    """Small enough to stay on the CPU and never to need tiles."""

    def __init__(self) -> None:
        self.decoder = Decoder.pretrained()

    def encode(self, pixels: Tensor, **_: Any) -> Tensor:
        return encode_pixels(pixels[..., :3].movedim(-1, 1).float().cpu())

    def decode(self, latent: Tensor, **_: Any) -> Tensor:
        return self.decoder(latent.float().cpu()).clamp(0, 1).movedim(1, -1)

    def spacial_compression_encode(self) -> int:
        return CELL

    def temporal_compression_decode(self) -> None:
        return None

    encode_tiled, decode_tiled = encode, decode
    spacial_compression_decode = spacial_compression_encode


def load_demo_clip() -> Any:
    """A CLIP that stays on the CPU.

    It has no weights, so dynamic VRAM would ask the driver for 0 bytes, which fails.
    """
    target = comfy.supported_models_base.ClipTarget(DemoTokenizer, DemoTextEncoder)
    cpu = torch.device("cpu")
    return comfy.sd.CLIP(target, model_options={"load_device": cpu, "offload_device": cpu})


def load_demo_unet(**_: Any) -> Any:
    config = DemoConfig(UNET_CONFIG)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({"v_pred": None})
    names = comfy.utils.unet_to_diffusers(UNET_CONFIG)
    weights = load_file(demo.UNET_FILE)
    model.diffusion_model.load_state_dict({names[k]: v.float() for k, v in weights.items()})
    devices = (
        comfy.model_management.get_torch_device(),
        comfy.model_management.unet_offload_device(),
    )
    patcher = comfy.model_patcher.ModelPatcher(model, *devices)
    patcher.cached_patcher_init = load_demo_unet, ()  # how the host makes a deep copy
    return patcher
