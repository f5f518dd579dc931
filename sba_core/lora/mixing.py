"""LoRAs as looks, exactly, and the looks of several files as one adapter."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from .. import metadata as keys
from ..adapter import MAX_DIAGONAL_RANK, MAX_LOOKS, WHOLE, Adapter, Gate, HostPart, Look, Window
from ..editing import NO_WORDS
from ..errors import SBAError, some_of
from ..file_format import MAX_LABEL, MAX_WORDS, load_adapter
from ..sdxl import FAMILY
from ..storage import parse_json, read_header
from .names import is_text
from .pieces import BIAS, added, as_layer, as_tensors, by_layer, reshapes
from .reading import Lora, read_lora

MAX_STRENGTH = 100
SHARED_FACTS = (keys.MODEL_NAME, keys.PREDICTION_TYPE, keys.RESOLUTION)

FindRemainder = Callable[[str], Path | None]
"""Where the LoRA file of that name is, which a mix saved by release 0.1.0 needs."""


@dataclass(frozen=True, eq=False)
class Source:
    """The looks that one file gives a mix."""

    name: str
    looks: tuple[Look, ...]
    notes: tuple[str, ...] = ()  # on what of the file is left out
    family: str = FAMILY
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Tuning:
    """What an entry of a mix does to its file's looks."""

    strength: float = 1.0
    text_strength: float = 1.0  # of the text encoders' part, times `strength`
    words: str = ""  # replace the looks' own, unless empty
    window: Window = WHOLE  # replaces the looks' own, unless whole

    def __post_init__(self) -> None:
        for name, value in (("strength", self.strength), ("text_strength", self.text_strength)):
            if not math.fabs(value) <= MAX_STRENGTH:
                raise SBAError(f"{name} is {value}, not -{MAX_STRENGTH} to {MAX_STRENGTH}.")
        if len(self.words) > MAX_WORDS:
            raise SBAError(f"A look's words may have {MAX_WORDS} characters at most.")

    def on(self, source: Source) -> Source:
        return replace(source, looks=tuple(map(self._tuned, source.looks)))

    def _tuned(self, look: Look) -> Look:
        if self.words:
            look = replace(look, words="" if self.words == NO_WORDS else self.words)
        if not self.window.whole:
            look = replace(look, window=self.window)
        part = look.host_part
        if part:
            model_strength = part.model_strength * self.strength
            clip_strength = part.clip_strength * self.strength * self.text_strength
            look = replace(look, host_part=HostPart(part.tensors, model_strength, clip_strength))
        return _strengthened(look, self.strength)


def read_looks(path: Path, resnets_per_level: int | None = None) -> Source:
    """Of an adapter or a LoRA."""
    if path.suffix == ".safetensors" and keys.VERSION in read_header(path)[1]:
        return adapter_source(load_adapter(path), _near(path), resnets_per_level)
    return lora_source(read_lora(path, resnets_per_level))


def lora_source(lora: Lora) -> Source:
    notes = []
    if lora.strays:
        notes.append(
            f"{lora.name}: left out, as by Load LoRA, since they change no layer: "
            f"{some_of(lora.strays)}."
        )
    return Source(lora.name, (as_look(lora),), tuple(notes))


def adapter_source(
    adapter: Adapter, find: FindRemainder, resnets_per_level: int | None = None
) -> Source:
    """A mix saved by release 0.1.0 kept its host part in files of its own, which are read in."""
    looks = adapter.looks
    names = _remainder_names(adapter)
    if names:
        remainders = []
        for name in names:
            path = find(name)
            if path is None:
                raise SBAError(
                    f"{adapter.name} needs {name}, which was saved with it. "
                    "Put that file beside it or in models/loras."
                )
            remainders.append(read_lora(path, resnets_per_level))
        looks = (replace(looks[0], host_part=_as_one_part(remainders)), *looks[1:])
    return Source(adapter.name, looks, (), adapter.family, adapter.metadata)


def as_look(lora: Lora) -> Look:
    """A look with one basis and no activation. What has no such form is its host part."""
    layers, rest = {}, {}
    for name, pieces in lora.layers.items():
        try:
            layer = None if is_text(name) else as_layer(name, pieces)
        except RuntimeError:
            raise SBAError(f"{lora.name}: the matrices of {name} don't fit that layer.") from None
        if layer is None or layer.rank > MAX_DIAGONAL_RANK:
            rest[name] = pieces
            continue
        layers[name] = layer
        if BIAS in pieces:
            rest[name] = {BIAS: pieces[BIAS]}
    if not layers and not rest:
        raise SBAError(f"{lora.name} changes no layer.")
    host_part = HostPart(as_tensors(rest)) if rest else None
    name = Path(lora.name).stem[: MAX_LABEL - 3]
    return Look(layers, Gate(torch.zeros(1, 1)), "none", name, host_part=host_part)


