"""Temporary directories, which hold patient data and must not outlive the process.

They are created in one run directory, next to a lock file that the process holds. A run directory whose lock is free
was left by a killed process, and the next run deletes it.
"""

import atexit
import os
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

RUN_DIRECTORY_PREFIX = "covidapp-run-"
_run_directory: Path | None = None
_creation_lock = threading.Lock()


class TemporaryDirectory:
    """A directory that is deleted when this object is garbage-collected, or when `delete` is called."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(dir=get_run_directory()))
        self.delete = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def get_run_directory() -> Path:
    """Return the parent of this process's temporary directories, creating it on first use."""
    global _run_directory
    with _creation_lock:
        if _run_directory is None or not _run_directory.is_dir():
            delete_stale_directories()
            directory = Path(tempfile.gettempdir(), RUN_DIRECTORY_PREFIX + secrets.token_hex(8))
            lock = _create_lock(directory)
            lock.acquire()
            directory.mkdir(mode=0o700)
            atexit.register(_delete_run_directory, directory, lock, os.getpid())
            _run_directory = directory
        return _run_directory


def set_run_directory(directory: Path) -> None:
    """Use the parent process's run directory in a worker, which may be killed before it can clean up."""
    global _run_directory
    _run_directory = directory


def delete_stale_directories() -> None:
    """Delete the run directories of processes that no longer exist."""
    for directory in Path(tempfile.gettempdir()).glob(f"{RUN_DIRECTORY_PREFIX}*/"):
        # OSError means that the directory is in use, or belongs to another user.
        with suppress(OSError):
            lock = _create_lock(directory)
            lock.acquire(blocking=False)
            _delete_run_directory(directory, lock, os.getpid())


@contextmanager
def create_ascii_symlink(path: Path) -> Iterator[str]:
    """Yield `path`, or a symlink to it if it is not ASCII. ITK and ONNX Runtime crash on non-UTF-8 paths."""
    if str(path).isascii() or os.name == "nt":
        yield str(path)
        return
    temporary_directory = TemporaryDirectory()
    link = temporary_directory.path / "file"
    link.symlink_to(path.absolute())
    yield str(link)


def _create_lock(directory: Path) -> "BaseFileLock":
    from filelock import FileLock  # Slow to import.

    return FileLock(directory.with_suffix(".lock"), mode=0o600, thread_local=False)


def _delete_run_directory(directory: Path, lock: "BaseFileLock", owner_pid: int) -> None:
    # A forked child inherits the exit handler, but does not own the directory.
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
