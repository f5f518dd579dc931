"""Remembers which text gave which tokens or embedding, so that it can be read back from them."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from torch import Tensor

MAX_ENTRIES = 10_000  # The least recently used is forgotten.

Signs = tuple[Hashable, ...]
"""One value for each token of an encoded text."""


class Phrasebook:
    def __init__(self) -> None:
        self._texts: OrderedDict[int, str] = OrderedDict()  # by the hash of their signs
        self._lengths: set[int] = set()

    def add(self, signs: Signs, text: str) -> None:
        self._lengths.add(len(signs))
        self._texts[hash(signs)] = text
        self._texts.move_to_end(hash(signs))
        if len(self._texts) > MAX_ENTRIES:
            self._texts.popitem(last=False)

    def opening(self, signs: Signs) -> tuple[int, str]:
        """The longest known text that `signs` begins with, after its length. 0 if none is."""
        for length in sorted(self._lengths, reverse=True):
            key = hash(signs[:length])
            if length <= len(signs) and key in self._texts:
                self._texts.move_to_end(key)
                return length, self._texts[key]
        return 0, ""


def read(signs: Signs, books: Sequence[Phrasebook]) -> str | None:
    """The known texts that were joined to make `signs`, or None if any part is unknown."""
    texts = []
    while signs:
        length, text = max((book.opening(signs) for book in books), default=(0, ""))
        if not length:
            return None
        texts.append(text)
        signs = signs[length:]
    return ", ".join(texts)


def signs_of(context: Tensor) -> Signs:
    """Of a text encoder's output `[tokens, d]`."""
    return tuple(hash(token.tobytes()) for token in context.detach().cpu().float().numpy())
