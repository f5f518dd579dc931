"""Safetensors files: read whole or not at all, and written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import SBAError

MAX_TENSORS = 50_000


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors and metadata. Nothing stays mapped, so the file may be replaced, on Windows too."""
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            if len(keys) > MAX_TENSORS:
                raise SBAError(f"{path.name} has {len(keys)} tensors; the limit is {MAX_TENSORS}.")
            return {key: file.get_tensor(key).clone() for key in keys}, file.metadata() or {}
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
