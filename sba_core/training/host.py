"""What training needs from ComfyUI, Diffusers or any other host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..adapter import Linears
from ..data.cache import Encoders
from ..gates.study import EmbedTime

SDXL_GUIDANCE = 5.0


@dataclass(frozen=True)
class Denoiser:
    """A frozen UNet, whole on one device."""

    unet: nn.Module
    linears: Linears  # under ComfyUI's names
    blocks: list[nn.Module]  # what gradient checkpointing may wrap
    embed_time: EmbedTime
    label: Callable[[Tensor, Tensor], Tensor]  # from pooled text [n, d] and sizes [n, 6]
    predict: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # latents, t, context, label
    alphas_cumprod: Tensor  # [1000]
    v_prediction: bool

    @property
    def device(self) -> torch.device:
        return next(self.unet.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.unet.parameters()).dtype

    def z(self, timesteps: Tensor, pooled: Tensor) -> Tensor:
        return torch.cat([self.embed_time(timesteps).float(), pooled.float()], 1)

    def sample_of_weights(self) -> Tensor:
        """Enough to tell one checkpoint from another, whichever host and precision loaded it."""
        names = sorted(name for name in self.linears if name.endswith("attn2.to_v"))
        return torch.cat([self.linears[name].weight[0, :16].float().cpu() for name in names])


class Host(Encoders, Protocol):
    name: str  # the checkpoint's, without a path
    resolution: int
    guidance: float  # for sample pictures
    device: torch.device

    def decode(self, latent: Tensor) -> Tensor:
        """The inverse of `encode_pixels`. Leaves nothing in VRAM."""

    def denoiser(self, dtype: torch.dtype) -> Denoiser:
        """Takes the encoders out of VRAM and puts the UNet there."""


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
