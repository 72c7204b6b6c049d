"""NIfTI-1, NIfTI-2 and Analyze, as a single file or a .hdr/.img pair. The affine takes precedence over pixdim."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from nibabel.spm2analyze import Spm2AnalyzeHeader

from covidapp.core.arrays import FloatArray, Volume
from covidapp.core.scan import ImageGeometry
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.detached import DAMAGED_VOLUME_MESSAGE, find_data_file
from covidapp.readers.native import orient_geometry
from covidapp.readers.sniff import GZIP_MAGIC, FileFormat

# Keyed by the low three bits of xyzt_units: metres and micrometres. Any other code is treated as mm.
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
MAX_EXTENSION_BYTES = 2**20
# An entry of the label table in a Caret extension.
_LABEL_ENTRY = re.compile(rb'<Label Key="(\d{1,5})"[^<>]*><!\[CDATA\[([^\]]{0,200})\]\]>')
_DECODE_ERRORS: Any = (HeaderDataError, OSError, EOFError, isal_zlib.error, ValueError, KeyError, OverflowError)


def read_nifti(path: Path, *, is_mask: bool = False) -> tuple[Volume, ImageGeometry]:
    """Return the voxels as (z, y, x) and their geometry. Raises `ScanError` if the file is damaged or too large.

    With `is_mask`, the voxels are (channels, z, y, x).
    """
    data_file = find_data_file(path, FileFormat.NIFTI)
    try:
        with _open_file(path) as file:
            header = _read_header(file)
        shape, geometry = _parse_shape_and_geometry(header, is_mask)
        if data_file is None:
            header.set_data_offset(max(header.get_data_offset(), header.single_vox_offset))
        with _open_file(data_file or path) as file:
            file.seek(header.get_data_offset())
            raw = _read_slices(file, shape, header.get_data_dtype())
            return _apply_scaling(raw, *header.get_slope_inter()), geometry
    except (FileNotFoundError, PermissionError):
        raise
    except _DECODE_ERRORS as error:
        raise ScanError(DAMAGED_VOLUME_MESSAGE) from error


def read_nibabel_image(image: Any, *, is_mask: bool = False) -> tuple[Volume, ImageGeometry]:
    """Like `read_nifti`, for any nibabel spatial image."""
    try:
        is_nifti = isinstance(image.header, Nifti1Header)
        # Constructing an image copies the header and synchronises the copy with the affine.
        header = (
            type(image)(image.dataobj, image.affine, image.header) if is_nifti else Nifti1Image.from_image(image)
        ).header
        shape, geometry = _parse_shape_and_geometry(header, is_mask)
        return np.asanyarray(image.dataobj).T.reshape(shape), geometry
    except _DECODE_ERRORS as error:
        raise ScanError(DAMAGED_VOLUME_MESSAGE) from error


def read_label_names(path: Path) -> dict[int, str]:
    """Return the names by label value that TotalSegmentator and other tools store in a header extension, if any."""
    try:
        with _open_file(path) as file:
            header_size = int(_read_header(file).get_data_offset())
            file.seek(0)
            extensions = file.read(min(header_size, MAX_EXTENSION_BYTES))
    except _DECODE_ERRORS as error:
        raise ScanError(DAMAGED_VOLUME_MESSAGE) from error
    return {int(key): name.decode(errors="replace") for key, name in _LABEL_ENTRY.findall(extensions) if int(key)}


def _parse_shape_and_geometry(header: Any, is_mask: bool) -> tuple[tuple[int, ...], ImageGeometry]:
    size = header.get_data_shape()
    limits.check_single_volume(size[:3] if is_mask else size, is_grayscale=header.get_data_dtype().kind in "iuf")
    shape, geometry = (*size, 1, 1)[:3][::-1], orient_geometry(_build_geometry(header))
    if is_mask:
        limits.check_mask_size(size)
        return (math.prod(size[3:]), *shape), geometry
    limits.check_size(*(shape[axis] for axis in geometry.axes))
    return shape, replace(geometry, matches_itk=_matches_itk(header))


def _matches_itk(header: Any) -> bool:
    """ITK cannot read NIfTI-2, orients Analyze by its own rule, and takes the spacing from pixdim and no shear."""
    if isinstance(header, Nifti2Header) or not isinstance(header, Nifti1Header):
        return False
    if (affine := _select_affine(header)) is None:
        return True
    try:
        has_other_qform = header["qform_code"] > 0 and not np.allclose(header.get_qform(), affine, atol=1e-3)
    except (HeaderDataError, ValueError):
        return False
    is_orthogonal = np.allclose(affine[:3, :3].T @ affine[:3, :3], np.diag(header["pixdim"][1:4] ** 2), atol=1e-3)
    return is_orthogonal and not has_other_qform


def _open_file(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == GZIP_MAGIC
    return cast(BinaryIO, igzip.open(path)) if is_gzipped else path.open("rb")


def _read_slices(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Volume:
    """nibabel's reader holds the voxels twice, which is gigabytes for a long study."""
    raw = np.empty(shape, dtype)
    for raw_slice in raw:
        raw_slice[:] = np.frombuffer(file.read(raw_slice.nbytes), dtype).reshape(raw_slice.shape)
    return raw


