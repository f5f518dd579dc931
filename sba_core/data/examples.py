"""A dataset, encoded: small records that point into the cache, so that RAM doesn't grow."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from random import Random

import torch
from torch import Tensor

from ..errors import SBAError
from ..log import log
from . import identity
from .cache import Cache, Text
from .dataset import Dataset, Picture
from .notes import Note
from .pictures import Size, bucket_for, crop_for
from .tags import Variety

MAX_HELD_OUT = 16
NAMES_IN_A_WARNING = 8
NO_VARIETY = Variety()
Progress = Callable[[str, int, int], None]  # stage, done, total


@dataclass(frozen=True, slots=True)
class Example:
    """One picture with its caption. `latent`, `mirror` and `mask` are keys in the cache."""

    latent: str
    text: Text
    sizes: tuple[int, ...]  # SDXL's: original height and width, crop top and left, target size
    caption: str = ""
    repeats: int = 1
    look: str = ""  # its name, if each subfolder is one
    regularising: bool = False
    mask: str = ""
    mirror: str = ""  # the latent of the mirrored picture
    variants: tuple[Text, ...] = ()  # of the caption, which are shown in its place


@dataclass
class Examples:
    """What one run, or one look in it, trains on."""

    cache: Cache
    train: list[Example]
    identity: str  # of the pictures and captions, whatever encoded them
    held_out: list[Example] = field(default_factory=list)
    look_identities: dict[str, str] = field(default_factory=dict)  # if each subfolder is a look

    def __post_init__(self) -> None:
        self.empty = self.cache.add_caption("")

    def by_look(self) -> dict[str, "Examples"]:
        """Each look's own examples, with all that regularise. A lone look's name is ""."""
        looks = {}
        for name, own_identity in self.look_identities.items():
            train = [e for e in self.train if e.look == name or e.regularising]
            held_out = [e for e in self.held_out if e.look == name]
            looks[name] = Examples(self.cache, train, own_identity, held_out)
        return looks or {"": self}

    def with_distinct_texts(self, limit: int) -> list[Example]:
        """Up to `limit` training examples, always the same ones."""
        distinct = list({e.text: e for e in self.train if not e.regularising}.values())
        return Random(0).sample(distinct, min(limit, len(distinct)))

    def pooled(self, texts: Iterable[Text]) -> Tensor:
        """The texts' pooled embeddings, `[texts, d]`."""
        return torch.stack([self.cache.embedding(text)[1].float() for text in texts])

    def dropped(self) -> Tensor:
        """The two pooled embeddings that stand for no caption: the empty text's, and zeros."""
        empty = self.pooled([self.empty])
        return torch.cat([empty, torch.zeros_like(empty)])


def encode_dataset(
    dataset: Dataset,
    cache: Cache,
    resolution: int,
    holdout: float,
    progress: Progress,
    variety: Variety = NO_VARIETY,
) -> Examples:
    """Encodes what the cache lacks, and keeps a share `holdout` of the pictures out of training."""
    pictures = [p for p in (*dataset.pictures, *dataset.regularisation) if p.repeats]
    buckets = {picture: bucket_for(picture.size, resolution) for picture in pictures}
    _warn(dataset, buckets)

    fittings = list(buckets.items())
    latents = cache.add_pictures(fittings, partial(progress, "Encoding pictures"))
    mirrors = [""] * len(fittings)
    if variety.flip:
        mirrors = cache.add_pictures(
            fittings, partial(progress, "Encoding mirrored pictures"), True
        )
    mask_fittings = [(picture.mask, bucket) for picture, bucket in fittings if picture.mask]
    masks = iter(cache.add_masks(mask_fittings, partial(progress, "Reading masks")))

    whole, of_looks = identity.of_dataset(dataset)
    examples = Examples(cache, [], whole, look_identities=of_looks)
    held_out = _held_out(dataset.pictures, holdout)
    regularising = set(dataset.regularisation)
    for place, (picture, bucket) in enumerate(fittings):
        caption = picture.training_caption
        variants = variety.variants(caption, picture.kept_tags, f"{dataset.trigger},{picture.look}")
        example = Example(
            latents[place],
            cache.add_caption(caption),
            _sizes(picture.size, bucket),
            caption,
            picture.repeats,
            picture.look,
            picture in regularising,
            mask=next(masks) if picture.mask else "",
            mirror=mirrors[place],
            variants=tuple(map(cache.add_caption, variants)),
        )
        part = examples.held_out if picture in held_out else examples.train
        part.append(example)
        progress("Encoding captions", place + 1, len(fittings))
    return examples


def from_tensors(encoded: Iterable[tuple[Tensor, Tensor, Tensor]], cache: Cache) -> Examples:
    """Examples of latents `[4, h, w]`, contexts and pooled texts that something else has made."""
    rows = []
    for number, (latent, context, pooled) in enumerate(encoded, 1):
        size = latent.shape[2] * 8, latent.shape[1] * 8
        key = cache.add_latent(latent, f"picture {number}")
        rows.append((key, cache.add_embedding(context, pooled), _sizes(size, size)))
    if not rows:
        raise SBAError("There are no latents to train on.")
    return Examples(cache, [Example(*row) for row in rows], identity.of_tensors(rows))


def _sizes(size: Size, bucket: Size) -> tuple[int, ...]:
    left, top = crop_for(size, bucket)
    return size[1], size[0], top, left, bucket[1], bucket[0]


def _warn(dataset: Dataset, buckets: dict[Picture, Size]) -> None:
    notes = list(dataset.notes)
    small = tuple(picture.name for picture, bucket in buckets.items() if picture.is_small(bucket))
    if small:
        notes.append(Note("Small pictures will be enlarged", small))
    for note in notes:
        log.warning(note.line(NAMES_IN_A_WARNING))


def _held_out(pictures: list[Picture], share: float) -> set[Picture]:
    """Two or more pictures, or none. A look's first is never one, so that each look keeps one."""
    count = min(int(len(pictures) * share), MAX_HELD_OUT)
    if count < 2:
        return set()
    firsts = {picture.look: picture for picture in reversed(pictures) if picture.repeats}
    candidates = [picture for picture in pictures if picture is not firsts.get(picture.look)]
    return set(Random(0).sample(candidates, min(count, len(candidates))))
