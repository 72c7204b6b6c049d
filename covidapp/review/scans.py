"""Finding the scan of a stored case again. Only results.csv holds its path, and result.json its fingerprint."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from covidapp.core.scan import Scan
from covidapp.errors import ScanError
from covidapp.export.record_types import Record
from covidapp.readers.case import Case
from covidapp.readers.find import find_cases
from covidapp.readers.sniff import FileFormat, detect_format

MISSING_SCAN_MESSAGE = (
    "The scan is not at the path in the column `input` of results.csv. Move it back, or correct that path."
)
CHANGED_SCAN_MESSAGE = "The scan at the path in the column `input` of results.csv is not the one that was analysed."
# A study that shares its directory with another is named by its first file, which may be in a series directory.
MAX_STUDY_DEPTH = 2


def read_case_scan(results_directory: Path, cells: Mapping[str, str], record: Record) -> Scan:
    """Read the scan that a stored case was computed from.

    Parameters
    ----------
    results_directory
        The directory that `analyze` wrote.
    cells
        The case's row of results.csv. A relative `input` is tried against `working_directory`, the current directory
        and each parent of `results_directory`.
    record
        The case's result.json.

    Raises
    ------
    ScanError
        If the scan is missing or has changed.
    """
    directory = results_directory.resolve()
    bases = (directory / cells.get("working_directory", ""), Path.cwd(), *directory.parents)
    error_message = MISSING_SCAN_MESSAGE
    for path in dict.fromkeys(base / cells["input"] for base in bases):
        for case in _list_candidate_cases(path, is_volume=record["slices"] > 1):
            error_message = CHANGED_SCAN_MESSAGE
            with suppress(ScanError):
                if _is_recorded_scan(scan := case.read(record["scan"]["series_number"]), record):
                    return scan
    raise ScanError(error_message)


def _is_recorded_scan(scan: Scan, record: Record) -> bool:
    """Records before 0.5.0 have no fingerprint."""
    has_same_shape = scan.pixels.shape == tuple(record["scan"]["shape"])
    return has_same_shape and record["scan"]["fingerprint"] in ("", scan.compute_fingerprint())


def _list_candidate_cases(path: Path, *, is_volume: bool) -> Iterator[Case]:
    """Yield the cases that `analyze` may have named `path`, with or without --stack."""
    with suppress(OSError):
        root = next(candidate for candidate in (path, *path.parents) if candidate.exists())
        file_format = detect_format(root)
        if root != path and file_format is not FileFormat.ARCHIVE:
            return
        for stack in (True, False) if is_volume else (False,):
            yield from (case for case in find_cases(root, stack=stack) if case.input == path)
        if is_volume and file_format is FileFormat.DICOM:
            for parent in path.parents[:MAX_STUDY_DEPTH]:
                yield from (case for case in find_cases(parent) if path in case.files)
