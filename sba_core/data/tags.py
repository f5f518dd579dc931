"""A caption as tags, the parts between its commas: adding a word, shuffling and leaving out."""

from collections.abc import Collection
from dataclasses import dataclass
from random import Random

from ..words import phrases, says

KEEP_MARK = "|||"  # kohya's: tags before the first mark and after the second stay as they are
VARIANTS = 4  # of each caption; they are encoded before the text encoders are unloaded


@dataclass(frozen=True)
class Variety:
    """How a picture and its caption may differ from one showing to the next."""

    flip: bool = False
    tag_shuffle: bool = False
    tag_dropout: float = 0.0
    keep_tags: int = 0

    def variants(self, caption: str, marked: Collection[str], words: str) -> list[str]:
        """Variants of a caption, always the same ones. There are none if tags aren't varied.

        These are in every variant, and are not shuffled: the first `keep_tags` tags, the `marked`
        ones, and those that say any of `words`.
        """
        if not (self.tag_shuffle or self.tag_dropout):
            return []
        tags = tags_of(caption)
        loose = []
        for place, tag in enumerate(tags):
            if place >= self.keep_tags and tag not in marked and not says(tag, words):
                loose.append(place)
        rng = Random(caption)
        return [self._variant(tags, loose, rng) or caption for _ in range(VARIANTS)]

    def _variant(self, tags: list[str], loose: list[int], rng: Random) -> str:
        sources = rng.sample(loose, len(loose)) if self.tag_shuffle else loose
        varied = list(tags)
        for place, source in zip(loose, sources, strict=True):
            varied[place] = "" if rng.random() < self.tag_dropout else tags[source]
        return ", ".join(filter(None, varied))


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def with_words(caption: str, words: str) -> str:
    """The caption with `words` before it, unless it says all of them already."""
    if not caption:
        return words
    if all(says(caption, phrase) for phrase in phrases(words)):
        return caption
    return f"{words}, {caption}"


def without_marks(written: str) -> tuple[str, frozenset[str]]:
    """The caption without its keep marks, and the tags that they keep."""
    parts = written.split(KEEP_MARK)
    if len(parts) == 1:
        return written, frozenset()
    kept = tags_of(",".join([parts[0], *parts[2:]]))
    return ", ".join(tags_of(",".join(parts))), frozenset(kept)
