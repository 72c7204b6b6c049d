"""The size of a case according to its headers, for scheduling. No pixel is decoded, and no native decoder runs."""

import math
import re
import struct
from contextlib import suppress
from pathlib import Path

from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.readers import limits
from covidapp.readers.case import Case
from covidapp.readers.detached import read_text_header
from covidapp.readers.raster import read_shape
from covidapp.readers.sniff import FileFormat, read_first_bytes

_DIMENSIONS = re.compile(rb"^[ \t]*(?:DimSize|sizes)[ \t]*[=:]([ \t\d]+)", re.MULTILINE)
# The byte order, offset and type of the field `dim`, by the bytes of the field `sizeof_hdr`.
_NIFTI_DIM_FORMATS = {
    struct.pack(f"{byte_order}i", header_bytes): byte_order + dim_format
    for byte_order in "<>"
    for header_bytes, dim_format in ((348, "40x8h"), (540, "16x8q"))
}


def estimate_voxel_count(case: Case) -> int:
    """Return the voxel count of `case`, or of its largest series; 0 if `Case.read` will reject it from its headers."""
    with suppress(ScanError), translate_unexpected_errors():
        counts = [] if case.problem else _list_voxel_counts(case)
        return max((count for count in counts if 0 < count <= limits.MAX_VOXELS), default=0)
    return 0


def _list_voxel_counts(case: Case) -> list[int]:
    if case.format is FileFormat.DICOM:
        return [series.slice_count * math.prod(series.headers[0].shape) for series in case.study]
    if case.format is FileFormat.RASTER_IMAGE:
        return [len(case.files) * math.prod(read_shape(case.files[0]))]
    return [math.prod(_read_volume_dimensions(case.files[0], case.format))]


def _read_volume_dimensions(path: Path, file_format: FileFormat) -> list[int]:
    if file_format is FileFormat.NIFTI:
        head = read_first_bytes(path)
        dimension_count, *lengths = struct.unpack_from(_NIFTI_DIM_FORMATS[head[:4]], head)
        return lengths[:dimension_count]
    match = _DIMENSIONS.search(read_text_header(path))
    return [int(length) for length in match[1].split()] if match else [0]
