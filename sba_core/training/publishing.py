"""Turns the trained values into a file to share: named bases and metadata, but no local path."""

import json
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from ..adapter import Adapter, Layer, Look
from ..data.examples import Example, Examples
from ..gates.naming import name_bases
from ..gates.study import summary
from .settings import Settings

MAX_TAGS = 1000


def with_named_bases(look: Look, grid: Tensor, probes: list[Example]) -> Look:
    """The same function, with its bases ordered and named by what the gate does on `grid`."""
    gate = look.gate
    if look.basis_names or gate.weight is None:
        return look
    names = name_bases(gate, grid)
    order = list(names)
    layers = {n: layer._replace(bases=layer.bases[order]) for n, layer in look.layers.items()}
    gate = replace(gate, weight=gate.weight[:, order], bias=gate.bias[:, order])
    return replace(look, layers=layers, gate=gate, basis_names=tuple(names.values()))


def published(
    look: Look,
    grid: Tensor,
    examples: Examples,
    settings: Settings,
    facts: dict[str, str],
    output: Path,
    dtype: torch.dtype,
) -> Adapter:
    """Adds what model managers read, and `facts`."""
    pictures = {e.latent: e for e in examples.train if not e.regularising}.values()
    tags = Counter(tag.strip() for e in pictures for tag in e.caption.split(",") if tag.strip())
    used = {key: value for key, value in asdict(settings).items() if key != "sample_prompt"}
    triggers = ", ".join(filter(None, (examples.trigger, *examples.basis_names)))
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": "stable-diffusion-xl-v1-base/sba",
        "modelspec.implementation": "comfyui-sba",
        "modelspec.title": output.stem,
        "modelspec.resolution": f"{settings.resolution}x{settings.resolution}",
        "modelspec.trigger_phrase": triggers,
        "ss_output_name": output.stem,
        "ss_num_train_images": str(len(pictures)),
        "ss_tag_frequency": json.dumps({"dataset": dict(tags.most_common(MAX_TAGS))}),
    }
    about = {"sba.training": json.dumps(used | {"bases": look.num_bases})}
    layers = {n: Layer(*(t.to(dtype) for t in layer)) for n, layer in look.layers.items()}
    look = replace(look, layers=layers, metadata=about | summary(look.gate, grid))
    look = replace(look, name=output.stem, words=examples.trigger)
    return Adapter((look,), metadata=metadata | facts, name=output.name)
