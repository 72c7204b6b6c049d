"""Deleting the files in Gradio's cache: the HTTP API's uploads and archives, and the remains of failed uploads.

Gradio stores equal uploads once, so a file that one call has finished with may belong to another that is still queued.
Uploads are therefore deleted only after the API has been idle for the grace period.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from covidapp.ui.state import store
from covidapp.ui.state.jobs import create_id

# The start of the names under which upload.js sends the chunks of a page's upload.
CHUNK_PREFIX = "covidapp-chunk-"
# A chunk is moved out of the cache as soon as the page confirms it, which a lost connection can delay.
CHUNK_TIMEOUT_SECONDS = 120


class UploadCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._running_call_count, self._last_call_at = 0, 0.0
        self._used_uploads: set[Path] = set()
        self._result_directories: defaultdict[str, list[Path]] = defaultdict(list)
        self._disconnected_at: dict[str, float] = {}

    @contextmanager
    def track_call(self, client_id: str, uploads: Iterable[Path]) -> Iterator[Path]:
        """Keep `uploads` during an API call, and yield a directory for its results."""
        directory = self.directory / create_id()
        with self._lock:
            directory.mkdir()
            self._running_call_count += 1
            self._used_uploads.update(uploads)
            self._result_directories[client_id].append(directory)
            self._disconnected_at.pop(client_id, None)
        try:
            yield directory
        finally:
            with self._lock:
                self._running_call_count, self._last_call_at = self._running_call_count - 1, time.time()

    def disconnect_client(self, client_id: str) -> None:
        with self._lock:
            if client_id in self._result_directories:
                self._disconnected_at[client_id] = time.time()

    def is_abandoned(self, client_id: str, now: float) -> bool:
        """Whether the client disconnected more than the grace period ago."""
        return now > self._disconnected_at.get(client_id, now) + store.GRACE_PERIOD_SECONDS

    def delete_expired(self, now: float) -> None:
        with self._lock:
            ages = {path: now - modified_at for path, modified_at in self._list_modification_times()}
            expired = {path for path, age in ages.items() if age > store.IDLE_TIMEOUT_SECONDS}
            chunks = {path for path in ages if path.name.startswith(CHUNK_PREFIX)}
            expired |= {path for path in chunks if ages[path] > CHUNK_TIMEOUT_SECONDS}
            file_ages = [age for path, age in ages.items() if path not in chunks and path.is_file()]
            if (
                not self._running_call_count
                and min([now - self._last_call_at, *file_ages]) > store.GRACE_PERIOD_SECONDS
            ):
                # An interrupted upload leaves its partial file at the top level, and a finished one an empty directory.
                expired |= self._used_uploads | {
                    path
                    for path, age in ages.items()
                    if path.parent == self.directory and age > store.GRACE_PERIOD_SECONDS
                }
                for client_id in [item for item in self._disconnected_at if self.is_abandoned(item, now)]:
                    expired.update(path for item in self._result_directories.pop(client_id) for path in item.glob("*"))
                    del self._disconnected_at[client_id]
            self._used_uploads -= expired
            for path in sorted(expired, reverse=True):
                # A directory that is not empty stays.
                with suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()

    def _list_modification_times(self) -> Iterator[tuple[Path, float]]:
        for path in self.directory.rglob("*"):
            with suppress(OSError):
                yield path, path.stat().st_mtime
