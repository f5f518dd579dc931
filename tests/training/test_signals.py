import signal

from sba_core.training.signals import StopSignals


def test_signals_are_noted_and_the_handlers_put_back():
    before = signal.getsignal(signal.SIGTERM)
    interrupting = signal.signal(signal.SIGINT, signal.SIG_IGN)
    signals = StopSignals()
    try:
        signals.catch()
        signals.catch()
        signal.raise_signal(signal.SIGINT)
        assert signals.received is None
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signals.release()
        ignored = signal.signal(signal.SIGINT, interrupting)
    assert signals.received == signal.SIGTERM
    assert (signal.getsignal(signal.SIGTERM), ignored) == (before, signal.SIG_IGN)
