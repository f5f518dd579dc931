"""What `torch.cuda` and the driver say of the card: a 12 GiB one of the RTX 30 series."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from .graphs import Graph, capturing
from .placement import DEVICE, Place, place_named
from .state import card

NAME = "Pretend NVIDIA card"
CAPABILITY = 8, 6
MEMORY = 12 * 2**30


class Stream(nullcontext):
    """All work is done at once and in order, so there is never anything to wait for."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def wait_stream(self, other: "Stream") -> None:
        pass

    def is_capturing(self) -> bool:
        return card.tape is not None

    def synchronize(self) -> None:
        card.wait("synchronize")


class Generator(torch.Generator):
    """A CPU's generator that remembers the device that it was asked for."""

    def __new__(cls, device: Any = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self.place = place_named(device)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE if self.place is Place.CARD else torch.device("cpu")


class Profile:
    """Stands in for the profiler. Each launch takes a microsecond."""

    def __init__(self, **_: object) -> None:
        self.launches = 0

    def start(self) -> "Profile":
        self.launches = -card.launches
        return self

    def stop(self, *_: object) -> None:
        self.launches += card.launches

    def key_averages(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(self_device_time_total=self.launches)]

    __enter__ = start
    __exit__ = stop


class Driver:
    """The calls of NVIDIA's driver library that the pack makes. Each returns 0 for success."""

    def cuDeviceGet(self, handle: object, ordinal: int) -> int:
        return 0 if ordinal == 0 else 101

    def cuDeviceGraphMemTrim(self, handle: ctypes.c_int) -> int:
        card.pooled = bool(card.graphs)  # It frees only what no graph holds.
        return 0


def answer(value: object = None) -> Callable[..., Any]:
    """A function that returns `value`, whatever it is given."""
    return lambda *_, **__: value


def install() -> None:
    major, minor = CAPABILITY
    properties = SimpleNamespace(name=NAME, major=major, minor=minor, total_memory=MEMORY)
    facts = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": NAME,
        "get_device_capability": CAPABILITY,
        "is_bf16_supported": True,
        "get_allocator_backend": "cudaMallocAsync",
        "mem_get_info": (MEMORY, MEMORY),
        "cudart": SimpleNamespace(cudaHostRegister=answer(0), cudaHostUnregister=answer(0)),
        "memory_stats": defaultdict(int),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "max_memory_reserved": 0,
    }
    for name, value in facts.items():
        setattr(torch.cuda, name, answer(value))
    for name in (
        "set_device", "empty_cache", "ipc_collect", "reset_peak_memory_stats", "graph_pool_handle",
        "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state",
    ):  # fmt: skip
        setattr(torch.cuda, name, answer())
    for name in ("Stream", "current_stream", "stream", "device", "device_of"):
        setattr(torch.cuda, name, Stream)
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=capturing,
        is_current_stream_capturing=Stream().is_capturing,
        synchronize=lambda *_: card.wait("synchronize"),
    )
    vars(torch).update(Generator=Generator)
    vars(torch.profiler).update(profile=Profile)
    torch.backends.cudnn.version = answer(92400)
    vars(torch.accelerator).update(
        current_accelerator=answer(torch.device("cuda")),
        current_device_index=answer(0),
        current_stream=Stream,
        device_count=answer(1),
        empty_cache=answer(),
    )
    _install_driver()


def _install_driver() -> None:
    class Library(ctypes.CDLL):
        def __new__(cls, name: Any, *_: Any, **__: Any) -> Any:
            return Driver() if name in ("libcuda.so.1", "nvcuda.dll") else super().__new__(cls)

    vars(ctypes).update(CDLL=Library)
