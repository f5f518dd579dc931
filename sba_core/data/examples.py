"""A dataset, encoded: small records that point into the cache, so that RAM doesn't grow."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from ..errors import SBAError, some_of
from ..storage import digest
from .cache import Cache, Text
from .dataset import Dataset, Picture
from .pictures import bucket_for, crop_for

MAX_HELD_OUT = 16
Progress = Callable[[str, int, int], None]  # stage, done, total


@dataclass(frozen=True, slots=True)
class Example:
    latent: str
    text: Text
    sizes: tuple[int, ...]  # SDXL's: original height and width, crop top and left, target size
    caption: str = ""
    repeats: int = 1
    basis: int | None = None
    regularising: bool = False


@dataclass
class Examples:
    cache: Cache
    train: list[Example]
    identity: str  # of the pictures and captions, whatever encoded them
    held_out: list[Example] = field(default_factory=list)
    trigger: str = ""
    basis_names: tuple[str, ...] = ()  # with folders as bases

    def __post_init__(self) -> None:
        self.empty = self.cache.add_caption("")

    def some(self, limit: int) -> list[Example]:
        """Training examples with distinct texts, always the same ones."""
        distinct = list({e.text: e for e in self.train if not e.regularising}.values())
        return Random(0).sample(distinct, min(limit, len(distinct)))

    def pooled(self, texts: Iterable[Text]) -> Tensor:
        return torch.stack([self.cache.embedding(text)[1].float() for text in texts])

    def dropped(self) -> Tensor:
        """The two pooled embeddings that a dropped caption, or a negative prompt, may have."""
        empty = self.pooled([self.empty])
        return torch.cat([empty, torch.zeros_like(empty)])


def encode_dataset(
    dataset: Dataset, cache: Cache, resolution: int, holdout: float, progress: Progress
) -> Examples:
    pictures = [p for p in (*dataset.pictures, *dataset.regularisation) if p.repeats]
    jobs = [(picture, bucket_for(picture.size, resolution)) for picture in pictures]
    if small := [picture.name for picture, bucket in jobs if picture.is_small(bucket)]:
        logging.getLogger("sba").warning("Small pictures will be enlarged: %s", some_of(small))
    latents = cache.add_pictures(jobs, lambda *count: progress("Encoding pictures", *count))

    identity = digest([(p.digest, p.caption, p.repeats, p.basis) for p in pictures])
    examples = Examples(cache, [], identity, [], dataset.trigger, dataset.basis_names)
    held_out = _spare(dataset.pictures, holdout)
    regularising = set(dataset.regularisation)
    for done, ((picture, bucket), latent) in enumerate(zip(jobs, latents, strict=True), 1):
        sizes = (*picture.size[::-1], *crop_for(picture.size, bucket)[::-1], *bucket[::-1])
        text = cache.add_caption(picture.caption)
        facts = picture.caption, picture.repeats, picture.basis, picture in regularising
        part = examples.held_out if picture in held_out else examples.train
        part.append(Example(latent, text, sizes, *facts))
        progress("Encoding captions", done, len(jobs))
    return examples


def from_tensors(pairs: Iterable[tuple[Tensor, Tensor, Tensor]], cache: Cache) -> Examples:
    """From latents `[4, h, w]`, contexts and pooled texts that something else has encoded."""
    train = []
    for number, (latent, context, pooled) in enumerate(pairs, 1):
        size = latent.shape[1] * 8, latent.shape[2] * 8
        key = cache.add_latent(latent, f"picture {number}")
        train.append(Example(key, cache.add_embedding(context, pooled), (*size, 0, 0, *size)))
    if not train:
        raise SBAError("There are no latents to train on.")
    return Examples(cache, train, digest(train))


def _spare(pictures: list[Picture], share: float) -> set[Picture]:
    """Never a basis's first picture, so that each keeps at least one."""
    count = min(int(len(pictures) * share), MAX_HELD_OUT)
    firsts = set({p.basis: p for p in reversed(pictures) if p.repeats}.values())
    candidates = [picture for picture in pictures if picture not in firsts]
    return set(Random(0).sample(candidates, min(count, len(candidates)))) if count >= 2 else set()
