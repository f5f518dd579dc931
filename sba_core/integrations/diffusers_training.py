"""Diffusers as the trainer's host: a checkpoint file, a Diffusers folder or a hub id."""

from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, StableDiffusionXLPipeline
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from safetensors import SafetensorError
from torch import Tensor

from ..errors import SBAError
from ..training.host import SDXL_GUIDANCE, Denoiser, compute_dtype
from .checkpoint_file import load_checkpoint
from .diffusers_unet import unet_linears, z_width

CHUNK = 75  # CLIP reads this many tokens at once, between a start and an end mark.


def unet_denoiser(unet: Any, alphas_cumprod: Tensor, v_prediction: bool) -> Denoiser:
    """A Diffusers UNet, frozen. Its label is the pooled text followed by the six sizes."""
    unet.requires_grad_(False).eval()
    pooled_width = z_width(unet) - unet.time_embedding.linear_2.out_features
    dtype = unet.dtype

    def predict(x: Tensor, t: Tensor, context: Tensor, label: Tensor) -> Tensor:
        added = {
            "text_embeds": label[:, :pooled_width].to(dtype),
            "time_ids": label[:, pooled_width:],
        }
        return unet(x.to(dtype), t, context.to(dtype), added_cond_kwargs=added).sample

    return Denoiser(
        unet=unet,
        linears=unet_linears(unet),
        blocks=[m for m in unet.modules() if isinstance(m, BasicTransformerBlock | ResnetBlock2D)],
        embed_time=lambda t: unet.time_embedding(unet.time_proj(t).to(dtype)),
        label=lambda pooled, sizes: torch.cat([pooled, sizes], 1),
        predict=predict,
        alphas_cumprod=alphas_cumprod,
        v_prediction=v_prediction,
    )


class Autoencoder:
    """A Diffusers VAE as the trainer uses it."""

    def __init__(self, vae: Any, device: torch.device) -> None:
        self.device = device
        # SDXL's VAE overflows in fp16.
        narrow = compute_dtype("auto", device) == torch.bfloat16
        self.vae = torch.nn.Module.to(vae, torch.bfloat16 if narrow else torch.float32)

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        vae = self.vae.to(self.device)
        latent = vae.encode((pixels * 2 - 1).to(self.device, vae.dtype)).latent_dist.mode()
        return (latent.float() * vae.config.scaling_factor).cpu()

    @torch.no_grad()
    def decode(self, latent: Tensor) -> Tensor:
        vae = self.vae.to(self.device)
        vae.tile_sample_min_size, vae.tile_latent_min_size = 512, 64  # The UNet holds the rest.
        vae.enable_tiling()
        try:
            pixels = vae.decode(latent.to(vae.dtype) / vae.config.scaling_factor).sample
            return pixels.float().cpu() / 2 + 0.5
        finally:
            vae.disable_tiling()
            vae.cpu()


class PipelineHost(Autoencoder):
    """A `StableDiffusionXLPipeline` as the trainer uses it."""

    guidance = SDXL_GUIDANCE

    def __init__(self, pipeline: Any, name: str, device: torch.device) -> None:
        super().__init__(pipeline.vae, device)
        self.pipeline = pipeline
        self.name = name
        self.resolution = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
        if pipeline.text_encoder is None or pipeline.unet.config.in_channels != 4:
            raise SBAError(f"{name} is a refiner or an inpainting model. Use its base model.")
        schedule = pipeline.scheduler.config
        if "beta_start" not in schedule:
            raise SBAError(f"{name} doesn't use SDXL's timesteps 0 to 999.")
        if schedule.prediction_type not in ("epsilon", "v_prediction"):
            raise SBAError(f"{name} is not an eps or v_prediction model, but x0 or another kind.")

    @classmethod
    def load(cls, model: str, device: torch.device, dtype: torch.dtype) -> "PipelineHost":
        path = Path(model)
        try:
            if path.is_file():
                pipeline = load_checkpoint(path, dtype)
            elif path.suffix in (".safetensors", ".ckpt"):
                raise SBAError(f"{model} does not exist.")
            else:
                pipeline = StableDiffusionXLPipeline.from_pretrained(
                    model, dtype=dtype, use_safetensors=True, add_watermarker=False
                )
        except SBAError:
            raise
        except (OSError, ValueError, LookupError, SafetensorError) as error:
            raise SBAError(f"{model} can't be loaded as an SDXL model: {error}") from None
        return cls(pipeline, path.resolve().name if path.exists() else model, device)

    def merge_lora(self, tensors: dict[str, Tensor]) -> None:
        self.pipeline.load_lora_weights(dict(tensors))
        self.pipeline.fuse_lora()
        self.pipeline.unload_lora_weights()

    @torch.no_grad()
    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        """In chunks of 75 tokens, with the first one's pooled output, as ComfyUI does."""
        pipeline = self.pipeline
        states = []
        for padding, encoder in (
            (pipeline.tokenizer.pad_token_id, pipeline.text_encoder),
            (pipeline.tokenizer_2.pad_token_id, pipeline.text_encoder_2),
        ):
            # The second tokenizer pads with "!", and would read each "!" in a text as padding.
            tokens = token_chunks(text, pipeline.tokenizer, padding).to(self.device)
            output = encoder.to(self.device)(tokens, output_hidden_states=True)
            states.append(output.hidden_states[-2].flatten(0, 1))
        return torch.cat(states, -1).cpu(), output.text_embeds[0].cpu()

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        pipeline = self.pipeline
        config = pipeline.scheduler.config
        for encoder in (pipeline.text_encoder, pipeline.text_encoder_2, self.vae):
            encoder.cpu()
        unet = torch.nn.Module.to(pipeline.unet, self.device, dtype)
        levels = DDPMScheduler.from_config(config).alphas_cumprod
        return unet_denoiser(unet, levels, config.prediction_type == "v_prediction")


def token_chunks(text: str, tokenizer: Any, padding: int) -> Tensor:
    """`[chunks, 77]` ids for a text of any length, with its brackets as plain text."""
    text = text.replace("\\(", "(").replace("\\)", ")")
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    chunks = []
    for start in range(0, max(1, len(ids)), CHUNK):
        words = ids[start : start + CHUNK]
        filler = [padding] * (CHUNK - len(words))
        chunks.append([tokenizer.bos_token_id, *words, tokenizer.eos_token_id, *filler])
    return torch.tensor(chunks)
