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
    taken_as_it_was = trainer.parameters.start is goal.origin or (goal.origin and goal.origin.gated)
    if not taken_as_it_was:  # Otherwise its sliders keep their places.
        look = _with_named_bases(look, trainer)

    layers = {}
    for name, layer in look.layers.items():
        dtypes = [torch.float16] * len(layer)
        if goal.origin:  # Step 0 must be exactly where the run started.
            dtypes = [
                t.dtype if taken_as_it_was else torch.float32 for t in goal.origin.layers[name]
            ]
        layers[name] = Layer(*map(_stored_as, layer, dtypes))

    used = asdict(trainer.settings) | {"lr": trainer.lr, "bases": look.num_bases}
    del used["sample_prompt"]
    about = {keys.TRAINING: json.dumps(used)} | summary(look.gate, trainer.grid)
    return replace(look, layers=layers, name=goal.name, words=goal.words, metadata=about)


def _stored_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """bf16 becomes fp32, as its eight bits would round a short run's training away."""
    return tensor.half() if dtype == torch.float16 else tensor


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
