"""The example scans: downloaded from their public addresses on first use, or taken from a local directory."""

import csv
import hashlib
import os
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from covidapp.core.files import compute_sha256, write_atomically
from covidapp.core.threads import ProgressCallback, map_slices
from covidapp.errors import CovidappError, ScanError
from covidapp.readers.sniff import has_scan_suffix

EXAMPLES_VARIABLE = "COVIDAPP_EXAMPLES"
TIMEOUT_SECONDS = 15
MAX_FILE_BYTES = 20_000_000


class Download(NamedTuple):
    path: Path
    url: str
    sha256: str


@dataclass(frozen=True)
class Example:
    """`title` says what can be seen, and `diagnosis` what its collection says of the patient."""

    path: Path
    title: str
    diagnosis: str = ""
    credit: str = ""
    downloads: tuple[Download, ...] = ()

    def fetch(self, progress: ProgressCallback | None = None) -> Path:
        map_slices(_download_file, self.downloads, progress)
        return self.path


def list_examples() -> list[Example]:
    """Return the public examples, or those in the directory that `EXAMPLES_VARIABLE` names. It makes no request."""
    rows_by_name = {row.pop("name"): row for row in _read_rows("examples.csv")}

    def create_example(path: Path, downloads: Iterable[Download] = ()) -> Example:
        row = rows_by_name.get(path.name, {"title": path.name, "diagnosis": "", "credit": ""})
        return Example(path, row["title"], row["diagnosis"], row["credit"], tuple(downloads))

    if not os.environ.get(EXAMPLES_VARIABLE):
        cache = user_cache_path("covidapp", appauthor=False) / "examples"
        downloads = [
            Download(cache / row["path"], row["url"], row["sha256"]) for row in _read_rows("example-files.csv")
        ]
        return [
            create_example(cache / name, (item for item in downloads if item.path.is_relative_to(cache / name)))
            for name in rows_by_name
        ]
    directory = Path(os.environ[EXAMPLES_VARIABLE]).expanduser()
    if not directory.is_dir():
        raise CovidappError(f"{EXAMPLES_VARIABLE} names {directory}, which is not a directory.")
    paths = [path for path in directory.iterdir() if path.name[0] != "." and (path.is_dir() or has_scan_suffix(path))]
    ranks = {name: index for index, name in enumerate(rows_by_name)}
    return [create_example(path) for path in sorted(paths, key=lambda path: (ranks.get(path.name, len(ranks)), path))]


def _read_rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files(__package__).joinpath(name).read_text("utf-8").splitlines()))


def _download_file(download: Download) -> None:
    path, url, sha256 = download
    if path.is_file() and compute_sha256(path) == sha256:
        return
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            content = response.read(MAX_FILE_BYTES)
    except (OSError, HTTPException) as error:
        raise ScanError(
            "The examples are downloaded on first use, and their address cannot be reached from this computer. "
            f"Connect it to the internet, or name a folder of examples in {EXAMPLES_VARIABLE}."
        ) from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ScanError("The downloaded example does not match its SHA-256 sum, so it was not used.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
