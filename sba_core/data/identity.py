"""Digests that tell whether a stopped run's pictures and captions are still the same.

Training states store them, so their forms are frozen: a change would strand every stopped run.
That is why they don't follow how captions are prepared, or what records are called.
"""

import hashlib
import re
from collections.abc import Iterable

from ..storage import digest
from .cache import Text
from .dataset import Dataset, Picture


def of_dataset(dataset: Dataset) -> tuple[str, dict[str, str]]:
    """The digest of the whole, and of each look, which the other looks don't change."""
    whole = []
    for picture in dataset.pictures:
        number = dataset.look_names.index(picture.look) if picture.look else None
        whole += _rows([picture], dataset.trigger, number)
    regularising = _rows(dataset.regularisation, "")

    of_looks = {}
    for name in dataset.look_names:
        own = _rows(dataset.pictures_of(name), dataset.trigger)
        of_looks[name] = digest(own + regularising)
    return digest(whole + regularising), of_looks


def of_tensors(encoded: Iterable[tuple[str, Text, tuple[int, ...]]]) -> str:
    """The digest of latents' keys, each with its text and its sizes."""
    rows = []
    for latent, text, sizes in encoded:
        rows.append(
            f"Example(latent={latent!r}, text=Text(key={text.key!r}, tokens={text.tokens}), "
            f"sizes={sizes}, caption='', repeats=1, basis=None, regularising=False)"
        )
    return hashlib.sha256(f"[{', '.join(rows)}]".encode()).hexdigest()[:32]


def with_trigger(caption: str, trigger: str) -> str:
    """The caption as digests hold it."""
    if not trigger or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def _rows(pictures: Iterable[Picture], trigger: str, look: int | None = None) -> list[object]:
    rows: list[object] = []
    for picture in pictures:
        caption = with_trigger(picture.written, trigger)
        mask = [picture.mask.digest] if picture.mask else []
        if picture.repeats:
            rows.append((picture.digest, caption, picture.repeats, look, *mask))
    return rows
