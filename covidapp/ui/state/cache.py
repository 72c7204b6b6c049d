"""A cache of large values, which moves the least recently used ones from memory to memory-mapped files."""

import mmap
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from covidapp.core.temporary import get_run_directory
from covidapp.core.threads import ProgressCallback
from covidapp.ui.state.jobs import acquire_semaphore

MAX_MEMORY_BYTES = 1_000_000_000
MAX_DISK_BYTES = 8_000_000_000
# A smaller value is quick to compute again, and each mapped file uses a file descriptor.
MIN_MAPPED_BYTES = 20_000_000

Value = TypeVar("Value")
# The first item identifies the scan that the value was computed from.
CacheKey = tuple[Hashable, ...]


class CacheEntry(NamedTuple):
    value: Any
    size_bytes: int


class ArrayCache:
    """Holds picklable values that consist mostly of NumPy arrays. A mapped value is used in place, never reloaded."""

    def __init__(self) -> None:
        # The sizes are capped so that a value that is larger than the cache is still held, alone.
        self._in_memory: LRUCache[CacheKey, CacheEntry] = LRUCache(
            MAX_MEMORY_BYTES, lambda entry: min(entry.size_bytes, MAX_MEMORY_BYTES)
        )
        self._on_disk: LRUCache[CacheKey, CacheEntry] = LRUCache(
            MAX_DISK_BYTES, lambda entry: min(entry.size_bytes, MAX_DISK_BYTES)
        )
        self._lock = threading.Lock()
        self._key_locks: WeakValueDictionary[CacheKey, threading.Semaphore] = WeakValueDictionary()

    def get_or_compute(
        self, key: CacheKey, compute: Callable[[], tuple[Value, int]], progress: ProgressCallback
    ) -> Value:
        """Return the value of `key`. `compute` returns it with its size in bytes. Concurrent calls share it."""
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Semaphore())
        with acquire_semaphore(key_lock, progress):
            with self._lock:
                entry = self._in_memory.get(key) or self._on_disk.get(key)
            if entry is None:
                entry = CacheEntry(*compute())
                self.reserve_memory(entry.size_bytes)
                with self._lock:
                    self._in_memory[key] = entry
            return entry.value

    def reserve_memory(self, size_bytes: int) -> None:
        """Move entries out of memory until `size_bytes` more fit."""
        while True:
            with self._lock:
                if not self._in_memory or self._in_memory.currsize + size_bytes <= MAX_MEMORY_BYTES:
                    return
                key, entry = self._in_memory.popitem()
                if entry.size_bytes < MIN_MAPPED_BYTES:
                    continue
                # It stays available while it is written.
                self._on_disk[key] = entry
            mapped_entry = None
            # On a full disk the value is dropped.
            with suppress(OSError):
                mapped_entry = entry._replace(value=_copy_to_mapped_file(entry.value))
            with self._lock:
                if self._on_disk.pop(key, None) and mapped_entry:
                    self._on_disk[key] = mapped_entry

    def discard(self, source_id: Hashable) -> None:
        """Remove the entries whose keys start with `source_id`."""
        with self._lock:
            for entries in (self._in_memory, self._on_disk):
                for key in [key for key in entries if key[0] == source_id]:
                    del entries[key]


def _copy_to_mapped_file(value: Value) -> Value:
    """Return a copy of `value` whose arrays are in a nameless file, which disappears with the last of them."""
    buffers: list[pickle.PickleBuffer] = []
    pickled, spans = pickle.dumps(value, protocol=5, buffer_callback=buffers.append), []
    with tempfile.TemporaryFile(dir=get_run_directory()) as file:
        for buffer in buffers:
            start = file.tell()
            spans.append(slice(start, start + file.write(buffer.raw())))
            # Aligns the next array.
            file.write(bytes(64 - file.tell() % 64))
        file.flush()
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(pickled, buffers=[content[span] for span in spans])
