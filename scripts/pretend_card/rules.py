"""CUDA's rules, checked at each of torch's operations."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .placement import Place, place_of, put, real_to
from .state import BrokenRule, Launch, card

aten = torch.ops.aten
# These may take their indices from the host.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size, to go on.
WAITING = {
    aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose,
    aten.nonzero, aten.masked_select, aten._unique2, aten._linalg_check_errors,
}  # fmt: skip
# A card sums these in fp32, whatever their inputs. In 16 bits, most CPUs take minutes over them.
PRODUCTS = {
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.matmul, aten.linear,
    aten.conv2d, aten.convolution, aten.convolution_backward,
}  # fmt: skip
HALVES = {torch.float16, torch.bfloat16}


class Rules(TorchDispatchMode):
    """Checks an operation's inputs, runs it on the CPU, and marks where its outputs lie."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch's guard against it slows every call.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([*args, *kwargs.values()]))
        places = [place_of(tensor) for tensor in inputs]
        if Place.CARD in places:
            _check(operation, inputs, places)
            place = Place.CARD
            card.launches += 1
        else:
            place = Place.HOST if Place.HOST in places else Place.EITHER

        output = compute(operation, args, kwargs)

        given = {_storage(tensor) for tensor in inputs}
        made = {}
        for index, tensor in enumerate(tensors_in([output])):
            if _storage(tensor) not in given:
                made[index] = put(tensor, place)
            elif place is Place.CARD and place_of(tensor) is Place.EITHER:
                put(tensor, place)
        # What the host computes during a capture is not replayed.
        if card.tape is not None and place is not Place.HOST:
            _record(Launch(operation, args, kwargs, made), card.tape)
        return output


def install() -> None:
    """In this thread and in each later one, since ComfyUI runs its nodes in a worker."""
    Rules().__enter__()
    real_run = threading.Thread.run

    def run(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(Rules())
        real_run(thread)

    threading.Thread.run = run  # type: ignore[method-assign, assignment]


def compute(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if operation.overloadpacket in PRODUCTS and "out" not in kwargs:
        dtype, *others = {tensor.dtype for tensor in tensors_in(args)}
        if dtype in HALVES and not others:
            output = operation(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
            return tree_map_only(Tensor, lambda tensor: real_to(tensor, dtype), output)
    return operation(*args, **kwargs)


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _check(operation: Any, inputs: list[Tensor], places: list[Place]) -> None:
    kind = operation.overloadpacket
    if kind in WAITING:
        card.wait(operation)
    if kind in INDEXING and any(index.dtype == torch.bool for index in inputs[1:]):
        card.wait("indexing by a mask")
    if Place.HOST not in places or kind is aten._has_compatible_shallow_copy_type:
        return
    if kind is aten.copy_ or (kind in INDEXING and places[0] is Place.CARD):
        card.wait(operation)
        return
    for tensor, place in zip(inputs, places, strict=True):
        if place is Place.HOST and tensor.ndim > 0 and tensor.numel() > 0:
            raise BrokenRule(f"{operation} expected one device, but found cuda:0 and cpu")


def _record(launch: Launch, tape: list[Launch]) -> None:
    """A lone number on the host is passed by value, so the graph keeps what it is now."""

    def frozen(tensor: Tensor) -> Tensor:
        return tensor.clone() if place_of(tensor) is Place.HOST else tensor

    if launch.made or launch.operation._schema.is_mutable:
        launch.args = tree_map_only(Tensor, frozen, launch.args)
        tape.append(launch)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0
