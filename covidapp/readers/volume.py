"""Volume files: NRRD and MetaImage through ITK, and NIfTI through the `nifti` module."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from covidapp.core.arrays import Volume
from covidapp.core.scan import ImageGeometry, Scan
from covidapp.core.temporary import TemporaryDirectory
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.detached import DAMAGED_VOLUME_MESSAGE, find_data_file
from covidapp.readers.native import build_volume_scan, orient_geometry
from covidapp.readers.sniff import FileFormat

# ITK's filters reject two images whose origins differ by this fraction of a pixel.
ITK_ORIGIN_TOLERANCE = 1e-6
_SUFFIXES = {FileFormat.NRRD: ".nrrd", FileFormat.METAIMAGE: ".mha"}


class _ImageBuffer:
    """Exposes an image's voxels to NumPy without a copy. Unlike SimpleITK's view, it is writable and owns the image."""

    def __init__(self, image: sitk.Image) -> None:
        self._image, interface = image, sitk.GetArrayViewFromImage(image).__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def read_volume(path: Path, file_format: FileFormat) -> Scan:
    return build_volume_scan(*read_array(path, file_format))


def read_array(path: Path, file_format: FileFormat) -> tuple[Volume, ImageGeometry]:
    """Read a volume's voxels as (z, y, x) in native order, and its geometry.

    Raises
    ------
    ScanError
        If the file is damaged, outside the size limits, or not a single grayscale volume.
    """
    if file_format is FileFormat.NIFTI:
        from covidapp.readers.nifti import read_nifti  # Slow to import.

        return read_nifti(path)
    image = read_itk_image(path, file_format)
    geometry, shape = read_itk_geometry(image, is_grayscale=True)
    # The masks are NIfTI files, which round the origin to float32.
    rounding_mm = np.abs(np.array(geometry.origin, np.float32) - np.array(geometry.origin)).max()
    geometry = replace(geometry, matches_itk=bool(rounding_mm < ITK_ORIGIN_TOLERANCE * geometry.spacing[0]))
    view = np.asarray(_ImageBuffer(image)).reshape(shape)
    return view.astype(np.float32) if view.dtype == np.float64 else view, geometry


def read_itk_image(path: Path, file_format: FileFormat, *, is_mask: bool = False) -> sitk.Image:
    """Read an NRRD or MetaImage file, with the errors of `read_array`. A mask may have several channels."""
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader, temporary_directory = sitk.ImageFileReader(), TemporaryDirectory()
    try:
        reader.SetFileName(str(_link_with_standard_suffix(path, file_format, temporary_directory.path)))
        reader.ReadImageInformation()
        if is_mask:
            limits.check_mask_size(
                (*(*reader.GetSize(), 1)[: max(reader.GetDimension(), 3)], reader.GetNumberOfComponents())
            )
        else:
            read_itk_geometry(reader, is_grayscale=reader.GetNumberOfComponents() == 1)
        return reader.Execute()
    except RuntimeError as error:
        raise ScanError(DAMAGED_VOLUME_MESSAGE) from error


def extract_mask_channels(image: sitk.Image) -> tuple[Volume, ImageGeometry, dict[str, str]]:
    """Return a mask's (channels, z, y, x), its geometry and its metadata. Channels are components or a fourth axis."""
    values = sitk.GetArrayFromImage(image)
    channels = np.moveaxis(values, -1, 0) if values.ndim > image.GetDimension() else values
    metadata = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    return channels.reshape(-1, *(*image.GetSize(), 1)[:3][::-1]), _build_geometry(image), metadata


def _link_with_standard_suffix(path: Path, file_format: FileFormat, directory: Path) -> Path:
    """Link the volume and its data file into `directory`, because ITK selects its reader by extension."""
    create_link = shutil.copyfile if os.name == "nt" else os.symlink
    link_path = directory / f"covidapp-volume{_SUFFIXES[file_format]}"
    create_link(path.absolute(), link_path)
    if data_file := find_data_file(path, file_format):
        create_link(data_file.absolute(), directory / data_file.name)
    return link_path


def read_itk_geometry(
    reader: sitk.ImageFileReader | sitk.Image, *, is_grayscale: bool
) -> tuple[ImageGeometry, tuple[int, ...]]:
    """Return the geometry and the (z, y, x) shape. Raises `ScanError` if the size is outside the limits."""
    limits.check_single_volume(reader.GetSize(), is_grayscale=is_grayscale)
    geometry, shape = _build_geometry(reader), (*reader.GetSize(), 1, 1)[:3][::-1]
    limits.check_size(*(shape[axis] for axis in geometry.axes))
    return geometry, shape


def _build_geometry(reader: sitk.ImageFileReader | sitk.Image) -> ImageGeometry:
    dimensions = reader.GetDimension()
    spatial_dimensions = min(dimensions, 3)
    direction = np.eye(3)
    direction[:spatial_dimensions, :spatial_dimensions] = np.reshape(reader.GetDirection(), (dimensions, dimensions))[
        :spatial_dimensions, :spatial_dimensions
    ]
    origin = (*reader.GetOrigin(), 0.0)[:3]
    # A zero origin and an identity direction are ITK's defaults for a file that has neither.
    is_default = not any(origin) and np.array_equal(direction, np.eye(3))
    spacing = (*reader.GetSpacing(), 1.0)[:3]
    return orient_geometry(
        ImageGeometry(origin, spacing, tuple(direction.ravel().tolist()), has_orientation=not is_default)
    )
