"""The batch for any step, as a pure function of the seed, so that a resumed run needs no state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.cache import Cache
from ..data.examples import Example, Examples
from ..data.tags import Variety
from ..errors import SBAError
from .host import Denoiser
from .settings import Settings

GOLDEN_RATIO = 0.6180339887498949


class Batch(NamedTuple):
    """The UNet's inputs for `n` pictures, and what it should answer."""

    noisy: Tensor  # [n, 4, h, w]
    timesteps: Tensor  # [n]
    context: Tensor  # [n, tokens, d]
    pooled: Tensor  # [n, d], for the gate: the caption's own, even where the UNet's is dropped
    label: Tensor  # [n, d], for the UNet, in the host's own form
    target: Tensor  # [n, 4, h, w]: the noise, or v
    weight: Tensor  # [n], of each row's loss
    mask: Tensor  # [n, 1, h, w], the weight of each place in it

    def rows(self, index: slice) -> "Batch":
        return Batch(*(tensor[index] for tensor in self))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))

    def predicted(self, denoiser: Denoiser) -> Tensor:
        return denoiser.predict(self.noisy, self.timesteps, self.context, self.label).float()

    def errors(self, denoiser: Denoiser) -> Tensor:
        """Each row's mean squared error, weighed by its mask."""
        return ((self.predicted(denoiser) - self.target).square() * self.mask).mean((1, 2, 3))


def noised(
    examples: Sequence[Example],
    texts: Sequence[tuple[Tensor, Tensor]],
    latents: Tensor,
    noise: Tensor,
    timesteps: Tensor,
    denoiser: Denoiser,
) -> Batch:
    """A batch in which all rows and places weigh the same."""
    level = denoiser.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    signal, sigma = level.sqrt(), (1 - level).sqrt()
    noisy = signal * latents + sigma * noise
    target = signal * noise - sigma * latents if denoiser.v_prediction else noise
    contexts, pooled_texts = zip(*texts, strict=True)
    context = torch.stack(contexts).float()
    pooled = torch.stack(pooled_texts).float()
    label = denoiser.label(pooled, torch.tensor([e.sizes for e in examples], dtype=torch.float32))
    weight = torch.ones(len(latents))
    mask = torch.ones(len(latents), 1, *latents.shape[2:])
    return Batch(noisy, timesteps, context, pooled, label, target, weight, mask)


def place_weights(example: Example, cache: Cache, unmasked_weight: float) -> Tensor:
    """How much each place of a picture with a mask counts, `[1, h, w]`."""
    white = cache.mask(example.mask)
    if example.latent == example.mirror:
        white = white.flip(-1)
    return white + (1 - white) * unmasked_weight


def min_snr_weights(alphas_cumprod: Tensor, gamma: float, v_prediction: bool) -> Tensor:
    """min(SNR, gamma) on the clean latent's error, restated for the model's own target."""
    snr = alphas_cumprod / (1 - alphas_cumprod)
    return snr.clamp(max=gamma) / (snr + 1) if v_prediction else (gamma / snr).clamp(max=1)


def variety_of(settings: Settings) -> Variety:
    """What `encode_dataset` must prepare for these settings."""
    return Variety(settings.flip, settings.tag_shuffle, settings.tag_dropout, settings.keep_tags)


def steps_in_epoch(examples: Examples, settings: Settings, processes: int = 1) -> int:
    """The steps of one pass over the pictures, with their repeats and regularisation."""
    batches = len(plan_epoch(examples, settings.seed, 0, settings.batch_size * processes))
    return math.ceil(batches / settings.accumulation)


def plan_epoch(examples: Examples, seed: int, epoch: int, size: int) -> list[list[Example]]:
    """Every example as often as it repeats, in batches of one shape, each as it is to be shown.

    A short batch is filled from its own bucket.
    """
    subject = [e for e in examples.train if not e.regularising for _ in range(e.repeats)]
    others = [e for e in examples.train if e.regularising for _ in range(e.repeats)]
    # As many regularisation pictures as others, each epoch going on where the last left off.
    start = epoch * len(subject) % max(1, len(others))
    regularising = islice(cycle(others), start, start + len(subject))

    shapes = defaultdict(list)
    variety = Random(f"{seed} variety {epoch}")
    for example in (*subject, *regularising):
        shown = _varied(example, variety)
        shapes[shown.sizes[-2:], shown.text.tokens].append(shown)

    plan = []
    order = Random(f"{seed} epoch {epoch}")
    for bucket in shapes.values():
        order.shuffle(bucket)
        for first in range(0, len(bucket), size):
            plan.append([bucket[place % len(bucket)] for place in range(first, first + size)])
    order.shuffle(plan)
    return plan


