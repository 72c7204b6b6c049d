"""Graceful shutdown on termination signals."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Windows has only some of these.
_TERMINATION_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGXCPU", "SIGUSR1", "SIGUSR2", "SIGALRM")


@contextmanager
def handle_termination_signals(
    on_signal: Callable[[int], object] = lambda number: sys.exit(128 + number),
) -> Iterator[None]:
    """Call `on_signal` instead of exiting without cleanup. A signal that is ignored, as under nohup, stays ignored."""
    signal_numbers = [getattr(signal, name) for name in _TERMINATION_SIGNALS if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread can set handlers.
        signal_numbers = []
    previous_handlers = {
        number: signal.signal(number, lambda received, _: on_signal(received))
        for number in signal_numbers
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
