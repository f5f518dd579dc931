"""What SBA reads from the host's SDXL model: its layers, and z."""

from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.model_sampling
import torch
from comfy.ldm.modules.diffusionmodules.util import timestep_embedding
from torch import Tensor

from ...sba_core.adapter import Adapter, Linears, linears_of
from ...sba_core.errors import SBAError
from ...sba_core.gates.study import EmbedTime
from ...sba_core.sdxl import FAMILY

SIZE_FEATURES = 256  # After the pooled text, `y` holds this many for each size or score.


def unet_of(model: Any) -> Any:
    return getattr(model.diffusion_model, "_orig_mod", model.diffusion_model)


def dtype_of(model: Any) -> torch.dtype:
    return model.manual_cast_dtype or model.get_dtype()


def pooled_width(model: Any) -> int:
    refiner = isinstance(model, comfy.model_base.SDXLRefiner)
    return model.adm_channels - SIZE_FEATURES * (5 if refiner else 6)


def check_family(model: Any, sampling: Any, name: str) -> None:
    if not isinstance(model, comfy.model_base.SDXL | comfy.model_base.SDXLRefiner):
        raise SBAError(f"{name} needs an SDXL model, not {type(model).__name__}.")
    schedules = comfy.model_sampling
    other_scales = schedules.ModelSamplingDiscreteEDM | schedules.StableCascadeSampling
    if not isinstance(sampling, schedules.ModelSamplingDiscrete) or isinstance(
        sampling, other_scales
    ):
        raise SBAError(
            f"{name} needs an SDXL model with the usual sampling. This one uses EDM or flow "
            "sampling, as CosXL and Playground do."
        )


def check_fit(adapter: Adapter, model: Any, sampling: Any, linears: Linears) -> None:
    check_family(model, sampling, adapter.name)
    z_width = unet_of(model).model_channels * 4 + pooled_width(model)
    adapter.check_fits(FAMILY, linears, z_width)


def check_patcher(adapter: Adapter, patcher: Any) -> None:
    """With the sampling that the patcher will have, which the shared model may not have now."""
    sampling = patcher.get_model_object("model_sampling")
    check_fit(adapter, patcher.model, sampling, linears_of(unet_of(patcher.model)))


def embed_time(unet: Any, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
    """By the live time MLP, which a LoRA may have patched."""
    return unet.time_embed(timestep_embedding(timesteps.float(), unet.model_channels).to(dtype))


def time_embedder(patcher: Any) -> EmbedTime:
    """For use outside a sampler. Each call loads the model, with its patches."""

    def embed(timesteps: Tensor) -> Tensor:
        comfy.model_management.load_models_gpu([patcher])
        model = patcher.model
        return embed_time(unet_of(model), timesteps.to(patcher.load_device), dtype_of(model))

    return embed


def encode(clip: Any, text: str, **options: Any) -> list[Any]:
    """A CONDITIONING."""
    return clip.encode_from_tokens_scheduled(clip.tokenize(text, **options))


def pooled_of(conditioning: list[Any]) -> Tensor:
    """The pooled text `[d_c]` of a CONDITIONING's first row."""
    return pooled_rows(conditioning[0][1])[0].float().cpu()


def pooled_rows(options: dict[str, Any]) -> Tensor:
    """One conditioning's pooled texts `[rows, d_c]`."""
    pooled = options.get("pooled_output")
    if pooled is None:
        raise SBAError("This conditioning is not for SDXL. Encode its prompt with an SDXL CLIP.")
    return pooled