def _read_header(file: BinaryIO) -> Any:
    """Detect the header type from its content; nibabel's loader relies on the file extension."""
    head = file.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti2Header, Nifti1Header, Spm2AnalyzeHeader):
        if header_class.may_contain_header(head):
            return header_class(head[: header_class.sizeof_hdr], check=False)
    raise ScanError(DAMAGED_VOLUME_MESSAGE)


def _build_geometry(header: Any) -> ImageGeometry:
    is_nifti = isinstance(header, Nifti1Header)
    mm_per_unit = MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0) if is_nifti else 1.0
    affine = _select_affine(header) if is_nifti else None
    if affine is None:
        spacing = tuple(abs(float(size)) * mm_per_unit for size in header["pixdim"][1:4])
        return (
            ImageGeometry.create_default(spacing)
            if all(0 < size < np.inf for size in spacing)
            else ImageGeometry.create_default()
        )
    return ImageGeometry.from_ras_affine(np.diag([mm_per_unit, mm_per_unit, mm_per_unit, 1]) @ affine)


def _select_affine(header: Any) -> FloatArray | None:
    """Return the sform, or else the qform, if it is set, finite and of full rank."""
    # Many writers leave qfac (pixdim[0]) at 0, which the standard treats as 1.
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    for code, get_affine in (("sform_code", header.get_sform), ("qform_code", header.get_qform)):
        if (
            header[code] > 0
            and np.isfinite(affine := get_affine()).all()
            and np.linalg.matrix_rank(affine[:3, :3]) == 3
        ):
            return np.asarray(affine, float)
    return None


def _apply_scaling(raw: Volume, slope: float | None, intercept: float | None) -> Volume:
    """Rescale to native byte order, as int16 if the values fit and otherwise as float32. `raw` may be overwritten."""
    slope, intercept = slope or 1.0, intercept or 0.0
    if (slope, intercept) == (1, 0):
        return raw.astype(np.float32 if raw.dtype.kind == "f" else raw.dtype.newbyteorder("="), copy=False)
    low, high = sorted(float(value) * slope + intercept for value in (raw.min(), raw.max()))
    fits_int16 = raw.dtype.kind != "f" and slope % 1 == intercept % 1 == 0 and low >= -32768 and high <= 32767
    dtype = np.dtype(np.int16 if fits_int16 else np.float32)
    values = raw.view(dtype) if raw.itemsize == dtype.itemsize else np.empty(raw.shape, dtype)
    for index, raw_slice in enumerate(raw):
        values[index] = raw_slice.astype(np.float32) * slope + intercept
    return values
