"""ComfyUI as the trainer's host."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import torch
from comfy.ldm.modules.attention import BasicTransformerBlock, attention_pytorch
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock, UNetModel
from torch import Tensor, nn

from ...sba_core import demo
from ...sba_core.adapter import linears_of
from ...sba_core.errors import SBAError
from ...sba_core.training.host import SDXL_GUIDANCE, Denoiser
from . import sdxl
from .demo_model import DemoConfig
from .patching import applied_on

PREFIX = "diffusion_model."
SIZE_NAMES = "height", "width", "crop_h", "crop_w", "target_height", "target_width"
PLAIN_LAYERS = SimpleNamespace(
    Linear=nn.Linear,
    LayerNorm=nn.LayerNorm,
    GroupNorm=nn.GroupNorm,
    conv_nd=lambda _, *args, **kwargs: nn.Conv2d(*args, **kwargs),
)


def check_trainable(patcher: Any) -> None:
    """Refuses, before anything is encoded, a MODEL that would be trained wrongly or not at all."""
    sampling = patcher.get_model_object("model_sampling")
    sdxl.check_family(patcher.model, sampling, "Training")
    if applied_on(patcher) or patcher.injections:
        raise SBAError(
            "Training would not see the SBA adapter or bypass LoRA on this model. Connect the "
            "model from before it. An ordinary Load LoRA is fine."
        )
    if len(sampling.sigmas) != 1000:
        raise SBAError(
            "Training needs all 1,000 timesteps. Take the model from before LCM sampling."
        )
    # The host's other kinds are subclasses of these two, so only the method tells them apart.
    known = comfy.model_sampling.EPS, comfy.model_sampling.V_PREDICTION
    if type(sampling).calculate_denoised not in [kind.calculate_denoised for kind in known]:
        raise SBAError("Training needs an eps or v_prediction model, not x0 or another kind.")
    unet = sdxl.unet_of(patcher.model)
    if unet.in_channels != 4:
        raise SBAError("This is an inpainting model. Train on its base model.")
    if any(is_packed(layer) for layer in unet.modules()):
        raise SBAError(
            "Training can't unpack this model's weights (GGUF, NF4 or the like). Train on the "
            "checkpoint that it was made from, which needs no more VRAM."
        )


def is_packed(layer: nn.Module) -> bool:
    """Whether a layer's weight is in a form that only the pack that loaded it can read."""
    weight = getattr(layer, "weight", None)
    if weight is None or hasattr(layer, "convert_weight"):  # ComfyUI's own quantised layers
        return False
    return type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point()


def torch_attention(_chosen: object, *args: Any, **kwargs: Any) -> Tensor:
    """torch's own attention. Some of those that a user can choose have no backward pass."""
    return attention_pytorch(*args, **kwargs)


def checkpoint_name(patcher: Any) -> str:
    """The file that a MODEL came from, where the host kept how to load it again."""
    recipe = getattr(patcher, "cached_patcher_init", None)
    arguments = recipe[1] if recipe else ()
    return Path(str(arguments[0])).name if arguments else "SDXL"


class ComfyHost:
    """A MODEL, CLIP and VAE as the trainer uses them.

    Call it outside inference mode. The host's own models run inside, as they were loaded.
    """

    def __init__(self, patcher: Any, clip: Any, vae: Any) -> None:
        check_trainable(patcher)
        self.patcher = patcher
        self.clip = clip
        self.vae = vae
        self.device = patcher.load_device
        self.sampling = patcher.get_model_object("model_sampling")
        if isinstance(patcher.model.model_config, DemoConfig):
            self.name = demo.NAME
            self.resolution = demo.RESOLUTION
            self.guidance = demo.GUIDANCE
        else:
            self.name = checkpoint_name(patcher)
            self.resolution = 1024
            self.guidance = SDXL_GUIDANCE

    @torch.inference_mode()
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.patcher.model.process_latent_in(self.vae.encode(pixels.movedim(1, -1))).float()

    @torch.inference_mode()
    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        plain = text.replace("embedding:", "embedding :")  # the same tokens, but no file is read
        conditioning = sdxl.encode(self.clip, plain, disable_weights=True)
        return conditioning[0][0][0], sdxl.pooled_of(conditioning)

    @torch.inference_mode()
    def decode(self, latent: Tensor) -> Tensor:
        latent = self.patcher.model.process_latent_out(latent)
        pixels = self.vae.decode_tiled(latent, tile_x=64, tile_y=64, overlap=16)
        comfy.model_management.unload_all_models()
        return pixels.movedim(-1, 1).clone()

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        """A plain copy of the UNet that the host doesn't manage.

        The host could otherwise move its weights from under a CUDA graph, to make room for the VAE.
        """
        with torch.inference_mode():
            comfy.model_management.unload_all_models()
        comfy.model_management.soft_empty_cache()
        model = self.patcher.model
        config = model.model_config.unet_config | {"dtype": dtype}
        unet = UNetModel(**config, device="meta", operations=PLAIN_LAYERS)
        weights = {key: self._merged(PREFIX + key).to(dtype) for key in unet.state_dict()}
        unet.load_state_dict(weights, assign=True)
        unet.requires_grad_(False).eval()

        def label(pooled: Tensor, sizes: Tensor) -> Tensor:
            labels = []
            for row, size in zip(pooled, sizes.tolist(), strict=True):
                named = dict(zip(SIZE_NAMES, size, strict=True))
                labels.append(model.encode_adm(pooled_output=row[None], **named))
            return torch.cat(labels)

        def predict(x: Tensor, t: Tensor, context: Tensor, label: Tensor) -> Tensor:
            options = {"optimized_attention_override": torch_attention}
            return unet(x.to(dtype), t, context.to(dtype), label.to(dtype), None, options)

        return Denoiser(
            unet=unet,
            linears=linears_of(unet),
            blocks=[m for m in unet.modules() if isinstance(m, BasicTransformerBlock | ResBlock)],
            embed_time=lambda timesteps: sdxl.embed_time(unet, timesteps, dtype),
            label=label,
            predict=predict,
            alphas_cumprod=1 / (1 + self.sampling.sigmas.cpu() ** 2),
            v_prediction=isinstance(self.sampling, comfy.model_sampling.V_PREDICTION),
        )

    def _merged(self, key: str) -> Tensor:
        """One weight in fp32, dequantised and with its LoRAs. The model must be unloaded.

        The patcher's own `get_key_patches` fails on quantised layers.
        """
        stored, _, dequantise = comfy.model_patcher.get_key_weight(self.patcher.model, key)
        if key in self.patcher.backup:
            stored = self.patcher.backup[key].weight
        with torch.inference_mode():
            weight = stored.to(self.device, torch.float32, copy=True)
            if dequantise:
                weight = dequantise(weight, inplace=True)
            weight = comfy.lora.calculate_weight(self.patcher.patches.get(key, []), weight, key)
        return weight.clone()
