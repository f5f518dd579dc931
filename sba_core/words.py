"""Finds a look's words in a prompt: whole words, in any letter case, script or weight."""

import re
import unicodedata
from functools import lru_cache

PROMPT_SYNTAX = re.compile(r":\s*[-+]?[\d.]+\s*(?=\))|embedding:[^\s,)]+")  # weights, and files
BETWEEN_WORDS = frozenset("()[]{}\\_-")
COMMAS = re.compile(r"[,，、\n]")
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "THAI", "LAO", "KHMER", "MYANMAR")


def says(prompt: str, words: str) -> bool:
    """Whether the prompt holds any of `words`, between which are commas."""
    spoken = _spaced(prompt)
    return any(_spaced(phrase) in spoken for phrase in phrases(words))


def phrases(words: str) -> list[str]:
    """The alternatives in `words`. A look with none needs no word."""
    return [part.strip() for part in COMMAS.split(words) if _spaced(part).strip()]


@lru_cache(maxsize=256)
def _spaced(text: str) -> str:
    """The text's words and punctuation marks, with one space on both sides of each."""
    text = PROMPT_SYNTAX.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    pieces = []
    previous = ""
    for character in text:
        if unicodedata.category(character).startswith("M"):  # An accent belongs to its letter.
            pieces.append(character)
            continue
        kind = _kind(character)
        if kind != previous or kind == "alone":
            pieces.append(" ")
        if kind != "gap":
            pieces.append(character)
        previous = kind
    return f" {' '.join(''.join(pieces).split())} "


def _kind(character: str) -> str:
    """Neighbours of one kind make one word, unless that kind is `alone`.

    Chinese has no spaces, so each of its characters counts as a word. A run of katakana is one.
    """
    if character.isspace() or character in BETWEEN_WORDS:
        return "gap"
    name = unicodedata.name(character, "")
    if not character.isalnum() or name.startswith(UNSPACED_SCRIPTS):
        return "alone"
    return "katakana" if name.startswith("KATAKANA") else "letter"
