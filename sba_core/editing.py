"""Gives an adapter's sliders and looks the names and words that someone has typed."""

from dataclasses import replace

from .adapter import Adapter
from .errors import SBAError

NO_WORDS = "-"


def with_slider_names(adapter: Adapter, typed: str) -> Adapter:
    """`typed` has a name on each line, or all on one line between commas. Gaps keep theirs."""
    old = adapter.slider_names
    lines = typed.rstrip().splitlines()
    if len(lines) == 1 and len(old) > 1:
        lines = lines[0].rstrip(",").split(",")
    names = _filled(lines, old, f"{adapter.name} has {len(old)} sliders, but {len(lines)} names")
    if len(adapter.looks) == 1 and len(old) > 1:
        return replace(adapter, looks=(replace(adapter.looks[0], basis_names=tuple(names)),))
    looks = []
    for look, name in zip(adapter.looks, names, strict=True):
        bases = look.basis_names if look.num_bases > 1 else ()  # A lone basis goes by its look.
        looks.append(replace(look, name=name, basis_names=bases))
    return replace(adapter, looks=tuple(looks))


def with_words(adapter: Adapter, typed: str) -> Adapter:
    """`typed` has a line for each look. An empty one keeps its words, and `-` takes them away."""
    old = tuple(look.words for look in adapter.looks)
    lines = typed.rstrip().splitlines()
    counts = f"{adapter.name} has {len(old)} looks, but {len(lines)} lines of trigger words"
    looks = []
    for look, words in zip(adapter.looks, _filled(lines, old, counts), strict=True):
        looks.append(replace(look, words="" if words == NO_WORDS else words))
    return replace(adapter, looks=tuple(looks))


def _filled(lines: list[str], old: tuple[str, ...], too_many: str) -> list[str]:
    if len(lines) > len(old):
        raise SBAError(f"{too_many} were given.")
    values = list(old)
    for i, line in enumerate(lines):
        values[i] = line.strip() or old[i]
    return values
