"""Looks' host parts as the host's own weight patches, which can be found and changed again."""

import uuid
from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import comfy.lora

from ...sba_core.adapter import HostPart, Look
from ...sba_core.errors import SBAError
from ...sba_core.lora.host_parts import sides_of
from ...sba_core.lora.names import is_text, kohya_stem
from ...sba_core.lora.pieces import as_tensors, outputs_of
from .applied import Applied

Owner = tuple[Applied, int]
"""The settings that a patch came with, and its look's place. A patch with none stays as it is."""

_names: WeakKeyDictionary[HostPart, uuid.UUID] = WeakKeyDictionary()  # Ids would be used again.


class _Patch(tuple[Any, ...]):
    """An entry of the host's `patches`, which starts with its strength."""

    owner: Owner | None


def add(patcher: Any, look: Look, strengths: Mapping[str, float], owner: Owner | None) -> list[str]:
    """Patches these layers of a fresh clone. Returns those that its model doesn't have."""
    if not strengths or look.host_part is None:
        return []
    sides, weights = sides_of(look), patcher.model.state_dict()
    name = _names.setdefault(look.host_part, uuid.uuid4())
    missing = []
    for layer, strength in strengths.items():
        pieces = sides.text[layer] if is_text(layer) else sides.unet[layer]
        key = f"{layer}.weight" if is_text(layer) else f"diffusion_model.{layer}.weight"
        if key not in weights:
            missing.append(layer)
            continue
        if outputs_of(pieces) not in (None, weights[key].shape[0]):
            raise SBAError(f"{look.name} was made for another model: {layer} has another size.")
        loaded = comfy.lora.load_lora(as_tensors({layer: pieces}), {kohya_stem(layer): key})
        for target in loaded.keys() & weights.keys():
            patch = _marked((strength, loaded[target], 1.0, None, None), owner)
            patcher.patches.setdefault(target, []).append(patch)
    _rename(patcher, (name, sorted(strengths.items())))
    return missing


def owners(patcher: Any) -> set[Owner]:
    found = set()
    for patches in patcher.patches.values():
        for patch in patches:
            if isinstance(patch, _Patch) and patch.owner:
                found.add(patch.owner)
    return found


def remove(patcher: Any, gone: Collection[Applied]) -> None:
    """Takes the patches that came with these settings off a fresh clone."""
    scale(patcher, {(applied, i): 0 for applied, i in owners(patcher) if applied in gone})


def scale(patcher: Any, amounts: Mapping[Any, float]) -> None:
    """Multiplies these owners' patches on a fresh clone. At 0 they go."""
    changes = []
    for key, patches in list(patcher.patches.items()):
        kept = []
        for place, patch in enumerate(patches):
            amount = amounts.get(patch.owner, 1) if isinstance(patch, _Patch) else 1
            if amount != 1:
                changes.append((key, place, amount))
                patch = _marked((patch[0] * amount, *patch[1:]), patch.owner)
            if amount:
                kept.append(patch)
        patcher.patches[key] = kept
        if not kept:
            del patcher.patches[key]
    if changes:
        _rename(patcher, changes)


def _marked(entry: tuple[Any, ...], owner: Owner | None) -> _Patch:
    patch = _Patch(entry)
    patch.owner = owner
    return patch


def _rename(patcher: Any, change: object) -> None:
    """The host merges anew whenever this name differs, so the same change gives the same name."""
    patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, repr(change))
