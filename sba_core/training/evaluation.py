"""Judging an adapter: its loss on fixed noise, and sample pictures. Both use the fast path."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from ..adapter import Adapter
from ..controls import Controls
from ..data.cache import Cache
from ..data.examples import Example
from ..sampling.stack import Stack
from .batches import noised
from .host import Denoiser

DRAWS = 8  # timesteps for each picture
SAMPLE_STEPS = 20

Acting = Callable[[Tensor, Tensor], AbstractContextManager[object]]
"""Adapts the model for one call, given its timesteps and pooled texts."""


def acting(denoiser: Denoiser, adapter: Adapter | None, controls: Controls | None = None) -> Acting:
    if adapter is None:
        return lambda *_: nullcontext()
    terms = [term for term in (controls or Controls()).terms(adapter) if term.strength]
    stack = Stack(terms, denoiser.linears, denoiser.device, denoiser.dtype)
    return lambda timesteps, pooled: stack.adapted(denoiser.z(timesteps, pooled))


@torch.no_grad()
def fixed_noise_loss(
    examples: Sequence[Example],
    cache: Cache,
    denoiser: Denoiser,
    adapted: Acting,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> float:
    """The unweighted denoising error, on the same noise and timesteps every time."""
    generator = torch.Generator().manual_seed(0)
    total = 0.0
    for i, example in enumerate(examples):
        latents = cache.latent(example.latent).float().expand(DRAWS, -1, -1, -1)
        noise = torch.randn(latents.shape, generator=generator)
        places = (torch.arange(DRAWS) + (i + 0.5) / len(examples)) / DRAWS
        timesteps = (places * len(denoiser.alphas_cumprod)).long()
        texts = [cache.embedding(example.text)] * DRAWS
        batch = noised([example] * DRAWS, texts, latents, noise, timesteps, denoiser)
        size = max(1, 128 * 128 // latents[0, 0].numel())  # one megapixel at a time
        for start in range(0, DRAWS, size):
            rows = batch.rows(slice(start, start + size)).to(denoiser.device)
            with adapted(rows.timesteps, rows.pooled):
                total += float(rows.errors(denoiser).sum())
        progress(i + 1, len(examples))
    return total / (DRAWS * len(examples))


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    adapted: Acting,
    prompts: Sequence[tuple[Tensor, Tensor]],
    resolution: int,
    seed: int,
    guidance: float,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Tensor:
    """One square latent by DDIM with guidance. `prompts` is the negative, then the positive."""
    device, side = denoiser.device, resolution // 8
    x = torch.randn(1, 4, side, side, generator=torch.Generator().manual_seed(seed)).to(device)
    sizes = torch.tensor([[resolution, resolution, 0, 0, resolution, resolution]]).float()
    inputs = [
        [tensor.to(device) for tensor in (context[None], c[None], denoiser.label(c[None], sizes))]
        for context, c in ((context, pooled.float()) for context, pooled in prompts)
    ]
    timesteps = torch.linspace(999, 0, SAMPLE_STEPS + 1).long()[:-1]
    levels = [*denoiser.alphas_cumprod[timesteps].tolist(), 1.0]
    for i, (level, following) in enumerate(pairwise(levels)):
        t, outputs = timesteps[i, None].to(device), []
        for context, pooled, label in inputs:
            with adapted(t, pooled):
                outputs.append(denoiser.predict(x, t, context, label).float())
        output, signal, sigma = (
            outputs[0].lerp(outputs[1], guidance),
            level**0.5,
            (1 - level) ** 0.5,
        )
        clean = (
            signal * x - sigma * output if denoiser.v_prediction else (x - sigma * output) / signal
        )
        x = following**0.5 * clean + (1 - following) ** 0.5 * (x - signal * clean) / sigma
        progress(i + 1, SAMPLE_STEPS)
    return x