def _varied(example: Example, rng: Random) -> Example:
    """One showing: with one of its caption's variants, and mirrored half of the time."""
    if example.variants:
        example = replace(example, text=rng.choice(example.variants))
    if example.mirror and rng.random() < 0.5:
        example = replace(example, latent=example.mirror)
    return example


class Batches:
    """A run's batches, by their number.

    `size` is the batch of all processes together, so the split among them changes nothing.
    """

    def __init__(self, examples: Examples, denoiser: Denoiser, settings: Settings, size: int):
        varied = settings.flip or settings.tag_shuffle or settings.tag_dropout
        if varied and not any(example.caption for example in examples.train):
            raise SBAError(
                "flip, tag_shuffle and tag_dropout can't act on a dataset that is encoded already. "
                "Turn them off, or use SBA Dataset."
            )
        self.examples = examples
        self.denoiser = denoiser
        self.settings = settings
        self.size = size
        self._epoch = 0
        self._plan = plan_epoch(examples, settings.seed, 0, size)
        # Later plans may be a few batches longer or shorter, as other shapes are drawn.
        self._epoch_length = len(self._plan)

    def __getitem__(self, index: int) -> Batch:
        settings, cache = self.settings, self.examples.cache
        chosen = self._chosen(index)
        rng = Random(f"{settings.seed} batch {index}")
        generator = torch.Generator().manual_seed(rng.getrandbits(63))

        latents = torch.stack([cache.latent(example.latent) for example in chosen]).float()
        noise = torch.randn(latents.shape, generator=generator)
        noise += settings.noise_offset * torch.randn(*latents.shape[:2], 1, 1, generator=generator)
        own_texts = [cache.embedding(example.text) for example in chosen]
        texts = [self._perhaps_dropped(text, rng) for text in own_texts]
        batch = noised(chosen, texts, latents, noise, self._timesteps(index), self.denoiser)

        for row, example in enumerate(chosen):
            if example.regularising:
                batch.weight[row] = settings.regularisation_weight
            if example.mask:
                batch.mask[row] = place_weights(example, cache, settings.unmasked_weight)
        if settings.min_snr:
            levels = self.denoiser.alphas_cumprod[batch.timesteps]
            batch.weight.mul_(min_snr_weights(levels, settings.min_snr, self.denoiser.v_prediction))
        return batch._replace(pooled=torch.stack([pooled for _, pooled in own_texts]).float())

    def _chosen(self, index: int) -> list[Example]:
        epoch, place = divmod(index, self._epoch_length)
        if epoch != self._epoch:
            self._epoch = epoch
            self._plan = plan_epoch(self.examples, self.settings.seed, epoch, self.size)
        return self._plan[place % len(self._plan)]

    def _timesteps(self, index: int) -> Tensor:
        """A golden-ratio sequence, which covers the schedule evenly over any few steps."""
        first = Random(self.settings.seed).random() + index * self.size * GOLDEN_RATIO
        spread = (first % 1 + torch.arange(self.size).double() * GOLDEN_RATIO) % 1
        return (spread * len(self.denoiser.alphas_cumprod)).long()

    def _perhaps_dropped(self, text: tuple[Tensor, Tensor], rng: Random) -> tuple[Tensor, Tensor]:
        """The text itself or, for a share of rows, the empty text or zeros at the same length."""
        draw, dropout = rng.random(), self.settings.caption_dropout
        if draw >= dropout:
            return text
        context, pooled = self.examples.cache.embedding(self.examples.empty)
        # Attention gives the same result for a context that is repeated.
        context = context[torch.arange(len(text[0])) % len(context)]
        return (context, pooled) if draw < dropout / 2 else (0 * context, 0 * pooled)
