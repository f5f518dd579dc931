"""The batch for any step, as a pure function of the seed, so that a resumed run needs no state."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.examples import Example, Examples
from .host import Denoiser
from .settings import Settings


class Batch(NamedTuple):
    noisy: Tensor  # [n, 4, h, w]
    timesteps: Tensor  # [n]
    context: Tensor  # [n, tokens, d]
    pooled: Tensor  # [n, d]
    label: Tensor  # [n, d], in the host's own form
    target: Tensor  # [n, 4, h, w]: the noise, or v
    weight: Tensor  # [n], of each row's loss

    def rows(self, index: slice) -> "Batch":
        return Batch(*(tensor[index] for tensor in self))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))

    def predicted(self, denoiser: Denoiser) -> Tensor:
        return denoiser.predict(self.noisy, self.timesteps, self.context, self.label).float()

    def errors(self, denoiser: Denoiser) -> Tensor:
        """Each row's mean squared error."""
        return (self.predicted(denoiser) - self.target).square().mean((1, 2, 3))


def noised(
    examples: Sequence[Example],
    texts: Sequence[tuple[Tensor, Tensor]],
    latents: Tensor,
    noise: Tensor,
    timesteps: Tensor,
    denoiser: Denoiser,
) -> Batch:
    """A batch with even weights."""
    level = denoiser.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    signal, sigma = level.sqrt(), (1 - level).sqrt()
    target = signal * noise - sigma * latents if denoiser.v_prediction else noise
    context, pooled = (torch.stack(part).float() for part in zip(*texts, strict=True))
    label = denoiser.label(pooled, torch.tensor([e.sizes for e in examples], dtype=torch.float32))
    ones = torch.ones(len(latents))
    noisy = signal * latents + sigma * noise
    return Batch(noisy, timesteps, context, pooled, label, target, ones)


def min_snr_weights(alphas_cumprod: Tensor, gamma: float, v_prediction: bool) -> Tensor:
    """min(SNR, gamma) on the clean latent's error, restated for the model's own target."""
    snr = alphas_cumprod / (1 - alphas_cumprod)
    return snr.clamp(max=gamma) / (snr + 1) if v_prediction else (gamma / snr).clamp(max=1)


class Batches:
    """`size` is the batch of all processes together, so the split among them changes nothing."""

    def __init__(self, examples: Examples, denoiser: Denoiser, settings: Settings, size: int):
        self.examples, self.denoiser, self.settings, self.size = examples, denoiser, settings, size
        shown = [e for e in examples.train if not e.regularising for _ in range(e.repeats)]
        others = [e for e in examples.train if e.regularising for _ in range(e.repeats)]
        self._shown, self._others = shown, others
        self._plans = {0: self._plan(0)}
        self._length = len(self._plans[0])

    def __getitem__(self, index: int) -> Batch:
        settings, cache = self.settings, self.examples.cache
        epoch, place = divmod(index, self._length)
        if epoch not in self._plans:
            self._plans = {epoch: self._plan(epoch)}
        plan = self._plans[epoch]
        chosen = plan[place % len(plan)]
        rng = Random(f"{settings.seed} batch {index}")
        generator = torch.Generator().manual_seed(rng.getrandbits(63))

        latents = torch.stack([cache.latent(e.latent) for e in chosen]).float()
        noise = torch.randn(latents.shape, generator=generator)
        noise += settings.noise_offset * torch.randn(*latents.shape[:2], 1, 1, generator=generator)
        # A golden-ratio sequence covers the schedule evenly over any few steps, even at batch 1.
        first = Random(settings.seed).random() + index * self.size * 0.6180339887498949
        spread = (first % 1 + torch.arange(self.size).double() * 0.6180339887498949) % 1
        timesteps = (spread * len(self.denoiser.alphas_cumprod)).long()
        texts = [self._text(example, rng) for example in chosen]
        batch = noised(chosen, texts, latents, noise, timesteps, self.denoiser)

        for row, example in enumerate(chosen):
            if example.regularising:
                batch.weight[row] = settings.regularisation_weight
        if settings.min_snr:
            levels = self.denoiser.alphas_cumprod[timesteps]
            batch.weight.mul_(min_snr_weights(levels, settings.min_snr, self.denoiser.v_prediction))
        return batch

    def _text(self, example: Example, rng: Random) -> tuple[Tensor, Tensor]:
        draw, dropout = rng.random(), self.settings.caption_dropout
        if draw >= dropout:
            return self.examples.cache.embedding(example.text)
        context, pooled = self.examples.cache.embedding(self.examples.empty)
        # Attention gives the same result for a context that is repeated.
        context = context[torch.arange(example.text.tokens) % len(context)]
        return (context, pooled) if draw < dropout / 2 else (0 * context, 0 * pooled)

    def _plan(self, epoch: int) -> list[list[Example]]:
        """Every example once, in batches of one shape. A short batch repeats its bucket."""
        rng = Random(f"{self.settings.seed} epoch {epoch}")
        # As many regularisation pictures as others, each epoch going on where the last left off.
        start = epoch * len(self._shown) % max(1, len(self._others))
        others = islice(cycle(self._others), start, start + len(self._shown))
        shapes = defaultdict(list)
        for example in (*self._shown, *others):
            shapes[example.sizes[-2:], example.text.tokens].append(example)
        plan = []
        for bucket in shapes.values():
            rng.shuffle(bucket)
            for i in range(0, len(bucket), self.size):
                plan.append([bucket[(i + j) % len(bucket)] for j in range(self.size)])
        rng.shuffle(plan)
        return plan
