"""Safetensors files: read whole or not at all, and written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import SBAError

MAX_TENSORS = 200_000
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors and metadata. Nothing stays mapped, so the file may be replaced, on Windows too."""
    with _opened(path) as (file, keys):
        return {key: file.get_tensor(key).clone() for key in keys}, file.metadata() or {}


def read_header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """As `read_tensors`, but the tensors have only their sizes and types, and no data is read."""
    tensors = {}
    with _opened(path) as (file, keys):
        for key in keys:
            entry = file.get_slice(key)
            kind = entry.get_dtype()
            if kind not in DTYPES:
                raise SBAError(f"{path.name} has numbers of the type {kind}, which can't be used.")
            tensors[key] = torch.empty(entry.get_shape(), dtype=DTYPES[kind], device="meta")
        return tensors, file.metadata() or {}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, list[str]]]:
    """The file and its tensors' names."""
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            if len(keys) > MAX_TENSORS:
                raise SBAError(f"{path.name} has {len(keys)} tensors; the limit is {MAX_TENSORS}.")
            yield file, keys
    except SafetensorError as error:
        raise SBAError(
            f"{path.name} is not a whole safetensors file ({error}). It may be a download that "
            "was cut short, a login page or a Git LFS pointer: fetch it again."
        ) from None
    except OSError as error:
        raise SBAError(f"{path.name} can't be read: {error}") from None


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], *, durable: bool = True
) -> None:
    """Writes beside `path` and renames, so a kill or a full disk leaves the old file whole.

    `durable` waits for the disk, which also survives a power cut.
    """
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(copies, dict(metadata) or None))
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SBAError(f"{path.name} can't be written: {error}") from None
    finally:
        if partial.exists():
            partial.unlink()


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise SBAError(f"{path.name} exists already. Choose another name, or ask to overwrite.")


def parse_json(text: str | None) -> Any:
    """A stranger's metadata value, or None if it isn't JSON."""
    try:
        return json.loads(text or "")
    except (ValueError, RecursionError):
        return None


def digest(*parts: object) -> str:
    """Of tensors' values and other things' `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr(part.shape).encode())
            state.update(part.detach().float().cpu().numpy().tobytes())
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]
