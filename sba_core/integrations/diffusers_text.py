"""Looks' host parts in Diffusers: plain text-encoder LoRAs act, and the rest is reported."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..adapter import Adapter, Layer, Look, Window, linears_of, weight_shape
from ..controls import Controls, Term, UnknownWords
from ..errors import SBAError
from ..formula import hidden
from ..log import log
from ..lora.host_parts import amount_of, sides_of, text_strengths
from ..lora.mixing import remainder_notes
from ..lora.names import layer_named
from ..lora.pieces import BIAS, as_layer, kinds_of
from ..sampling.attach import Forward, swapped

ENCODERS = ("text_encoder", "text_encoder_2")

TextBatch = Sequence[tuple[str | None, str]]
"""One call of a text encoder. Each row has its positive prompt, and its own text if a negative."""


def adapted_encoders(
    settings: Iterable[tuple[Adapter, Controls]], pipeline: Any, batches: Sequence[TextBatch]
) -> AbstractContextManager[None]:
    """Adapts the text encoders for one `encode_prompt`, which gives each of them these batches."""
    return swapped(_forwards(settings, pipeline, batches))


def report_left_out(adapter: Adapter, pipeline: Any) -> None:
    """Logs a warning for each look that can't act whole. `pipeline` may be a bare UNet."""
    for note in remainder_notes(adapter):
        log.warning(f"SBA: {note}")
    linears = _text_linears(pipeline)
    for look in adapter.looks:
        sides = sides_of(look)
        usable = _plain_layers(look, linears)
        lost = list(sides.unet.values())
        for name, pieces in sides.text.items():
            if linears and (name not in usable or BIAS in pieces):
                lost.append(pieces)
        if lost:
            kinds = ", ".join(kinds_of(*lost))
            _warn(look, f"{len(lost)} layers are left out ({kinds}). They act in ComfyUI only.")
        if sides.text and not linears:
            _warn(look, "its text encoder part is left out. Give attach the whole pipeline.")


def report_schedule(adapter: Adapter, window: Window) -> None:
    for look in adapter.looks:
        if sides_of(look).text and not (window.whole and look.window.whole):
            _warn(look, "its text encoder part can't follow a schedule, and acts at every step.")


def report_unheard(settings: Iterable[tuple[Adapter, Controls]]) -> None:
    """For embeddings that didn't come from `encode_prompt`."""
    for adapter, controls in settings:
        for term in controls.terms(adapter):
            if text_strengths(term):
                _warn(term.look, "its text encoder part is left out of embeddings made elsewhere.")


def _forwards(
    settings: Iterable[tuple[Adapter, Controls]], pipeline: Any, batches: Sequence[TextBatch]
) -> Iterator[tuple[nn.Module, Forward]]:
    for adapter, controls in settings:
        for i, term in enumerate(controls.terms(adapter)):
            strengths = text_strengths(term)
            amounts = [_amounts(adapter, term, i, batch) for batch in batches] if strengths else []
            if not any(map(any, amounts)):
                continue
            linears = _text_linears(pipeline)
            for name, layer in _plain_layers(term.look, linears).items():
                turns = iter([strengths[name] * torch.tensor(rows) for rows in amounts])
                yield linears[name], partial(_forward, linears[name].forward, layer, turns)


def _forward(inner: Forward, layer: Layer, turns: Iterator[Tensor], x: Tensor) -> Tensor:
    """`turns` has each row's strength, for each call in turn."""
    y = inner(x)
    mix = next(turns)[:, None] * layer.bases
    h = hidden(x.to(y), layer.down.to(y), mix.to(y), "none")
    return y + F.linear(h, layer.up.to(y)).view(y.shape)


def _amounts(adapter: Adapter, term: Term, look: int, batch: TextBatch) -> list[float]:
    amounts = []
    for positive, negative in batch:
        try:
            called = term.controls.called(adapter, positive, negative)[look]
        except UnknownWords:  # The UNet's first call says so, with the remedies.
            called = False
        amounts.append(amount_of(term, called))
    return amounts


def _text_linears(pipeline: Any) -> dict[str, nn.Module]:
    """Under ComfyUI's names."""
    found = {}
    for attribute in ENCODERS:
        encoder = getattr(pipeline, attribute, None)
        for name, module in linears_of(encoder).items() if encoder else ():
            layer = layer_named(f"{attribute}.{name}")
            if layer:
                found[layer] = module
    return found


def _plain_layers(look: Look, linears: dict[str, nn.Module]) -> dict[str, Layer]:
    layers = {}
    for name, pieces in sides_of(look).text.items():
        layer = as_layer(name, pieces) if name in linears else None
        if layer is None:
            continue
        if (len(layer.up), layer.down.shape[1]) != weight_shape(linears[name]):
            raise SBAError(f"{look.name} was made for another model: {name} has another size.")
        layers[name] = layer
    return layers


def _warn(look: Look, text: str) -> None:
    log.warning(f"SBA: {look.name}: {text}")
