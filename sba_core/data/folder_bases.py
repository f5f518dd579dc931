"""With folders as bases: the captions that train each basis, and the gate that calls it up."""

import re
from collections import Counter
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from ..adapter import Gate
from ..gates.fit import PLAIN_PROMPTS, fit_gate
from .captions import with_phrase, without_phrase
from .dataset import Dataset

MAX_CAPTIONS = 32  # of each folder, to fit the gate on


def training_captions(caption: str, name: str) -> list[str]:
    """With the name and without, so that the slider also works on a prompt that lacks it."""
    return [with_phrase(caption, name), without_phrase(caption, name)]


def _calls(dataset: Dataset) -> dict[str, int | None]:
    """Texts, each with the basis that it should call up, or None for no choice.

    The gate must go by the look's name, and not by subjects that one folder happens to have.
    So each name is also put on the other folders' captions, and on prompts about anything.
    """
    names, rng = dataset.basis_names, Random(0)
    folders = [
        sorted({without_phrase(p.caption, name) for p in dataset.pictures if p.basis == k})
        for k, name in enumerate(names)
    ]
    wanted: dict[str, int | None] = {}
    for k, captions in enumerate(folders):
        telling = _telling_words(captions, [c for f in folders if f is not captions for c in f])
        for caption in rng.sample(captions, min(MAX_CAPTIONS, len(captions))):
            wanted[caption] = k if telling & _words(caption) else None
            wanted[with_phrase(caption, names[k])] = k
    neutral = [text for text, basis in wanted.items() if basis is None]
    wanted |= dict.fromkeys(PLAIN_PROMPTS)
    for k, name in enumerate(names):
        others = *rng.sample(neutral, min(12, len(neutral))), *rng.sample(PLAIN_PROMPTS, 8)
        texts = (f"{name}, {text}" if i % 2 else f"{text}, {name}" for i, text in enumerate(others))
        wanted |= dict.fromkeys((name, *texts), k)
    return wanted


def folder_gate(dataset: Dataset, pool: Callable[[str], Tensor]) -> Gate:
    """A gate on the pooled text alone."""
    wanted, count = _calls(dataset), len(dataset.basis_names)
    choices = torch.cat([torch.eye(count), torch.full((1, count), 1 / count)])
    # Guidance shows the gate an empty prompt in every step, so that weighs more than one caption.
    dropped = [pool(""), 0 * pool("")] * (1 + len(wanted) // 16)
    rows = [-1 if basis is None else basis for basis in wanted.values()] + [-1] * len(dropped)
    pooled = torch.stack([*map(pool, wanted), *dropped])
    return fit_gate(pooled, choices[rows], "softmax", 1e-5)


def _words(caption: str) -> set[str]:
    return set(re.findall(r"\w+", caption.casefold()))


def _telling_words(own: list[str], others: list[str]) -> set[str]:
    """Those in most of one folder's captions and hardly any others: its own words for its look."""
    inside, outside = (
        Counter(w for caption in group for w in _words(caption)) for group in (own, others)
    )
    return {
        w for w, n in inside.items() if n >= 0.6 * len(own) and outside[w] <= 0.05 * len(others)
    }
