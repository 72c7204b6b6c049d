"""Volumes with a detached header (.mhd, .nhdr, .hdr), whose voxels are in a separate data file."""

import os
import re
from pathlib import Path

from covidapp.errors import ScanError
from covidapp.readers.sniff import FileFormat, read_first_bytes

DAMAGED_VOLUME_MESSAGE = "The volume is truncated or damaged. Export or copy it again."
MISSING_DATA_FILE_MESSAGE = "This is only a header: its data file must be beside it, in the same directory."
_DATA_FILE = re.compile(rb"^[ \t]*(?:ElementDataFile|data ?file)\s*[=:][ \t]*([^\r\n]*)", re.IGNORECASE | re.MULTILINE)
_SINGLE_FILE_NIFTI = re.compile(rb".{344}n\+1\x00|.{4}n\+2\x00", re.DOTALL)
_MAX_TEXT_HEADER_BYTES = 1 << 20


def find_data_file(path: Path, file_format: FileFormat) -> Path | None:
    """Return the data file that the header at `path` refers to, or None if the voxels are in `path` itself.

    Raises
    ------
    ScanError
        If the header is truncated, or its data file is not in the same directory. Following any other path would let an
        uploaded header read arbitrary files.
    """
    if file_format is FileFormat.NIFTI:
        if _SINGLE_FILE_NIFTI.match(read_first_bytes(path)):
            return None
        if data_file := find_companion_file(path, ".img"):
            return data_file
        raise ScanError(MISSING_DATA_FILE_MESSAGE)
    header = read_text_header(path)
    names = {os.fsdecode(name.strip()) for name in _DATA_FILE.findall(header)}
    is_header_complete = names if file_format is FileFormat.METAIMAGE else names or re.search(rb"\n\r?\n", header)
    if not is_header_complete:
        raise ScanError(DAMAGED_VOLUME_MESSAGE)
    if names <= {"LOCAL", "Local", "local"} and (file_format is FileFormat.METAIMAGE or not names):
        return None
    name = names.pop().removeprefix("./")
    if names or name.startswith("LIST") or re.search(r"[/\\%:]", name) or not _is_file(path.parent / name):
        raise ScanError(MISSING_DATA_FILE_MESSAGE)
    return path.parent / name


def read_text_header(path: Path) -> bytes:
    """Read the start of a NRRD or MetaImage file. It may extend past the header, into the voxels."""
    with path.open("rb") as file:
        return file.read(_MAX_TEXT_HEADER_BYTES)


def find_companion_file(path: Path, suffix: str) -> Path | None:
    """Find the sibling of `path` with the same stem and `suffix`, in upper or lower case, gzipped or not."""
    stem = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    suffixes = (suffix, suffix.upper(), f"{suffix}.gz", f"{suffix.upper()}.GZ")
    return next((candidate for variant in suffixes if _is_file(candidate := path.with_name(stem + variant))), None)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path.is_file raises if the name is too long.
