"""Replays a function as a CUDA graph: one for each shape of input, all in one memory pool."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_GRAPHS = 64  # Each holds tens of megabytes of launches. Rarer shapes run eagerly.

Function = Callable[[Sequence[Tensor]], None]


class Graphed:
    """`function` must write its results into tensors that outlive it, and may run extra times.

    Nothing in the pool then outlasts a replay, so the graphs can share it in any order.
    """

    def __init__(self, function: Function, device: torch.device) -> None:
        self.function, self.device = function, device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self.room = MAX_GRAPHS

    def __call__(self, inputs: Sequence[Tensor]) -> None:
        key = tuple(tensor.shape for tensor in inputs)
        if key not in self.graphs and len(self.graphs) < self.room:
            try:
                self.graphs[key] = self._capture([t.to(self.device, copy=True) for t in inputs])
            except RuntimeError as error:
                logging.getLogger("sba").warning("Training goes on without CUDA graphs: %s", error)
                self.graphs.clear()
                self.room = 0
        if key not in self.graphs:
            self.function(inputs)
            return
        graph, static = self.graphs[key]
        for destination, source in zip(static, inputs, strict=True):
            destination.copy_(source)
        graph.replay()

    def _capture(self, static: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # A failed capture doesn't restore the stream itself.
            self.function(static)  # Libraries choose algorithms and workspaces at the first call.
            # A server's other threads ask CUDA for free memory, which must not spoil the capture.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                self.function(static)
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph, static
