"""Decoding files in worker processes, so that a crash in a native decoder fails one case and not the server.

The workers are started with `-m`: `multiprocessing` would import app.py in each, and build the app there.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from covidapp.core.arrays import Mask
from covidapp.core.labels import LESIONS
from covidapp.core.scan import Scan
from covidapp.core.temporary import get_run_directory, set_run_directory
from covidapp.core.threads import ProgressCallback
from covidapp.errors import CovidappError, ScanError, translate_unexpected_errors

CRASH_MESSAGE = "The decoder crashed or ran out of memory. The file is probably damaged."

Result = TypeVar("Result")


class DecoderPool:
    """Starts a worker for each concurrent call, and reuses it. A worker exits when its standard input closes."""

    def __init__(self) -> None:
        self._idle_workers: list[subprocess.Popen[bytes]] = []

    def start_idle_worker(self) -> None:
        """Start a worker ahead of the first call, which would otherwise wait for its imports."""
        self._idle_workers.append(_start_worker())

    def call(self, function: Callable[[ProgressCallback], Result], progress: ProgressCallback) -> Result:
        """Call the picklable `function` in a worker. If `progress` raises, the worker is killed.

        Raises
        ------
        CovidappError
            The function's own, or a `ScanError` if the worker crashed.
        """
        worker: Any = self._acquire_worker()
        try:
            _send_message(function, worker.stdin)
            while isinstance(reply := pickle.load(worker.stdout), float):
                progress(reply)
        except BaseException as error:
            with suppress(OSError), worker:
                worker.kill()
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise ScanError(CRASH_MESSAGE) from None
            raise
        self._idle_workers.append(worker)
        if isinstance(reply, CovidappError):
            raise reply
        return reply[0]

    def _acquire_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while True:
                if (worker := self._idle_workers.pop()).poll() is None:
                    return worker
        return _start_worker()


def read_reference_mask(scan: Scan, path: Path, _progress: ProgressCallback) -> tuple[Mask, str]:
    """Return a boolean mask for `scan`, and any note on its alignment. A worker calls it without importing Gradio."""
    from covidapp.readers.mask import ASSUMED_ORIENTATION_MESSAGE, read_aligned_mask  # Slow to import.

    labels, _, is_orientation_assumed = read_aligned_mask(scan, path, LESIONS)
    return labels > 0, ASSUMED_ORIENTATION_MESSAGE if is_orientation_assumed else ""


def _start_worker() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, get_run_directory()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C in the terminal is for the server only.
        start_new_session=True,
    )


def _send_message(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def _run_worker() -> None:
    """Reply to each function with its progress as floats, and then its result in a tuple or its error."""
    import covidapp.readers.dicom.pixels  # noqa: F401

    set_run_directory(Path(sys.argv[1]))
    # What a library prints must not corrupt the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report_progress(fraction: float) -> None:
        _send_message(float(fraction), replies)

    with suppress(BrokenPipeError):
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            try:
                with translate_unexpected_errors():
                    _send_message((pickle.load(sys.stdin.buffer)(report_progress),), replies)
            except CovidappError as error:
                _send_message(error, replies)


if __name__ == "__main__":
    _run_worker()
