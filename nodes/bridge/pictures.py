"""Between the host's IMAGE tensors and Pillow, and one run of its sampler."""

from collections.abc import Sequence
from typing import Any

import comfy.sample
import comfy.utils
import torch
from PIL import Image
from torch import Tensor

from ...sba_core.data.pictures import to_picture, to_pixels


def as_image(pictures: Sequence[Image.Image]) -> Tensor:
    return torch.cat([to_pixels(picture) for picture in pictures]).movedim(1, -1)


def from_image(image: Tensor) -> Image.Image:
    """The first of a batch."""
    return to_picture(image[0].movedim(-1, 0))


def sample(
    model: Any, positive: Any, negative: Any, latent: Tensor, seed: int, steps: int, cfg: float,
    sampler_name: str = "euler", scheduler: str = "normal",
) -> Tensor:  # fmt: skip
    """As KSampler would, from pure noise."""
    bar = comfy.utils.ProgressBar(steps)
    noise = comfy.sample.prepare_noise(latent, seed)
    return comfy.sample.sample(
        model, noise, steps, cfg, sampler_name, scheduler, positive, negative, latent,
        callback=lambda *_: bar.update(1), disable_pbar=True, seed=seed,
    )  # fmt: skip
