"""Several LoRAs as one adapter, exactly: their ranks side by side, and one diagonal basis each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..adapter import MAX_BASES, MAX_DIAGONAL_RANK, Adapter, Gate, Layer
from ..errors import SBAError
from ..file_format import MAX_LABEL, save_adapter
from ..storage import read_tensors, refuse_existing, write_tensors
from .reading import Lora

ALWAYS = 30.0  # a logit whose sigmoid is 1 in fp32


@dataclass(frozen=True, eq=False)
class Mix(Adapter):
    """An adapter that still holds, by label, the parts of its LoRAs that it can't apply."""

    remainders: tuple[tuple[str, dict[str, Tensor]], ...] = ()


def mix_loras(loras: Sequence[Lora], strengths: Sequence[float]) -> Mix:
    if not 1 <= len(loras) <= MAX_BASES:
        raise SBAError(f"A mix takes 1 to {MAX_BASES} LoRAs, not {len(loras)}.")
    names = sorted({name for lora in loras for name in lora.layers})
    if not names:
        raise SBAError(f"{loras[0].name} has no layer that an adapter can sit on. Use Load LoRA.")
    stems = [Path(lora.name).stem[: MAX_LABEL - 3] for lora in loras]
    labels = tuple(s if stems.count(s) == 1 else f"{s} {k + 1}" for k, s in enumerate(stems))
    return Mix(
        {name: _layer(name, loras, strengths) for name in names},
        Gate(torch.full((1, len(loras)), ALWAYS), rule="independent"),
        activation="none",
        basis_names=labels,
        name=" + ".join(lora.name for lora in loras),
        remainders=tuple(
            (label, lora.scaled_remainder(strength))
            for label, lora, strength in zip(labels, loras, strengths, strict=True)
            if lora.remainder and strength
        ),
    )


def _layer(name: str, loras: Sequence[Lora], strengths: Sequence[float]) -> Layer:
    present = {k: lora.layers[name] for k, lora in enumerate(loras) if name in lora.layers}
    downs, ups, _ = zip(*present.values(), strict=True)
    files = ", ".join(loras[k].name for k in present)
    if len({(down.shape[1], len(up)) for down, up in zip(downs, ups, strict=True)}) > 1:
        raise SBAError(f"{files} are for different models: they disagree on the size of {name}.")
    if (rank := sum(map(len, downs))) > MAX_DIAGONAL_RANK:
        raise SBAError(f"{files} have a rank of {rank} together; the limit is {MAX_DIAGONAL_RANK}.")
    bases, start = torch.zeros(len(loras), rank), 0
    for k, (down, _, scale) in present.items():
        bases[k, start : (start := start + len(down))] = scale * strengths[k]
    return Layer(
        torch.cat([_usual(t) for t in downs]), torch.cat([_usual(t) for t in ups], 1), bases
    )


def _usual(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.float()


def write_remainders(adapter: Adapter, stem: str, folder: Path, overwrite: bool) -> Adapter:
    """Writes a mix's remainders as LoRA files, and returns the adapter that names them."""
    if not isinstance(adapter, Mix) or not adapter.remainders:
        return adapter
    files = {folder / f"{stem}.{label}.remainder.safetensors": t for label, t in adapter.remainders}
    if not overwrite:
        refuse_existing(
            *(path for path in files if path.exists() and not _holds(path, files[path]))
        )
    for path, tensors in files.items():
        write_tensors(path, tensors, {})
    listed = {"sba.remainders": json.dumps([path.name for path in files])}
    return replace(adapter, metadata=adapter.metadata | listed)


def _holds(path: Path, tensors: dict[str, Tensor]) -> bool:
    found = read_tensors(path)[0]
    return found.keys() == tensors.keys() and all(found[k].equal(tensors[k]) for k in found)


def save_with_remainders(adapter: Adapter, path: Path, folder: Path, overwrite: bool) -> Adapter:
    if not overwrite:
        refuse_existing(path)
    adapter = replace(write_remainders(adapter, path.stem, folder, overwrite), name=path.name)
    save_adapter(adapter, path)
    return adapter
