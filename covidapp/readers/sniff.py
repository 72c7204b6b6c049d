"""File format detection by signature."""

import re
import stat
import zlib
from enum import Enum, auto
from pathlib import Path

HEAD_BYTES = 2048
SCAN_SUFFIXES = (
    ".dcm", ".dicom", ".ima", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp",
    ".nii", ".nii.gz", ".hdr", ".hdr.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".zip", ".tar", ".tgz",
)  # fmt: skip
# Formats that may hold a scan but are not supported. Such files are rejected instead of skipped.
UNSUPPORTED_SUFFIXES = (
    ".7z", ".rar", ".iso", ".gz", ".bz2", ".xz", ".zst", ".img", ".raw", ".zraw", ".npy", ".npz", ".mat", ".h5",
    ".mgz", ".mgh", ".mnc", ".vtk", ".jp2", ".j2k", ".gif", ".heic", ".avif", ".jxl", ".pgm",
)  # fmt: skip


class FileFormat(Enum):
    DICOM = auto()
    RASTER_IMAGE = auto()
    NIFTI = auto()
    NRRD = auto()
    METAIMAGE = auto()
    ARCHIVE = auto()
    EMPTY = auto()
    UNKNOWN = auto()


VOLUME_FORMATS = (FileFormat.NIFTI, FileFormat.NRRD, FileFormat.METAIMAGE)
GZIP_MAGIC = b"\x1f\x8b"
_TAR_SIGNATURE = rb".{257}ustar"
# DICOM comes first: its preamble may hold a TIFF header. NIfTI and Analyze begin with their header's length.
_SIGNATURES = (
    (FileFormat.DICOM, rb".{128}DICM|(\x02|\x08)\x00[\x00-\x20]\x00(UL|CS|UI|OB|.\x00\x00\x00)"),
    (FileFormat.RASTER_IMAGE, rb"\x89PNG|\xff\xd8\xff|II[*+]\x00|MM\x00[*+]|BM.{4}\x00{4}|RIFF.{4}WEBP"),
    (FileFormat.NIFTI, rb"(\x5c\x01|\x1c\x02)\x00\x00|\x00\x00(\x01\x5c|\x02\x1c)"),
    (FileFormat.NRRD, rb"NRRD000"),
    (FileFormat.METAIMAGE, rb"(\w+ *=[^\n]*\n)*NDims *="),
    (FileFormat.ARCHIVE, rb"PK(\x03\x04|\x05\x06)|" + _TAR_SIGNATURE),
)
# Documents that have the zip signature.
_DOCUMENT_SUFFIXES = (".xlsx", ".docx", ".pptx", ".ods", ".odt", ".odp", ".jar", ".npz")
_COMPRESSED_TAR_SUFFIXES = (".tar.bz2", ".tar.xz", ".tbz2", ".txz")


def detect_format(path: Path) -> FileFormat:
    """Detect the format from the file's first bytes. Raises `OSError` if it cannot be read."""
    # Opening a named pipe would block indefinitely.
    if not stat.S_ISREG(path.stat().st_mode) or path.name.lower().endswith(_DOCUMENT_SUFFIXES):
        return FileFormat.UNKNOWN
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        return FileFormat.EMPTY
    if head.startswith(GZIP_MAGIC):
        decompressed = read_first_bytes(path)
        if re.match(_TAR_SIGNATURE, decompressed, re.DOTALL):
            return FileFormat.ARCHIVE
        return FileFormat.NIFTI if _match_signature(decompressed) is FileFormat.NIFTI else FileFormat.UNKNOWN
    # bzip2 and xz cannot be decompressed from their first bytes alone, so rely on the suffix.
    return FileFormat.ARCHIVE if path.name.lower().endswith(_COMPRESSED_TAR_SUFFIXES) else _match_signature(head)


def read_first_bytes(path: Path) -> bytes:
    """Read up to `HEAD_BYTES`, decompressed if the file is gzipped; empty if the gzip stream is damaged."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    try:
        return zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES) if head.startswith(GZIP_MAGIC) else head
    except zlib.error:
        return b""


def has_scan_suffix(path: Path) -> bool:
    return path.name.lower().endswith(SCAN_SUFFIXES)


def _match_signature(head: bytes) -> FileFormat:
    return next(
        (file_format for file_format, signature in _SIGNATURES if re.match(signature, head, re.DOTALL)),
        FileFormat.UNKNOWN,
    )
