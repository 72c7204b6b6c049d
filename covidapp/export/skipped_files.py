"""passed-over.csv: the input files that belong to no case."""

import csv
from collections.abc import Sequence
from pathlib import Path

from covidapp.core.files import write_atomically

FILE_NAME = "passed-over.csv"


def write_skipped_files(rows: Sequence[tuple[str, str]], directory: Path) -> None:
    """Write the (input, reason) `rows` into `directory`. If there are none, delete any previous file."""
    if not rows:
        (directory / FILE_NAME).unlink(missing_ok=True)
        return
    with (
        write_atomically(directory / FILE_NAME) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([("input", "reason"), *rows])
