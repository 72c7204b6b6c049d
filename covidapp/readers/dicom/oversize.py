"""Early rejection of a series with too many files, without parsing every header."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from covidapp.core.sampling import subsample_evenly
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.dicom.header import read_header

SAMPLED_HEADER_COUNT = 8
# Private groups can push SeriesInstanceUID this far into the file.
SEARCHED_BYTES = 16_384


def find_oversize_series(files: Sequence[Path]) -> Iterator[tuple[tuple[Path, ...], str]]:
    """Yield the files and the error message of each series that exceeds the limits within one directory."""
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.parent].append(file)
    for directory_files in files_by_directory.values():
        if len(directory_files) > limits.MAX_SLICES_AT_512:
            yield from _find_in_directory(directory_files)


def _find_in_directory(files: list[Path]) -> Iterator[tuple[tuple[Path, ...], str]]:
    shapes = {}
    for file in subsample_evenly(files, SAMPLED_HEADER_COUNT):
        with suppress(ScanError):
            if (header := read_header(file)) and header.series_uid:
                shapes[header.series_uid] = header.shape
    files_by_series = defaultdict(list)
    for file in files:
        with suppress(OSError), file.open("rb") as stream:
            head = stream.read(SEARCHED_BYTES)
            for uid in (uid for uid in shapes if _has_series_uid(head, uid)):
                files_by_series[uid].append(file)
    for uid, series_files in files_by_series.items():
        try:
            limits.check_size(len(series_files), *shapes[uid])
        except ScanError as error:
            yield tuple(series_files), str(error)


def _has_series_uid(head: bytes, uid: str) -> bool:
    """Whether `head` has the element (0020,000E) with the value `uid`, in explicit or implicit VR little endian."""
    value = uid.encode() + b"\0" * (len(uid) % 2)
    length = len(value).to_bytes(2, "little")
    return any(
        b"\x20\x00\x0e\x00" + vr_and_length + value in head for vr_and_length in (b"UI" + length, length + b"\0\0")
    )
