"""Where each tensor lies, and torch's ways to ask that and to change it."""

from collections.abc import Callable
from enum import Enum
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from .state import BrokenRule, card

DEVICE = torch.device("cuda", 0)
FROM_DATA = "tensor", "as_tensor", "asarray"
FROM_SIZES = "empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace"
RANDOM = "rand", "randn", "randint", "randperm"
LIKE = "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"
METHODS = "new_tensor", "new_empty", "new_zeros", "new_ones", "new_full"

real_device = torch._C.TensorBase.device.__get__
real_to: Callable[..., Tensor] = Tensor.to
real_tolist = Tensor.tolist
real_numpy = Tensor.numpy


class Place(Enum):
    HOST = "cpu"
    CARD = "cuda:0"
    # Made inside one of torch's C++ functions, which sees only the CPU. On a real card it would
    # lie beside that function's inputs.
    EITHER = "either"


def place_of(tensor: Tensor) -> Place:
    if not torch._C._has_storage(tensor):
        return Place.HOST
    return getattr(tensor.untyped_storage(), "place", Place.HOST)


def on_card(tensor: Tensor) -> bool:
    return place_of(tensor) is Place.CARD


def put(tensor: Tensor, place: Place) -> Tensor:
    """Marks the storage, so that all its views follow."""
    if tensor.is_meta or not torch._C._has_storage(tensor):
        return tensor
    if place is Place.CARD and tensor.dtype == torch.float64 and not card.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    tensor.untyped_storage().place = place  # type: ignore[attr-defined]
    return tensor


def place_named(device: Any) -> Place:
    return Place.CARD if torch.device(device).type == "cuda" else Place.HOST


def install() -> None:
    _device_constructors()  # `with torch.device(...)` remembers these, and needs the real ones.
    replacements = {
        "device": property(_device),
        "is_cuda": property(on_card),
        "is_cpu": property(lambda tensor: _device(tensor).type == "cpu"),
        "get_device": lambda tensor: 0 if on_card(tensor) else -1,
        "to": _to,
        "cpu": lambda tensor: _to(tensor, "cpu"),
        "cuda": lambda tensor, *_, **__: _to(tensor, DEVICE),
        "pin_memory": lambda tensor: tensor,
        "tolist": _tolist,
        "numpy": _numpy,
    }
    for name, replacement in replacements.items():
        setattr(Tensor, name, replacement)
    for name in (*FROM_DATA, *FROM_SIZES, *RANDOM, *LIKE):
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in METHODS:
        setattr(Tensor, name, _placing(getattr(Tensor, name)))


def _device(tensor: Tensor) -> torch.device:
    return DEVICE if on_card(tensor) else real_device(tensor)


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return real_to(tensor, *args, **kwargs)
    options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    source = place_of(tensor)
    target = source if device is None else place_named(device)
    if target is source:
        return real_to(tensor, copy=copy, **options)
    if Place.CARD in (source, target) and source is not Place.EITHER:
        card.wait("a copy between the host and the card")
    moved = put(real_to(tensor, "cpu", copy=True), target if target is Place.HOST else Place.EITHER)
    return put(real_to(moved, **options), target)


def _tolist(tensor: Tensor) -> Any:
    if on_card(tensor):
        card.wait("tolist")
    return real_tolist(tensor)


def _numpy(tensor: Tensor, force: bool = False) -> Any:
    if on_card(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return real_numpy(tensor, force=force)


def _placing(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`factory`, able to make its tensor on the card."""
    name = factory.__name__

    @wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        model = args[0] if args and isinstance(args[0], Tensor) else None
        if model is not None and name in ("as_tensor", "asarray"):
            return model.to(device=kwargs.get("device"), dtype=kwargs.get("dtype"))
        if kwargs.get("device") is not None:
            place = place_named(kwargs["device"])
        elif model is not None and name in (*LIKE, *METHODS):
            place = place_of(model)
        else:
            place = Place.HOST

        kwargs.pop("pin_memory", None)
        if place is Place.CARD:
            kwargs["device"] = "cpu"
            if name in (*FROM_DATA, "new_tensor"):
                card.wait("a tensor made from the host's data")
        generator = kwargs.get("generator")
        if generator is not None and place_named(generator.device) is not place:
            raise BrokenRule(f"Expected a generator for {place.value}, not {generator.device}")
        return put(factory(*args, **kwargs), place)

    return make
