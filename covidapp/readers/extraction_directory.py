"""A temporary directory for files with untrusted names, which the file system may not accept."""

import hashlib
import os
import re
from pathlib import Path

from covidapp.core.temporary import TemporaryDirectory
from covidapp.readers import limits

MAX_NAME_BYTES = 255
# Past this length every further component gets an alias, which keeps the deepest path within Linux's 4,096 bytes.
MAX_PATH_BYTES = 768
# Original names become cells of results.csv, and CSV readers limit the length of a cell.
MAX_ORIGINAL_NAME_LENGTH = 1024
ALIAS_PREFIX_LENGTH, ALIAS_HASH_LENGTH = 8, 12
_INVALID_CHARACTER = re.compile(r'[\0-\x1f<>:"|?*]|[. ]$' if os.name == "nt" else r"\0")
_SUFFIX = re.compile(r"(\.\w{1,5})?(\.gz)?$", re.ASCII | re.IGNORECASE)


class ExtractionDirectory:
    """Stores a name that is too long, invalid or in use under an alias, so that it cannot fail the other files."""

    def __init__(self) -> None:
        self.temporary_directory = TemporaryDirectory()
        self.path = self.temporary_directory.path
        self._original_names: dict[Path, str] = {}
        self._subdirectories: dict[tuple[Path, str], Path] = {}
        self._file_count = 0

    def create_file(self, name: str) -> Path | None:
        """Create an empty file, and its parent directories, for the relative path `name`.

        Returns
        -------
        Its path; None if `name` is empty or deeper than `limits.MAX_DIRECTORY_DEPTH`. In that case the directories
        end one level past the limit, where `walk_directory` reports them.

        Raises
        ------
        ScanError
            If there are more directories than `limits.MAX_ARCHIVE_FILES`.
        """
        if not (parts := split_member_name(name)):
            return None
        self._file_count += 1
        directory = self._create_directories(parts[:-1])
        if len(parts) - 1 > limits.MAX_DIRECTORY_DEPTH:
            return None
        path = self._select_path(directory, parts[-1])
        if path.exists():
            # In a numbered directory, a second file of one name is not stacked with the first.
            return self.create_file("/".join([str(self._file_count), *parts]))
        path.touch()
        return path

    def get_original_path(self, path: Path) -> Path:
        """Return `path` relative to this directory, with each alias replaced by the original name."""
        if path == self.path or not self._original_names:
            return path.relative_to(self.path)
        return (
            self.get_original_path(path.parent) / self._original_names.get(path, path.name)[:MAX_ORIGINAL_NAME_LENGTH]
        )

    def _create_directories(self, names: list[str]) -> Path:
        directory = self.path
        for name in names[: limits.MAX_DIRECTORY_DEPTH + 1]:
            if (directory, name) not in self._subdirectories:
                limits.check_archive_size(len(self._subdirectories) + 1, 0)
                path = self._select_path(directory, name)
                while path.is_file():
                    path = self._create_alias(directory, path.name)
                    self._original_names[path] = name
                path.mkdir(exist_ok=True)
                self._subdirectories[directory, name] = path
            directory = self._subdirectories[directory, name]
        return directory

    def _select_path(self, directory: Path, name: str) -> Path:
        max_bytes = min(MAX_NAME_BYTES, MAX_PATH_BYTES - len(_encode_name(str(directory))))
        needs_alias = len(_encode_name(name)) > max_bytes or _INVALID_CHARACTER.search(name)
        return self._create_alias(directory, name) if needs_alias else directory / name

    def _create_alias(self, directory: Path, name: str) -> Path:
        """Keep the prefix and the suffix, which identify system files and the two files of a .hdr/.img pair."""
        stem = _SUFFIX.sub("", name)
        prefix = re.sub(r"[^\w.]", "_", stem[:ALIAS_PREFIX_LENGTH])
        digest = hashlib.sha256(_encode_name(stem)).hexdigest()[:ALIAS_HASH_LENGTH]
        path = directory / f"{prefix}~{digest}{name[len(stem) :]}"
        self._original_names[path] = name
        return path


def split_member_name(name: str) -> list[str]:
    """Split a path with either separator into its components, without the root, "." and ".."."""
    return [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]


def _encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")
