"""The demo's stand-in for SDXL's text encoders: one fixed random vector for each word."""

import hashlib
import re

import torch
from torch import Tensor

from . import CONTEXT_WIDTH, POOLED_WIDTH

CHUNK = 16  # Contexts grow by whole chunks, as CLIP's grow by 77 tokens.


def word_vector(word: str) -> Tensor:
    """Signs taken from a hash, which unlike a random generator is the same in every torch."""
    digest = bytearray(hashlib.shake_128(word.encode()).digest(POOLED_WIDTH))
    return (torch.frombuffer(digest, dtype=torch.uint8) & 1) * 2.0 - 1


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def encode_text(text: str) -> tuple[Tensor, Tensor]:
    """Returns the context `[tokens, 64]` and the pooled embedding `[1280]`."""
    words = ["<start>", *words_of(text)]
    vectors = torch.stack([word_vector(word) for word in words])
    context = torch.nn.functional.pad(vectors[:, :CONTEXT_WIDTH], (0, 0, 0, -len(words) % CHUNK))
    return context, vectors.sum(0) / 3
