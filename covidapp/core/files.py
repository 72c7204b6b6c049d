"""Atomic writes, backups and checksums of files."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

FINGERPRINT_BYTES = 2**18


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so an interrupted write keeps the previous file."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def back_up_file(path: Path) -> None:
    """Copy `path` to the first unused numbered name: results.1.csv, results.2.csv, and so on."""
    stem, _, suffixes = path.name.partition(".")
    candidates = (path.with_name(f"{stem}.{number}.{suffixes}") for number in count(1))
    shutil.copyfile(path, next(candidate for candidate in candidates if not candidate.exists()))


def compute_fingerprint(path: Path) -> str:
    """Hash the first `FINGERPRINT_BYTES`, which identify a DICOM file. Return "" if the file cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.sha256(file.read(FINGERPRINT_BYTES)).hexdigest()
    return ""


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
