"""Cancellable work, and limits on how much of it runs at a time."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from covidapp.core.threads import ProgressCallback

POLL_INTERVAL_SECONDS = 0.1


class JobCancelled(BaseException):
    """Raised by a progress callback. It is no `Exception`, so that it is not reported as an error in the case."""


def create_id() -> str:
    """Return an identifier that cannot be guessed."""
    return secrets.token_hex(16)


@dataclass(eq=False)
class BackgroundJob:
    """The progress of an upload or an analysis. Setting `done_event` cancels it."""

    description: str
    fraction: float = 0.0
    id: str = field(default_factory=create_id)
    started_at: float = field(default_factory=time.monotonic)
    done_event: threading.Event = field(default_factory=threading.Event)

    def report_progress(self, fraction: float, description: str) -> None:
        """Record the progress, or raise `JobCancelled`."""
        if self.done_event.is_set():
            raise JobCancelled
        self.fraction, self.description = fraction, description


@contextmanager
def acquire_semaphore(semaphore: threading.Semaphore, progress: ProgressCallback) -> Iterator[None]:
    """Hold `semaphore`. `progress` is called while waiting for it, and can cancel the wait."""
    while not semaphore.acquire(timeout=POLL_INTERVAL_SECONDS):
        progress(0)
    try:
        yield
    finally:
        semaphore.release()
