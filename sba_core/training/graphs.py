"""Replays a function as a CUDA graph: one for each shape of input, all in one memory pool."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..log import log
from .host import is_out_of_memory

MAX_GRAPHS = 64  # Each holds tens of megabytes of launches. Rarer shapes run eagerly.
# The first replay shows that the capture is whole. The second has other inputs and weights, and
# shows that none was frozen into it.
CHECKED_REPLAYS = 2
# Of a result's norm. Backward kernels add in no fixed order, so two right runs differ a little.
TOLERANCE = 0.1

Function = Callable[[Sequence[Tensor]], None]


class GraphFailed(Exception):
    """A graph can't be used, though the function itself may be sound."""


@dataclass
class Recording:
    """A captured graph, and the tensors that it reads its inputs from."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    checks_passed: int = 0

    def replay(self, inputs: Sequence[Tensor]) -> None:
        for destination, source in zip(self.inputs, inputs, strict=True):
            destination.copy_(source)
        self.graph.replay()


class Graphed:
    """Stands in for `function`, and runs it eagerly from the moment that a graph fails.

    `function` must overwrite `results` whole, draw no random numbers and change nothing else,
    because it may run extra times. Nothing in the pool then outlasts a replay, so the graphs can
    share it in any order.
    """

    def __init__(self, function: Function, device: torch.device, results: Sequence[Tensor]) -> None:
        self.function = function
        self.device = device
        self.results = results
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        self.recordings: dict[tuple[torch.Size, ...], Recording] = {}
        self.closed = False

    def __call__(self, inputs: Sequence[Tensor]) -> None:
        if not self.closed:
            try:
                self._run(inputs)
                return
            except (GraphFailed, RuntimeError) as error:
                if not isinstance(error, GraphFailed) and not is_out_of_memory(error):
                    raise
                reason = str(error).partition("\n")[0]
            # Only here has the traceback let go of the failed call's tensors.
            log.warning("Training goes on without CUDA graphs: %s", reason)
            self.close()
        self.function(inputs)

    def close(self) -> None:
        """Gives the graphs' memory back. Later calls run eagerly."""
        if self.closed:
            return
        self.closed = True
        torch.cuda.synchronize(self.device)
        for recording in self.recordings.values():
            recording.graph.reset()
        self.recordings.clear()
        torch.cuda.empty_cache()
        trim_graph_memory(self.device)

    def _run(self, inputs: Sequence[Tensor]) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        recording = self.recordings.get(shapes)
        if recording is None and len(self.recordings) == MAX_GRAPHS:
            self.function(inputs)
            return
        if recording is not None and recording.checks_passed == CHECKED_REPLAYS:
            recording.replay(inputs)
            return

        expected = self._warm_up(inputs)
        if not all(result.isfinite().all() for result in expected):
            return  # An overflow in fp16 proves nothing. The next batch of this shape will do.
        if recording is None:
            recording = self.recordings[shapes] = self._capture(inputs)
        self._check(recording, inputs, expected)

    def _warm_up(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the results of an eager run.

        Libraries choose algorithms and workspaces at their first call on a stream, which a
        capture doesn't allow. So this runs on the stream that captures.
        """
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                self.function(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
        torch.cuda.empty_cache()  # A graph can't use what the eager run has left in the cache.
        return [result.clone() for result in self.results]

    def _capture(self, inputs: Sequence[Tensor]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        static = [tensor.to(self.device, copy=True) for tensor in inputs]
        # A server's other threads ask CUDA for free memory, which must not spoil the capture.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        try:
            # A failed capture doesn't restore the stream itself.
            with torch.cuda.stream(self.stream), capture:
                self.function(static)
        except RuntimeError as error:
            raise GraphFailed(str(error)) from error
        return Recording(graph, static)

    def _check(self, recording: Recording, inputs: Sequence[Tensor], eager: list[Tensor]) -> None:
        for result in self.results:
            result.fill_(torch.nan)  # Or a replay that wrote nothing would pass.
        recording.replay(inputs)
        for replayed, expected in zip(self.results, eager, strict=True):
            agrees = (replayed - expected).norm() <= TOLERANCE * expected.norm()
            if not agrees:
                raise GraphFailed("a replay gave another answer than the same step without one.")
        recording.checks_passed += 1


def trim_graph_memory(device: torch.device) -> None:
    """Takes back what the driver keeps for graphs that are gone.

    Under cudaMallocAsync, ComfyUI's default, that is gigabytes, and torch has no call for it.
    """
    if torch.version.hip or torch.cuda.get_allocator_backend() != "cudaMallocAsync":
        return
    driver = cuda_driver()
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    handle = ctypes.c_int()
    status = driver.cuDeviceGet(ctypes.byref(handle), ordinal)
    status = status or driver.cuDeviceGraphMemTrim(handle)
    if status:
        log.warning("The driver keeps training's VRAM until a restart (CUDA error %d).", status)


def cuda_driver() -> ctypes.CDLL:
    """NVIDIA's driver library, which torch has loaded already."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