def combine(sources: Sequence[Source]) -> Adapter:
    """All their looks, in order. Of the files' metadata it keeps no captions."""
    looks = [look for source in sources for look in source.looks]
    for source in sources:
        if source.family != sources[0].family:
            raise SBAError(f"{sources[0].name} and {source.name} are for different models.")
    _check_sizes_agree(sources)
    names = look_names([look.name for look in looks])
    named = tuple(replace(look, name=name) for look, name in zip(looks, names, strict=True))
    title = " + ".join(source.name for source in sources)
    return Adapter(named, sources[0].family, _shared_metadata(sources), title)


def look_names(names: Sequence[str]) -> list[str]:
    """A name that is repeated gets its place in the mix after it."""
    distinct = []
    for place, name in enumerate(names, 1):
        distinct.append(name if names.count(name) == 1 else f"{name[: MAX_LABEL - 3]} {place}")
    return distinct


def order_notes(looks: Sequence[Look]) -> list[str]:
    """Where a mix differs from chained Load LoRA nodes: merged looks come before unmerged ones."""
    notes = []
    for place, look in enumerate(looks):
        merged, _ = by_layer(look.host_part.tensors if look.host_part else {})
        reshaped = {name for name, pieces in merged.items() if reshapes(pieces)}
        earlier = [other.name for other in looks[:place] if reshaped & other.layers.keys()]
        if earlier:
            notes.append(
                f"{look.name} rescales the model's weights before {some_of(earlier)} is added, "
                f"so the picture is that of Load LoRA with {look.name} first."
            )
    return notes


def remainder_notes(adapter: Adapter) -> list[str]:
    """On the files that a mix saved by release 0.1.0 needs beside it."""
    notes = []
    for name in _remainder_names(adapter):
        notes.append(f"A part of {adapter.name} is in {name}. Load that as a LoRA, at strength 1.")
    return notes


def _remainder_names(adapter: Adapter) -> list[str]:
    names = parse_json(adapter.metadata.get(keys.V1_REMAINDERS))
    return [str(name)[:255] for name in names[:MAX_LOOKS]] if isinstance(names, list) else []


def _strengthened(look: Look, strength: float) -> Look:
    if strength == 1:
        return look
    layers = {}
    for name, layer in look.layers.items():
        field = "bases" if look.activation == "none" else "up"  # SiLU isn't linear in the bases.
        layers[name] = layer._replace(**{field: getattr(layer, field).float() * strength})
    return replace(look, layers=layers)


def _near(adapter: Path) -> FindRemainder:
    """Looks where the command and the Save node put remainders."""
    folders = [adapter.parent]
    folders += [above.with_name("loras") for above in adapter.parents if above.name == "sba"]

    def find(name: str) -> Path | None:
        for folder in folders:
            for path in folder.glob("*.safetensors"):
                if path.name == name:
                    return path
        return None

    return find


def _as_one_part(remainders: Sequence[Lora]) -> HostPart:
    on_layer = defaultdict(list)
    for lora in remainders:
        for name, pieces in lora.layers.items():
            on_layer[name].append(pieces)
    sums = {name: added(each) if len(each) > 1 else each[0] for name, each in on_layer.items()}
    return HostPart(as_tensors(sums))


def _check_sizes_agree(sources: Sequence[Source]) -> None:
    first_seen: dict[str, tuple[object, str]] = {}
    for source in sources:
        for look in source.looks:
            for name, layer in look.layers.items():
                sizes = len(layer.up), layer.down.shape[1:]
                other_sizes, other = first_seen.setdefault(name, (sizes, source.name))
                if sizes != other_sizes:
                    raise SBAError(
                        f"{other} and {source.name} are for different models: they disagree on "
                        f"the size of {name}."
                    )


def _shared_metadata(sources: Sequence[Source]) -> dict[str, str]:
    shared = {}
    for key in SHARED_FACTS:
        values = {source.metadata.get(key, "") for source in sources}
        if len(values) == 1 and all(values):
            shared[key] = values.pop()
    triggers = [source.metadata.get(keys.TRIGGER, "") for source in sources]
    if any(triggers):
        shared[keys.TRIGGER] = ", ".join(filter(None, triggers))
    return shared
