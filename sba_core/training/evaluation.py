"""Judges an adapter by its loss on fixed noise and by sample pictures, as real sampling runs it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapter import Adapter
from ..controls import Controls
from ..data.cache import Cache, Counter
from ..data.examples import Example
from ..sampling.stack import Stack
from ..sdxl import LAST_TIMESTEP
from .batches import noised, place_weights
from .host import Denoiser

DRAWS = 8  # timesteps for each picture
LATENT_PIXELS_AT_ONCE = 128 * 128  # a picture of one megapixel
SAMPLE_STEPS = 20

Predict = Callable[[Tensor, Tensor], Tensor]  # the noise or v, from a latent and its timestep [1]


class EncodedPrompt(NamedTuple):
    """A prompt with what the text encoders make of it."""

    text: str | None  # None where its words are unknown
    context: Tensor  # [tokens, d]
    pooled: Tensor  # [d]


class AdaptedModel:
    """A model and an adapter whose looks are called by prompts. With no adapter, the base model."""

    def __init__(
        self, denoiser: Denoiser, adapter: Adapter | None, controls: Controls | None = None
    ) -> None:
        self.denoiser = denoiser
        self.adapter = adapter
        self.controls = controls or Controls()
        self._terms = self.controls.terms(adapter) if adapter else []
        self._stacks: dict[tuple[int, ...], Stack] = {}  # by the looks in them

    def called(self, positive: str | None, negative: str = "") -> list[bool]:
        """Which looks a prompt calls. For the negative prompt's rows, give both texts."""
        return self.controls.called(self.adapter, positive, negative) if self.adapter else []

    def adapted(
        self, timesteps: Tensor, pooled: Tensor, positive: str | None = None, negative: str = ""
    ) -> AbstractContextManager[object]:
        """Adapts the model for one call, whose rows have these timesteps and pooled texts."""
        called = self.called(positive, negative)
        places = tuple(i for i, term in enumerate(self._terms) if term.may_act(called[i]))
        if not places:
            return nullcontext()
        amounts = []
        for timestep in timesteps.tolist():
            amounts.append([self._terms[i].amount(called[i], timestep) for i in places])
        return self._stack(places).adapted(self.denoiser.z(timesteps, pooled), amounts)

    def _stack(self, places: tuple[int, ...]) -> Stack:
        if places not in self._stacks:
            if len(self._stacks) == 2:  # A picture needs the positive's and the negative's.
                self._stacks.clear()
            denoiser = self.denoiser
            terms = [self._terms[i] for i in places]
            self._stacks[places] = Stack(terms, denoiser.linears, denoiser.device, denoiser.dtype)
        return self._stacks[places]


def _uncounted(done: int, total: int) -> None:
    pass


@torch.no_grad()
def fixed_noise_loss(
    examples: Sequence[Example],
    cache: Cache,
    denoiser: Denoiser,
    model: AdaptedModel,
    count: Counter = _uncounted,
    unmasked_weight: float = 0.0,
) -> float:
    """The mean denoising error, on the same noise and timesteps every time.

    Each picture gets the looks that its caption calls, and is weighed by its mask as in training.
    """
    generator = torch.Generator().manual_seed(0)
    total = 0.0
    for i, example in enumerate(examples):
        latents = cache.latent(example.latent).float().expand(DRAWS, -1, -1, -1)
        noise = torch.randn(latents.shape, generator=generator)
        places = (torch.arange(DRAWS) + (i + 0.5) / len(examples)) / DRAWS
        timesteps = (places * len(denoiser.alphas_cumprod)).long()
        texts = [cache.embedding(example.text)] * DRAWS
        batch = noised([example] * DRAWS, texts, latents, noise, timesteps, denoiser)
        if example.mask:
            batch.mask[:] = place_weights(example, cache, unmasked_weight)
        size = max(1, LATENT_PIXELS_AT_ONCE // latents[0, 0].numel())
        for start in range(0, DRAWS, size):
            rows = batch.rows(slice(start, start + size)).to(denoiser.device)
            with model.adapted(rows.timesteps, rows.pooled, example.caption or None):
                total += float(rows.errors(denoiser).sum())
        count(i + 1, len(examples))
    return total / (DRAWS * len(examples))


def sample(
    model: AdaptedModel,
    positive: EncodedPrompt,
    negative: EncodedPrompt,
    resolution: int,
    seed: int,
    guidance: float,
    steps: int = SAMPLE_STEPS,
    count: Counter = _uncounted,
) -> Tensor:
    """One square latent `[1, 4, h, w]`."""
    predict = guided(model, positive, negative, resolution, guidance)
    return ddim(predict, model.denoiser, resolution, seed, steps, count)


def guided(
    model: AdaptedModel,
    positive: EncodedPrompt,
    negative: EncodedPrompt,
    resolution: int,
    guidance: float,
) -> Predict:
    """The model's prediction under guidance.

    The negative prompt's row takes the positive's looks, and its pooled text for the gates.
    """
    denoiser = model.denoiser
    pooled = positive.pooled[None].to(denoiser.device)
    positive_inputs = _conditioning(positive, resolution, denoiser)
    negative_inputs = _conditioning(negative, resolution, denoiser)

    def predict(x: Tensor, timestep: Tensor) -> Tensor:
        with model.adapted(timestep, pooled, positive.text):
            wanted = denoiser.predict(x, timestep, *positive_inputs).float()
        if guidance == 1:
            return wanted
        with model.adapted(timestep, pooled, positive.text, negative.text or ""):
            unwanted = denoiser.predict(x, timestep, *negative_inputs).float()
        return unwanted.lerp(wanted, guidance)

    return predict


@torch.no_grad()
def ddim(
    predict: Predict,
    denoiser: Denoiser,
    resolution: int,
    seed: int,
    steps: int = SAMPLE_STEPS,
    count: Counter = _uncounted,
) -> Tensor:
    """The square latent to which `predict` leads from a seed's noise."""
    side = resolution // 8
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, 4, side, side, generator=generator).to(denoiser.device)
    timesteps = torch.linspace(LAST_TIMESTEP, 0, steps + 1).long()[:-1]
    levels = [*denoiser.alphas_cumprod[timesteps].tolist(), 1.0]
    for i, (level, next_level) in enumerate(pairwise(levels)):
        output = predict(x, timesteps[i, None].to(denoiser.device))
        x = _ddim_step(x, output, level, next_level, denoiser.v_prediction)
        count(i + 1, steps)
    return x


def _conditioning(prompt: EncodedPrompt, side: int, denoiser: Denoiser) -> tuple[Tensor, Tensor]:
    """The UNet's context and label for an uncropped square picture."""
    sizes = torch.tensor([[side, side, 0, 0, side, side]]).float()
    label = denoiser.label(prompt.pooled[None].float(), sizes)
    return prompt.context[None].to(denoiser.device), label.to(denoiser.device)


def _ddim_step(x: Tensor, output: Tensor, level: float, next_level: float, v: bool) -> Tensor:
    """A level is the signal's share of the variance. `output` is v, or else the noise."""
    signal, sigma = level**0.5, (1 - level) ** 0.5
    clean = signal * x - sigma * output if v else (x - sigma * output) / signal
    noise = (x - signal * clean) / sigma
    return next_level**0.5 * clean + (1 - next_level) ** 0.5 * noise
