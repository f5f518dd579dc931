"""Safetensors files: read whole or not at all, and written whole or not at all."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import SBAError

MAX_TENSORS = 200_000
CHUNK = 2**20  # numbers that are copied at a time
RENAME_WAITS = (0.05, 0.1, 0.25, 0.5, 1.0)  # seconds
ABANDONED_AFTER = 3600  # seconds in which nothing was written to a partial file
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
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and metadata.

    Its data is never mapped, which would count twice as memory and lock the file on Windows.
    """
    tensors = {}
    with _opened(path) as (file, entries, metadata):
        data_start = file.tell()
        for key, entry in entries.items():
            tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])
            file.seek(data_start + entry["data_offsets"][0])
            if tensor.numel() and file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                raise SBAError(f"{path.name} was cut short while it was read.")
            tensors[key] = tensor
    return tensors, metadata


def read_header(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """As `read_tensors`, but the tensors have only their sizes and types, and no data is read."""
    tensors = {}
    with _opened(path) as (_, entries, metadata):
        for key, entry in entries.items():
            tensors[key] = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")
    return tensors, metadata


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any], dict[str, str]]]:
    """The file at the start of its data, its header's entries by name, and its metadata."""
    try:
        with safe_open(path, "pt") as checked:  # The library refuses any header that is unsound.
            count = len(checked.keys())
        if count > MAX_TENSORS:
            raise SBAError(f"{path.name} has {count} tensors; the limit is {MAX_TENSORS}.")
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            metadata = entries.pop("__metadata__", None) or {}
            for entry in entries.values():
                kind = entry["dtype"]
                if kind not in DTYPES:
                    raise SBAError(
                        f"{path.name} has numbers of the type {kind}, which can't be used."
                    )
            yield file, dict(sorted(entries.items())), metadata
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
    """Writes a safetensors file through `replacing`.

    It goes a chunk at a time from any device, where the library would first copy all of the data.
    """
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    keys = sorted(tensors, key=lambda key: (-tensors[key].itemsize, key))  # so that all are aligned
    start = 0
    for key in keys:
        tensor = tensors[key]
        end = start + tensor.nbytes
        kind = TYPE_NAMES[tensor.dtype]
        header[key] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    text += b" " * (-len(text) % 8)

    with replacing(path, durable=durable) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for chunk in _chunks(tensors[key], tensors[key].dtype):
                file.write(chunk)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the name once it is whole. A kill or a full disk leaves the old one.

    `durable` waits for the disk, which also survives a power cut.
    """
    partial = path.with_name(f".{_mark(path)}{uuid.uuid4().hex[:16]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if durable:
            _remove_abandoned(path.parent)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        _rename(partial, path)
    except OSError as error:
        raise SBAError(f"{path.name} can't be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def partial_files(folder: Path, of: Path | None = None) -> list[Path]:
    """The unfinished writes in a folder: all, or those `of` one file."""
    digits = _mark(of) + "[0-9a-f]" * 16 if of else "[0-9a-f]" * 32
    return list(folder.glob(f".{digits}.partial"))


def _mark(path: Path) -> str:
    return digest(path.name)[:16]


def _remove_abandoned(folder: Path) -> None:
    """Deletes what killed processes left."""
    for partial in partial_files(folder):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()


def _rename(source: Path, target: Path) -> None:
    """Tries for two seconds: Windows refuses while a virus scanner or a reader has either open."""
    for wait in RENAME_WAITS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(wait)
    source.replace(target)


def _chunks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """The bytes of a tensor's values in `dtype`, in order."""
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), CHUNK):
        part = flat[start : start + CHUNK]
        yield _bytes_of(torch.empty(len(part), dtype=dtype).copy_(part))


def _bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a new tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def refuse_existing(*paths: Path) -> None:
    """Raises if any of these names is taken."""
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
    """A short hash of tensors' values and other things' `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(repr(part.shape).encode())
            for chunk in _chunks(part, torch.float32):
                state.update(chunk)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]
