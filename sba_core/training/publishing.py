"""Turns trained values into a file to share: names and metadata, but no local path or caption."""

import json
from collections import Counter
from dataclasses import asdict, replace

import torch

from .. import metadata as keys
from ..adapter import Layer, Look
from ..data.examples import Examples
from ..gates.naming import name_bases
from ..gates.study import summary
from .plan import Goal
from .settings import Settings
from .trainer import Trainer

MAX_TAGS = 1000


def published_look(trainer: Trainer, goal: Goal) -> Look:
    """The trainer's look under its name and words, with how it was trained."""
    look = trainer.look()
    origin = goal.origin
    goes_on = origin is not None and origin.gate.weight is not None  # as a LoRA's has none
    # Step 0 must be exactly where the run started, so only what came in fp16 is rounded to it.
    if origin is None or (goes_on and _is_half(origin)):
        look = _in_half(look)
    if not goes_on:  # Otherwise its sliders keep their places.
        look = _with_named_bases(look, trainer)

    used = asdict(trainer.settings) | {"lr": trainer.lr, "bases": look.num_bases}
    del used["sample_prompt"]
    about = {keys.TRAINING: json.dumps(used)} | summary(look.gate, trainer.grid)
    return replace(look, name=goal.name, words=goal.words, metadata=about)


def _is_half(look: Look) -> bool:
    return all(tensor.dtype == torch.float16 for layer in look.layers.values() for tensor in layer)


def _in_half(look: Look) -> Look:
    layers = {}
    for name, (down, up, bases) in look.layers.items():
        layers[name] = Layer(down.half(), up.half(), bases.half())
    return replace(look, layers=layers)


def _with_named_bases(look: Look, trainer: Trainer) -> Look:
    """The same function, with its bases ordered and named by what its gate does."""
    gate = look.gate
    if look.basis_names or gate.weight is None:
        return look
    names = name_bases(gate, trainer.grid)
    order = list(names)
    layers = {}
    for name, layer in look.layers.items():
        layers[name] = layer._replace(bases=layer.bases[order])
    gate = replace(gate, weight=gate.weight[:, order], bias=gate.bias[:, order])
    return replace(look, layers=layers, gate=gate, basis_names=tuple(names.values()))


def for_model_managers(title: str, examples: Examples, settings: Settings) -> dict[str, str]:
    """Metadata about the dataset. Its captions are among it only if they are to be shared."""
    captions = {e.latent: e.caption for e in examples.train if not e.regularising}
    metadata = keys.model_spec("sba", title) | {
        keys.OUTPUT_NAME: title,
        keys.RESOLUTION: f"{settings.resolution}x{settings.resolution}",
        keys.PICTURE_COUNT: str(len(captions)),
    }
    if settings.share_captions:
        tags: Counter[str] = Counter()
        for caption in captions.values():
            tags.update(tag.strip() for tag in caption.split(",") if tag.strip())
        metadata[keys.CAPTIONS] = json.dumps({"dataset": dict(tags.most_common(MAX_TAGS))})
    return metadata
