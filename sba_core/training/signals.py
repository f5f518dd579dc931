"""Turns the signals that would end the process into a request to stop, so that a run can save."""

import signal
from typing import Any

ENDINGS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Each system has three of these.


class StopSignals:
    """Notes Ctrl-C, a request to terminate and a closed terminal. Use it from the main thread.

    More of them change nothing: a closing terminal and most launchers send theirs twice.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._replaced: dict[int, Any] = {}

    def catch(self) -> None:
        """Takes the handlers' places, but leaves a signal that is ignored, as under nohup."""
        for name in ENDINGS:
            number = getattr(signal, name, None)
            if number is None or number in self._replaced:
                continue
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._replaced[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Puts the handlers back, unless someone has set another since."""
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        self._replaced.clear()

    def _note(self, number: int, _frame: object) -> None:
        self.received = self.received or number
