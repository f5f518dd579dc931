"""CUDA graphs: operations recorded once, and replayed on the same tensors with no Python."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .rules import compute, tensors_in
from .state import Launch, card


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.tape: list[Launch] = []

    def replay(self) -> None:
        card.pooled = True
        card.launches += len(self.tape)
        with torch.no_grad(), _disable_current_modes():
            for launch in self.tape:
                outputs = list(tensors_in([compute(launch.operation, launch.args, launch.kwargs)]))
                for index, tensor in launch.made.items():
                    tensor.data.copy_(outputs[index])

    def reset(self) -> None:
        self.tape = []
        card.graphs.discard(id(self))

    __del__ = reset


@contextmanager
def capturing(graph: Graph, *_: object, **__: object) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`. Unlike that, it also runs what it records."""
    card.tape = graph.tape
    card.graphs.add(id(graph))
    try:
        yield
    finally:
        card.tape = None
