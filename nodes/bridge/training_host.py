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
PLAIN_LAYERS = SimpleNamespace(
    Linear=nn.Linear,
    LayerNorm=nn.LayerNorm,
    GroupNorm=nn.GroupNorm,
    conv_nd=lambda _, *args, **kwargs: nn.Conv2d(*args, **kwargs),
)


class ComfyHost:
    """Call it outside inference mode. The host's own models run inside, as they were loaded."""

    def __init__(self, patcher: Any, clip: Any, vae: Any) -> None:
        self.patcher, self.clip, self.vae = patcher, clip, vae
        self.device = patcher.load_device
        self.sampling = patcher.get_model_object("model_sampling")
        sdxl.check_family(patcher.model, self.sampling, "Training")
        if applied_on(patcher) or patcher.injections:
            raise SBAError(
                "Training would not see the SBA adapter or bypass LoRA on this model. Connect the "
                "model from before it. An ordinary Load LoRA is fine."
            )
        if len(self.sampling.sigmas) != 1000:
            raise SBAError(
                "Training needs all 1,000 timesteps. Take the model from before LCM sampling."
            )
        if sdxl.unet_of(patcher.model).in_channels != 4:
            raise SBAError("This is an inpainting model. Train on its base model.")
        if isinstance(patcher.model.model_config, DemoConfig):
            self.name, self.resolution, self.guidance = demo.NAME, demo.RESOLUTION, demo.GUIDANCE
        else:
            _, loaded_from, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
            self.name = Path(str(next(iter(loaded_from), "SDXL"))).name
            self.resolution, self.guidance = 1024, SDXL_GUIDANCE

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
            names = "height", "width", "crop_h", "crop_w", "target_height", "target_width"
            return torch.cat([
                model.encode_adm(pooled_output=row[None], **dict(zip(names, size, strict=True)))
                for row, size in zip(pooled, sizes.tolist(), strict=True)
            ])  # fmt: skip

        def predict(x: Tensor, t: Tensor, context: Tensor, label: Tensor) -> Tensor:
            # Some of the attentions that a user can choose have no backward pass.
            options = {
                "optimized_attention_override": lambda _, *a, **k: attention_pytorch(*a, **k)
            }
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
