"""Conversion of in-memory images: NumPy arrays, and SimpleITK, nibabel, Pillow and pydicom objects."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image as Pillow

from covidapp.core.arrays import Volume
from covidapp.core.scan import ImageGeometry, Scan
from covidapp.core.temporary import TemporaryDirectory
from covidapp.errors import OptionError, ScanError
from covidapp.readers import limits, raster
from covidapp.readers.find import read
from covidapp.readers.native import LUMA_WEIGHTS, build_scan, build_volume_scan

SUPPORTED_INPUTS = "a path, a NumPy array, a SimpleITK, nibabel or Pillow image, or one or more pydicom datasets"
SLICES_LAST_MESSAGE = (
    "The array seems to have its slices on the last axis, as nibabel's have. It does not tell right from left, so "
    "pass the nibabel image itself, or an array of (slices, rows, columns)."
)
COLOR_CHANNELS = (3, 4)


class VoxelData(NamedTuple):
    """`native` has three axes in SimpleITK's array order. `shape` is that of the caller's own array."""

    native: Volume
    geometry: ImageGeometry | None
    shape: tuple[int, ...]
    has_reversed_axes: bool = False


def convert_to_scan(
    image: object, *, spacing: Sequence[float] | None = None, stack: bool = False, series: int | None = None
) -> Scan:
    """Convert any supported input that holds one case to a `Scan`, without modifying it.

    Parameters
    ----------
    image
        A `Scan`, or one of `SUPPORTED_INPUTS`.
    spacing
        Overrides the voxel spacing: in mm, in the order of the input array's axes.
    stack, series
        As in `covidapp.read`.

    Raises
    ------
    ScanError
        If `image` is of an unsupported type, or cannot be read.
    OptionError
        If `spacing` does not have a positive number for each axis.
    """
    if isinstance(image, Scan):
        scan = image
    elif isinstance(image, str | os.PathLike):
        scan = read(image, stack=stack, series=series)
    elif datasets := _collect_datasets(image):
        scan = _read_datasets(datasets, series)
    else:
        native, geometry, shape, has_reversed_axes = extract_voxels(image)
        limits.check_size(*(geometry.to_canonical(native) if geometry else native).shape)
        # Copy, because `build_scan` modifies its input.
        native = np.array(native, np.float32 if native.dtype.kind == "f" else native.dtype.newbyteorder("="), order="C")
        scan = build_volume_scan(native, geometry) if geometry else build_scan(native)
        scan = replace(scan, input_shape=shape, has_reversed_input_axes=has_reversed_axes)
    return scan if spacing is None else _override_spacing(scan, spacing)


def extract_voxels(image: Any, *, is_mask: bool = False) -> VoxelData:
    """Get the grayscale voxels and geometry of an in-memory image. `is_mask` allows booleans and palette indices."""
    if is_library_instance(image, "SimpleITK", "Image"):
        from covidapp.readers.volume import read_itk_geometry  # Slow to import.

        values = sys.modules["SimpleITK"].GetArrayViewFromImage(image)
        values = _convert_to_grayscale(values) if image.GetNumberOfComponentsPerPixel() in COLOR_CHANNELS else values
        geometry, shape = read_itk_geometry(image, is_grayscale=values.ndim == image.GetDimension())
        return VoxelData(_require_numeric(values, is_mask).reshape(shape), geometry, values.shape)
    if is_library_instance(image, "nibabel.spatialimages", "SpatialImage"):
        from covidapp.readers.nifti import read_nibabel_image  # Slow to import.

        return VoxelData(*read_nibabel_image(image), image.shape, has_reversed_axes=True)
    if isinstance(image, Pillow.Image):
        pages = raster.extract_pages(image, palette_indices=is_mask)
        return VoxelData(pages, None, pages.shape[len(pages) == 1 :])
    if not hasattr(image, "__array__"):
        raise ScanError(f"A {type(image).__name__} is no image. Pass {SUPPORTED_INPUTS}.")
    values = _require_numeric(np.asarray(image), is_mask)
    values = _convert_to_grayscale(values) if values.ndim > 2 and values.shape[-1] in COLOR_CHANNELS else values
    shape, values = values.shape, values.squeeze()
    if values.ndim not in (2, 3):
        raise ScanError(f"An array must be (rows, columns) or (slices, rows, columns), and this is {shape}.")
    if values.ndim == 3 and values.shape[0] == values.shape[1] != values.shape[2] and not is_mask:
        raise ScanError(SLICES_LAST_MESSAGE)
    if values.ndim == 3 and len(values) in COLOR_CHANNELS and (values[:3] == values[0]).all():
        # A grayscale image in channels-first layout, as torch uses.
        values, shape = values[0], values.shape[1:]
    return VoxelData(values.reshape(-1, *values.shape[-2:]), None, shape)


def is_library_instance(image: object, module: str, class_name: str) -> bool:
    """`isinstance` without importing `module`: if it is not loaded, `image` cannot be of its type."""
    return module in sys.modules and isinstance(image, getattr(sys.modules[module], class_name))


def _require_numeric(values: Volume, is_mask: bool) -> Volume:
    if values.dtype.kind not in ("biuf" if is_mask else "iuf") or not values.size:
        raise ScanError(f"The image must hold numbers, and this has {values.size} values of type {values.dtype}.")
    return values


def _convert_to_grayscale(colors: Volume) -> Volume:
    grayscale = colors[..., :3] @ LUMA_WEIGHTS
    return np.asarray(grayscale if colors.dtype.kind == "f" else np.rint(grayscale), colors.dtype)


def _collect_datasets(image: object) -> list[Any]:
    items = list(image) if isinstance(image, list | tuple) else [image]
    return items if all(is_library_instance(item, "pydicom", "Dataset") for item in items) else []


def _read_datasets(datasets: Sequence[Any], series: int | None) -> Scan:
    """Write the datasets to temporary files, so that they are sorted, validated and decoded like any others."""
    import pydicom  # Slow to import.

    from covidapp.readers.dicom.header import disable_dicom_validation

    temporary_directory = TemporaryDirectory()
    for index, dataset in enumerate(datasets):
        if "PixelData" not in dataset:
            raise ScanError("A dataset has no pixels. Read it without stop_before_pixels.")
        has_syntax = "TransferSyntaxUID" in getattr(dataset, "file_meta", ())
        try:
            with disable_dicom_validation():
                pydicom.dcmwrite(
                    temporary_directory.path / f"{index}.dcm", dataset, implicit_vr=None if has_syntax else True
                )
        except (ValueError, TypeError, AttributeError, OSError) as error:
            raise ScanError("A dataset has a value that DICOM cannot hold.") from error
    scan = read(temporary_directory.path, series=series)
    return replace(
        scan,
        keep_alive=temporary_directory,
        input_shape=None if scan.is_volume else (datasets[0].Rows, datasets[0].Columns),
    )


def _override_spacing(scan: Scan, spacing: Sequence[float]) -> Scan:
    """`spacing` is in the order of the given array's axes."""
    try:
        sizes = [float(size) for size in spacing][:: -1 if scan.has_reversed_input_axes else 1]
    except (TypeError, ValueError):
        sizes = []
    if len(sizes) not in ((3,) if scan.is_volume else (2, 3)) or not all(0 < size < math.inf for size in sizes):
        expected = "three sizes" if scan.is_volume else "two sizes"
        raise OptionError(f"The spacing must be {expected} in mm, one for each axis of the array, in its order.")
    geometry = replace(
        scan.grid or ImageGeometry.create_default(), spacing=(*sizes[::-1], 1.0)[:3], is_spacing_overridden=True
    )
    slice_spacing_mm, row_mm, column_mm = geometry.canonical_spacing
    slice_mm = (slice_spacing_mm,) * scan.slice_count if scan.is_volume else None
    return replace(scan, grid=geometry, pixel_mm=(row_mm, column_mm), slice_mm=slice_mm)
