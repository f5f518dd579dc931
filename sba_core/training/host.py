"""What training needs from ComfyUI, Diffusers or any other host."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from ..adapter import Linears
from ..data.cache import Encoders
from ..gates.study import EmbedTime

SDXL_GUIDANCE = 5.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
OUT_OF_MEMORY = re.compile(
    r"out of memory"  # CUDA, ROCm and MPS
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN and their kin
    r"|OUT_OF_(DEVICE_|HOST_)?MEMORY"  # Intel's runtime, and CUDA's driver
    r"|Invalid buffer size"  # MPS, for one tensor that is too large
    r"|can't allocate memory"  # the CPU
    r"|not enough (GPU video )?memory"  # the CPU on Windows, and DirectML
)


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
    """The type that the UNet runs in. `auto` is 16 bits on a card: SDXL takes 9.6 GiB in fp32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    elif device.type == "xpu":
        native = torch.xpu.is_bf16_supported()
    else:
        return torch.float32
    return torch.bfloat16 if native else torch.float16


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out, on any device.

    Only torch's own allocators raise `OutOfMemoryError`. A graph's replay, a library's workspace,
    Apple's MPS and the CPU raise a `RuntimeError` that says so in its own words.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)) is not None
