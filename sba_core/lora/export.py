"""Writes an adapter's looks as LoRA files, one for each, at the settings that the user has made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import metadata as keys
from ..adapter import WHOLE, Adapter, Layer, Look, Window
from ..controls import Controls, called_anywhere
from ..errors import SBAError
from ..report.calls import reasons
from ..storage import write_tensors
from ..words import phrases
from .fitting import Sampler, Target, closest_lora
from .host_parts import amount_of, sides_of, text_strengths, unet_strengths
from .mixing import look_names
from .pieces import ALPHA, DOWN, UP, Pieces, as_tensors, reshapes, scaled

MAX_PROMPTS = 64
MAX_LOST = 0.5  # of a look's effect
MAX_CFG = 100


@dataclass(frozen=True)
class ExportPlan:
    """The file that each acting look is to become."""

    files: dict[Path, Target]
    skipped: list[str]  # a line on each of the other looks


@dataclass(frozen=True)
class Outcome:
    lines: list[str]
    lost: float  # the largest share of a written look's effect that its LoRA misses
    refused: bool  # whether some look was not written


def plan(
    adapter: Adapter,
    controls: Controls,
    prompts: Sequence[str],
    output: Path,
    window: Window = WHOLE,
) -> ExportPlan:
    """One look goes to `output`, and several to `<output>.<look>`. Raises if none acts."""
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise SBAError(f"Give 1 to {MAX_PROMPTS} prompts to export {adapter.name} with.")
    controls.check(adapter)
    called = {prompt: controls.called(adapter, prompt) for prompt in prompts}
    anywhere = called_anywhere(called.values())
    whys = reasons(adapter, controls, prompts, anywhere)
    targets, skipped = [], []
    for i, term in enumerate(controls.terms(adapter)):
        target = Target(
            term, [p for p in called if called[p][i] == anywhere[i]], anywhere[i], window
        )
        if not term.may_act(anywhere[i]):
            skipped.append(f"{term.look.name} is not exported. {whys[i]}")
        elif not _changes_a_layer(target):
            skipped.append(f"{term.look.name} is not exported. Off: it changes no layer.")
        else:
            targets.append(target)
    if not targets:
        raise SBAError(" ".join([f"No look of {adapter.name} acts.", *skipped]))
    return ExportPlan(dict(zip(_paths(targets, output), targets, strict=True)), skipped)


def export(planned: ExportPlan, sampler: Sampler) -> Outcome:
    """Raises if no look can be written."""
    lines, losses = [], []
    for path, target in planned.files.items():
        try:
            lost, advice = _write(path, target, sampler)
        except SBAError as error:
            lines.append(f"Not saved: {error}")
            continue
        name = target.term.look.name
        loss = f"It misses {lost:.0%} of {name}'s effect at CFG {sampler.cfg:g}."
        lines.append(f"Saved {path.name}. {f'It is {name} exactly.' if target.is_lora else loss}")
        lines += advice
        losses.append(lost)
    if not losses:
        raise SBAError("\n".join(lines))
    return Outcome(lines + planned.skipped, max(losses), len(losses) < len(planned.files))


def _write(path: Path, target: Target, sampler: Sampler) -> tuple[float, list[str]]:
    """Returns the share that is lost, and any lines on how to use the file."""
    look = target.term.look
    amount = amount_of(target.term, target.called)
    sides = sides_of(look)
    unet, model_strength = _host_side(sides.unet, unet_strengths(target.term), amount, look)
    text, clip_strength = _host_side(sides.text, text_strengths(target.term), amount, look)
    lora, lost = closest_lora(target, sampler)
    if not lost <= MAX_LOST:
        raise SBAError(
            f"the closest LoRA misses {lost:.0%} of {look.name}'s effect at CFG {sampler.cfg:g}. "
            "A LoRA is the same at every step and for every prompt: take away start_percent and "
            "end_percent, give prompts that are more alike, or share the adapter itself."
        )
    layers = unet | text
    for name, pieces in _pieces_of(lora, 1 / model_strength).items():
        if unet.get(name, {}).keys() & pieces.keys():
            raise SBAError(f"{look.name} has two LoRAs for {name}, and a file can hold only one.")
        layers[name] = pieces | unet.get(name, {})
    write_tensors(path, as_tensors(layers), _metadata(look, path))
    if model_strength == clip_strength == 1:
        return lost, []
    return lost, [
        f"Load it at strength_model {model_strength:g} and strength_clip {clip_strength:g}."
    ]


def _host_side(
    layers: dict[str, Pieces], strengths: dict[str, float], amount: float, look: Look
) -> tuple[dict[str, Pieces], float]:
    """The layers at their strengths, and the strength to load them at.

    That is 1, unless there is a kind such as DoRA, whose strength a file can't hold.
    """
    rigid = {strength for name, strength in strengths.items() if reshapes(layers[name])}
    if len(rigid) > 1:
        raise SBAError(f"a file can't hold block weights for {look.name}. Disconnect them.")
    load_at = rigid.pop() * amount if rigid else 1.0
    at_strength = {}
    for name, strength in strengths.items():
        at_strength[name] = scaled(layers[name], strength * amount / load_at)
    return at_strength, load_at


def _pieces_of(lora: Look, factor: float = 1.0) -> dict[str, Pieces]:
    layers = {}
    for name, layer in lora.layers.items():
        if layer.bases[0].any():
            layers[name] = _as_pieces(layer, factor)
    return layers


def _as_pieces(layer: Layer, factor: float) -> Pieces:
    """A basis that only scales goes into alpha, which leaves A and B as they are."""
    down, up, basis = layer.down, layer.up, layer.bases[0].float()
    if layer.diagonal and (basis == basis[0]).all():
        factor *= float(basis[0])
    else:
        matrix = basis.diag() if layer.diagonal else basis
        down = (matrix @ down.flatten(1).float()).view(down.shape).to(down.dtype)
    if factor < 0:  # Not every tool takes a negative alpha.
        up, factor = -up, -factor
    if down.ndim == 4:
        up = up[..., None, None]
    return {DOWN: down, UP: up, ALPHA: torch.tensor(factor * layer.rank)}


def _changes_a_layer(target: Target) -> bool:
    term = target.term
    if unet_strengths(term) or text_strengths(term):
        return True
    for name, layer in term.look.layers.items():
        if term.scale(name) and layer.up.any() and layer.bases.any():
            return True
    return False


def _paths(targets: list[Target], output: Path) -> list[Path]:
    if len(targets) == 1:
        return [output]
    plain = [re.sub(r"[^\w-]+", "_", target.term.look.name)[:40].lower() for target in targets]
    names = [name.replace(" ", ".") for name in look_names(plain)]
    return [output.with_name(f"{output.stem}.{name}.safetensors") for name in names]


def _metadata(look: Look, path: Path) -> dict[str, str]:
    metadata = keys.KOHYA_LORA | keys.model_spec("lora", path.stem) | {keys.OUTPUT_NAME: path.stem}
    if phrases(look.words):
        metadata[keys.TRIGGER] = ", ".join(phrases(look.words))
    return metadata
