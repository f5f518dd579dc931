"""Lets a training run save when ComfyUI is told to quit."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress

from server import PromptServer

from ...sba_core.training.signals import StopSignals

PATIENCE = 10  # seconds, for the server's loop


@contextmanager
def saving_before_exit(signals: StopSignals) -> Iterator[None]:
    """Meanwhile a signal to quit is only noted. Afterwards the host's own handler gets it.

    Nodes run on a thread that dies with the process, and only the main thread can set handlers.
    """

    def hand_back() -> None:
        signals.release()
        if signals.received:  # As a callback of its own, whose KeyboardInterrupt ends the loop.
            asyncio.get_running_loop().call_soon(signal.raise_signal, signals.received)

    _in_server_loop(signals.catch)
    try:
        yield
    finally:
        _in_server_loop(hand_back)


def _in_server_loop(function: Callable[[], None]) -> None:
    """Calls it there and waits. Scripts use nodes with no server."""
    server = getattr(PromptServer, "instance", None)
    if server is None or not server.loop.is_running():
        return

    async def call() -> None:
        function()

    # A program that embeds ComfyUI may run its loop off the main thread, and keeps its signals.
    with suppress(ValueError, futures.TimeoutError):
        asyncio.run_coroutine_threadsafe(call(), server.loop).result(PATIENCE)
