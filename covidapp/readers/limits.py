"""Input size limits. Each is checked from the headers, before any pixel is decoded."""

import math
from collections.abc import Sequence

from covidapp.errors import ScanError

MAX_SLICES = 3_000
MAX_PIXELS = 50_000_000
# MAX_VOXELS, expressed in slices of 512 × 512.
MAX_SLICES_AT_512 = 2_400
MAX_VOXELS = MAX_SLICES_AT_512 * 512 * 512
MIN_SIDE = 32
MAX_MASK_CHANNELS = 128
MAX_ARCHIVE_FILES = 20_000
MAX_ARCHIVE_BYTES = 4 * 1024**3
# Levels of subdirectories below an input directory or inside an archive.
MAX_DIRECTORY_DEPTH = 32

TOO_MANY_PIXELS_MESSAGE = f"An image has more pixels than the limit of {MAX_PIXELS:,}."


def check_size(slice_count: int, rows: int, columns: int) -> None:
    """Raise `ScanError` if a scan of this shape is too large or too small."""
    if rows * columns > MAX_PIXELS:
        raise ScanError(TOO_MANY_PIXELS_MESSAGE)
    if slice_count > MAX_SLICES:
        raise ScanError(f"The scan has {slice_count:,} slices, and the limit is {MAX_SLICES:,}.")
    if slice_count * rows * columns > MAX_VOXELS:
        raise ScanError(f"The scan has {slice_count * rows * columns:,} voxels, and the limit is {MAX_VOXELS:,}.")
    if min(rows, columns) < MIN_SIDE:
        raise ScanError(f"The image is too small: {columns} by {rows} pixels, where each side needs {MIN_SIDE}.")


def check_archive_size(entry_count: int, total_bytes: int) -> None:
    """Raise `ScanError` if an archive has too many files or directories, or is too large when extracted."""
    if entry_count > MAX_ARCHIVE_FILES:
        raise ScanError(f"The archive holds more than the limit of {MAX_ARCHIVE_FILES:,} files or directories.")
    if total_bytes > MAX_ARCHIVE_BYTES:
        raise ScanError(f"The archive would unpack to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB.")


def check_mask_size(size: Sequence[int]) -> None:
    """Raise `ScanError` if a mask of `size` (x, y, z, channels, ...) is too large. A cropped one may be tiny."""
    if math.prod(size) > MAX_VOXELS or math.prod(size[3:]) > MAX_MASK_CHANNELS or not all(size):
        raise ScanError(f"A mask must have 1 to {MAX_VOXELS:,} values, in at most {MAX_MASK_CHANNELS} channels.")


def check_single_volume(size: Sequence[int], *, is_grayscale: bool) -> None:
    """Raise `ScanError` unless an image of `size` (x, y, z, ...) is one grayscale volume."""
    if any(length > 1 for length in size[3:]) or not is_grayscale:
        raise ScanError("The file holds several volumes or colour channels. Save the one to analyse on its own.")
