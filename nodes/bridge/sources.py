"""The looks of a LoRA or an adapter in the host's folders, for a given model."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any
from weakref import WeakValueDictionary

import folder_paths

from ...sba_core.adapter import linears_of
from ...sba_core.errors import some_of
from ...sba_core.lora.mixing import Source, adapter_source, lora_source
from ...sba_core.lora.reading import read_lora
from . import folders, sdxl

_read: WeakValueDictionary[object, Source] = WeakValueDictionary()  # while a node holds them


def read_source(folder: str, name: str, model: Any) -> Source:
    """`folder` is `loras` or `sba`."""
    sdxl.check_family(model.model, model.get_model_object("model_sampling"), name)
    unet = sdxl.unet_of(model.model)
    resnets = unet.num_res_blocks[0]
    if folder == "sba":
        return adapter_source(folders.adapter_named(name), _find_remainder, resnets)
    path, layers = folders.find_lora(name), frozenset(linears_of(unet))
    key = folders.stamp(path), layers
    source = _read.get(key)
    if source is None:
        source = _read[key] = _within(lora_source(read_lora(path, resnets)), layers)
    return source


def _within(source: Source, layers: frozenset[str]) -> Source:
    """SSD-1B and Vega have only some of SDXL's layers, and Load LoRA passes over the others."""
    (look,) = source.looks
    kept = {name: layer for name, layer in look.layers.items() if name in layers}
    if not kept or len(kept) == len(look.layers):
        return source
    note = (
        f"{source.name}: left out, as by Load LoRA, since this model has no such layer: "
        f"{some_of(look.layers.keys() - layers)}."
    )
    return replace(source, looks=(replace(look, layers=kept),), notes=(*source.notes, note))


def _find_remainder(name: str) -> Path | None:
    for folder in ("loras", "sba"):
        for listed in sorted(folder_paths.get_filename_list(folder), key=len):
            if PureWindowsPath(listed).name == name:  # which takes either kind of slash
                return folders.find(folder, listed)
    return None
