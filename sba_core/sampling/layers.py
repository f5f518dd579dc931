"""A model's layers during one adapted call: their own forward, and then the update."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..adapter import unwrapped
from ..errors import SBAError
from .attach import Forward
from .factors import Factors
from .fused import kernel_for

RowMap = Callable[[str, int], Tensor | None]
"""For a layer that sees another number of rows than the call has: each one's row in the call."""


def batch_changed(sign: str) -> SBAError:
    """The error for rows that can't be matched to their prompts."""
    return SBAError(
        f"Another node has changed the batch ({sign}), so SBA can't tell which prompt each belongs "
        "to. Remove that node, or connect one prompt to gate_prompt."
    )


class Group:
    """Layers that share one `Factors`. `W0 x` stays theirs, so any stored form of W0 works."""

    factors: Factors  # only during a call

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        self.name = name
        self.modules = modules
        self.row_map: RowMap | None = None
        self.inner: list[Forward] = []

    def begin(self, factors: Factors, row_map: RowMap | None) -> None:
        """Starts a call, around whichever forwards the layers have now."""
        self.factors = factors
        self.row_map = row_map
        self.inner = [module.forward for module in self.modules]

    def end(self) -> None:
        """Lets go of all that the call made."""
        vars(self).pop("factors", None)
        self.row_map = None
        self.inner = []

    def forwards(self) -> list[tuple[nn.Module, Forward]]:
        """Each layer, and its forward during a call."""
        return [(module, self._forward_of(i)) for i, module in enumerate(self.modules)]

    def _forward_of(self, i: int) -> Forward:
        # Dynamo knows a closure by its code. A partial it knows by identity, and would recompile.
        return lambda *args, **kwargs: self.forward(i, *args, **kwargs)

    def forward(self, i: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def factors_for(self, x: Tensor) -> Factors:
        rows = self.factors.rows
        if rows is None or rows == x.shape[0]:
            return self.factors
        index = self.row_map(self.name, x.shape[0]) if self.row_map else None
        if index is None:
            raise batch_changed(f"{self.name} got {x.shape[0]} pictures of a batch of {rows}")
        return self.factors.of_rows(index)


class Siblings(Group):
    """Linear layers that, unless a patch steps in, read the very same tensor, as q, k and v do.

    The first to be called does the shared work for all. The others use it if they are given that
    same tensor. If not, they have `parted`, and from then on each works alone.
    """

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        super().__init__(name, modules)
        self.parted = False
        self.shared_input: Tensor | None = None
        self.ready: dict[int, Tensor] = {}  # by layer: hidden values, or the kernel's outputs
        self.ran_ahead = False

    def end(self) -> None:
        super().end()
        self.shared_input = None
        self.ready.clear()

    def forward(self, i: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        h = self._take(i, x) if self.ready else None
        if h is not None and self.ran_ahead:
            return h
        y = self.inner[i](x, *args, **kwargs)
        if not self._may_add_in_place(x, y):
            factors = self.factors_for(x).of_layer(i)
            return y + factors.updates(x.to(factors.down.dtype)).view(y.shape).to(y.dtype)

        if h is None:
            factors = self.factors_for(x)
            if len(self.inner) > 1 and not (args or kwargs or self.parted):
                h = self._share(factors, i, x, y)
                if self.ran_ahead:
                    return h
            else:
                factors = factors.of_layer(i)
                kernel = kernel_for(factors)
                if kernel and kernel.add(x, [y], factors):
                    return y
                h = factors.hidden(x)[0]
        y.view(-1, y.shape[-1]).addmm_(h, self.factors.up[i])
        return y

    def _may_add_in_place(self, x: Tensor, y: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return False
        # Under autocast these differ, unless it changes nothing.
        return x.dtype == y.dtype == self.factors.down.dtype and y.is_contiguous()

    def _share(self, factors: Factors, first: int, x: Tensor, y: Tensor) -> Tensor:
        """Makes every layer's result ready, and returns the first's."""
        kernel = kernel_for(factors)
        if kernel:  # Calling the other layers now lets one launch serve them all.
            results = [y if i == first else forward(x) for i, forward in enumerate(self.inner)]
            alike = all(each.dtype == y.dtype and each.is_contiguous() for each in results)
            if not alike or not kernel.add(x, results, factors):
                for result, update in zip(results, factors.updates(x), strict=True):
                    result += update.view(result.shape)
        else:
            results = list(factors.hidden(x).unbind())
        self.shared_input = x
        self.ready = dict(enumerate(results))
        self.ran_ahead = kernel is not None
        return self.ready.pop(first)

    def _take(self, i: int, x: Tensor) -> Tensor | None:
        """Layer i's ready result, if it is for x. What no layer will ask for is let go at once."""
        result = self.ready.pop(i, None)
        if result is None or x is not self.shared_input:
            self.parted = True
            self.ready.clear()
            result = None
        if not self.ready:
            self.shared_input = None
        return result


class Convolution(Group):
    """One convolution. A has its kernel, stride and padding, and B works on each pixel."""

    def forward(self, i: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = self.inner[0](x, *args, **kwargs)
        factors, layer = self.factors_for(x), unwrapped(self.modules[0])
        down = factors.down[0].unflatten(1, (-1, *layer.kernel_size))
        pixels = layer._conv_forward(x.to(down.dtype), down, None).flatten(2).mT
        h = factors.activated(pixels).view(pixels.shape)
        return y + (factors.up[0].T @ h.mT).view(y.shape).to(y.dtype)
