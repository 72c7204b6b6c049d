"""Files on their way to and from the browser."""

import shutil
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from covidapp.core.temporary import TemporaryDirectory, get_run_directory
from covidapp.errors import ScanError
from covidapp.readers.archive import sanitize_path_parts
from covidapp.readers.case import translate_file_errors
from covidapp.ui.state.jobs import create_id

INCOMPLETE_MESSAGE = "The files did not arrive completely. Upload them again."


def get_public_directory() -> Path:
    """Return the directory that Gradio's file route serves. It cannot be listed, and its paths cannot be guessed."""
    directory = get_run_directory().resolve() / "public"
    directory.mkdir(exist_ok=True)
    return directory


class PublicFiles:
    """The images, slices and archives of one upload that its page fetches."""

    def __init__(self) -> None:
        self._directories: defaultdict[str, deque[Path]] = defaultdict(deque)
        self._lock, self._is_deleted = threading.Lock(), False

    def create_directory(self, group: str, max_count: int) -> Path:
        """Create a directory, and delete the oldest of `group` beyond `max_count`."""
        with self._lock:
            if self._is_deleted:
                raise ScanError("That scan is no longer on the server.")
            directories = self._directories[group]
            while len(directories) >= max_count:
                shutil.rmtree(directories.popleft(), ignore_errors=True)
            directories.append(get_public_directory() / create_id())
            directories[-1].mkdir()
            return directories[-1]

    def delete(self) -> None:
        with self._lock:
            self._is_deleted = True
            for directories in self._directories.values():
                for directory in directories:
                    shutil.rmtree(directory, ignore_errors=True)


class FileTransfer:
    """Files that arrive concatenated, in chunks. `id` is chosen by the page."""

    def __init__(self, transfer_id: str, names: Sequence[str], sizes: Sequence[int]) -> None:
        self.id, self.directory, self.paths = transfer_id, TemporaryDirectory(), build_unique_paths(names)
        self.total_bytes, self.received_bytes = sum(sizes), 0
        self._pending_files = deque(zip(self.paths, sizes, strict=True))

    @property
    def is_complete(self) -> bool:
        return not self._pending_files

    def append_chunk(self, offset: int, chunk: bytes) -> None:
        """Write `chunk`, which starts `offset` bytes into the transfer. Raise `ScanError` if it does not fit there."""
        if offset != self.received_bytes or offset + len(chunk) > self.total_bytes:
            raise ScanError(INCOMPLETE_MESSAGE)
        self.received_bytes += len(chunk)
        remainder = memoryview(chunk)
        while self._pending_files:
            relative_path, missing_bytes = self._pending_files.popleft()
            path = self.directory.path / relative_path
            with translate_file_errors():
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(remainder[:missing_bytes])
            if missing_bytes > len(remainder):
                self._pending_files.appendleft((relative_path, missing_bytes - len(remainder)))
                return
            remainder = remainder[missing_bytes:]


def build_unique_paths(names: Sequence[str]) -> list[Path]:
    """Return a safe relative path for each name. If names repeat, the nth of each goes into a directory named n."""
    paths = [Path(*sanitize_path_parts(name.replace("\0", "")) or ["unnamed"]) for name in names]
    counts: Counter[str] = Counter()
    numbered_paths = []
    for path in paths:
        # Some file systems ignore letter case.
        counts[str(path).casefold()] += 1
        numbered_paths.append(str(counts[str(path).casefold()]) / path)
    return paths if len(counts) == len(paths) else numbered_paths
