"""A look's host part under its controls: which layers it changes, and how strongly."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from .. import formula
from ..adapter import HostPart, Look, Window
from ..controls import Term
from ..errors import SBAError
from ..sdxl import block_of
from .names import is_text
from .pieces import Pieces, by_layer, kinds_of


@dataclass(frozen=True)
class Sides:
    """A host part's layers by ComfyUI's names: the UNet's, and the text encoders'."""

    unet: dict[str, Pieces]
    text: dict[str, Pieces]


_sides: WeakKeyDictionary[HostPart, Sides] = WeakKeyDictionary()  # Each slider move asks again.


def sides_of(look: Look) -> Sides:
    part = look.host_part
    if part is None:
        return Sides({}, {})
    if part not in _sides:
        try:
            layers, _ = by_layer(part.tensors)
        except SBAError as error:
            raise SBAError(f"In the look {look.name}, {error}") from None
        sides = Sides({}, {})
        for name, pieces in layers.items():
            side = sides.text if is_text(name) else sides.unet
            side[name] = pieces
        _sides[part] = sides
    return _sides[part]


def merged_kinds(look: Look) -> str:
    """What of the look only a merge into the UNet's weights can apply, in words such as `DoRA`."""
    return ", ".join(kinds_of(*sides_of(look).unet.values()))


def unet_strengths(term: Term) -> dict[str, float]:
    """By layer, when the look is called. Layers at 0 are left out."""
    part = term.look.host_part
    overall = _strength(term) * part.model_strength if part else 0
    strengths = {}
    for name in sides_of(term.look).unet:
        strength = overall * term.controls.block_weights.get(block_of(name), 1.0)
        if strength:
            strengths[name] = strength
    return strengths


def text_strengths(term: Term) -> dict[str, float]:
    """As `unet_strengths`, for the text encoders."""
    part = term.look.host_part
    strength = _strength(term) * part.clip_strength if part else 0
    return dict.fromkeys(sides_of(term.look).text, strength) if strength else {}


def amount_of(term: Term, called: bool) -> float:
    """How much of the host part acts on a prompt. It is the same at every step."""
    return formula.amount(called, 1.0, term.controls.gate_override)


def schedule_notes(terms: Sequence[Term], window: Window) -> list[str]:
    """On the parts that can't follow their schedule. Raises if none of a look can.

    `window` is the whole adapter's.
    """
    notes = []
    for term in terms:
        look = term.look
        if window.whole and (look.window.whole or term.controls.gate_override == 1):
            continue
        kinds = [merged_kinds(look)] if unet_strengths(term) else []
        kinds += ["text encoders"] if text_strengths(term) else []
        if kinds and not look.layers:
            raise SBAError(
                f"{look.name} is merged into the weights ({', '.join(kinds)}), so it can't follow "
                "start_percent and end_percent. Set them to 0 and 1, or its slider to 0."
            )
        if kinds:
            notes.append(
                f"A part of {look.name} ({', '.join(kinds)}) can't follow start_percent and "
                "end_percent, and acts at every step."
            )
    return notes


def _strength(term: Term) -> float:
    """A host part has no gate, so a lone look's sliders count as under an even one."""
    if term.basis_sliders is None or term.strength == 0:
        return term.strength
    sliders = torch.tensor(term.basis_sliders).float()
    even = torch.zeros_like(sliders)
    gain = formula.gain(even, "softmax", sliders, term.basis_override)
    return term.strength * float(gain)
