"""Stands in for the native library behind ComfyUI's dynamic VRAM, its default on NVIDIA cards.

The host's own Python runs unchanged. A model gets a range of addresses on the card, its VBAR, and
each layer's weights are brought into their part of it when the layer is first called.
"""

import ctypes
import mmap
import os
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .cuda import answer
from .placement import DEVICE

Allocation = tuple["AddressRange", int, int]  # with its number there, and its size in bytes


class AddressRange:
    """Stands in for `ModelVBAR`. Memory that is freed is lost, as it is on a card."""

    def __init__(self, size: int, device: int) -> None:
        if size == 0:  # The driver reserves no empty range.
            raise MemoryError("VBAR allocation failed")
        self.allocations = 0
        self.resident: dict[int, Tensor] = {}
        self.evictions = 0

    def alloc(self, size: int) -> Allocation:
        self.allocations += 1
        return self, self.allocations, size

    def fault(self, number: int, size: int) -> bytes:
        """Makes an allocation resident. Its signature changes whenever its contents were lost."""
        if number not in self.resident:
            self.resident[number] = torch.empty(size, dtype=torch.uint8, device=DEVICE)
        return self.evictions.to_bytes(4, "little")

    def loaded_size(self) -> int:
        return sum(memory.numel() for memory in self.resident.values())

    def free_memory(self, size: int) -> int:
        freed = self.loaded_size()
        with torch.inference_mode():
            for memory in self.resident.values():
                memory.fill_(255)  # NaN, in every floating type
        self.resident.clear()
        self.evictions += 1
        return freed

    prioritize = unpin = answer()


class CastBuffer:
    """Stands in for `VRAMBuffer`, where weights wait to be cast or patched."""

    def __init__(self, *_: object) -> None:
        pass

    def size(self) -> int:
        return 0

    def get(self, size: int, offset: int = 0) -> Allocation:
        addresses, number, _ = AddressRange(size, 0).alloc(size)
        addresses.fault(number, size)
        return addresses, number, size


class NoPinnedMemory:
    """Stands in for `HostBuffer`. The host then copies weights from where they are."""

    size = 0

    def __init__(self, *_: object) -> None:
        pass

    def extend(self, **_: object) -> None:
        raise RuntimeError("The pretend card pins no memory.")


class MappedFile:
    """Stands in for `ModelMMAP`."""

    def __init__(self, path: str) -> None:
        self.file = Path(path).open("rb")  # noqa: SIM115
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def get_file_handle(self) -> BinaryIO:
        return self.file


def read_file_to_device(
    file: BinaryIO, offset: int, size: int, stream: int, address: int, *_: Any, **__: Any
) -> None:
    ctypes.memmove(address, os.pread(file.fileno(), size, offset), size)


def as_tensor(allocation: Allocation, device: torch.device) -> Tensor:
    addresses, number, _ = allocation
    return addresses.resident[number]


def install() -> None:
    from comfy_aimdo import control, host_buffer, model_mmap, model_vbar, vram_buffer
    from comfy_aimdo import torch as aimdo_torch

    control.init = control.init_devices = answer(True)
    control.set_log_info = answer()
    model_vbar.ModelVBAR = AddressRange
    model_mmap.ModelMMAP = MappedFile
    vram_buffer.VRAMBuffer = CastBuffer
    host_buffer.HostBuffer = NoPinnedMemory
    host_buffer.read_file_to_device = read_file_to_device
    aimdo_torch.aimdo_to_tensor = as_tensor


def switch_on() -> None:
    """Does what ComfyUI's `main.py` does, for a ComfyUI that was imported without it."""
    patchers = import_module("comfy.model_patcher")
    vars(patchers).update(CoreModelPatcher=patchers.ModelPatcherDynamic)
    vars(import_module("comfy.memory_management")).update(aimdo_enabled=True)
