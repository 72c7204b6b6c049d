"""Decoding a mask's file, directory or in-memory image, without interpreting its values."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covidapp.core.arrays import Mask, Volume
from covidapp.core.scan import ImageGeometry
from covidapp.errors import ScanError
from covidapp.readers import raster
from covidapp.readers.case import translate_file_errors
from covidapp.readers.mask_values import MAX_LABELS, convert_to_labels
from covidapp.readers.memory import extract_voxels, is_library_instance
from covidapp.readers.pairing import list_structure_files
from covidapp.readers.segments import Segment
from covidapp.readers.sniff import VOLUME_FORMATS, FileFormat, detect_format

_SLICER_NAME_KEY = re.compile(r"Segment(\d+)_Name")


class DecodedMask(NamedTuple):
    """A mask in native orientation. It has either named `segments`, or `channels` of (channels, *shape).

    `study_uid` is None unless it is a DICOM SEG.
    """

    shape: tuple[int, ...]
    geometry: ImageGeometry | None
    channels: Volume | None = None
    segments: Sequence[Segment] = ()
    study_uid: str | None = None


def decode_mask(source: Any) -> DecodedMask:
    """Decode a path, an array or an image. Raises `ScanError` if it cannot be read."""
    if isinstance(source, str | os.PathLike):
        with translate_file_errors():
            return _decode_directory(Path(source)) if Path(source).is_dir() else _decode_file(Path(source))
    if is_library_instance(source, "SimpleITK", "Image"):
        from covidapp.readers.volume import extract_mask_channels  # Slow to import.

        return _attach_slicer_segments(*extract_mask_channels(source))
    if is_library_instance(source, "nibabel.spatialimages", "SpatialImage"):
        from covidapp.readers.nifti import read_nibabel_image  # Slow to import.

        channels, geometry = read_nibabel_image(source, is_mask=True)
        return DecodedMask(channels.shape[1:], geometry, channels)
    if (array_channels := _find_array_channels(source)) is not None:
        return DecodedMask(array_channels.shape[1:], None, array_channels)
    native = extract_voxels(source, is_mask=True).native
    return DecodedMask(native.shape, None, native[None])


def _decode_file(path: Path) -> DecodedMask:
    file_format = detect_format(path)
    if file_format is FileFormat.RASTER_IMAGE:
        pages = raster.read_mask_pages(path)
        return DecodedMask(pages.shape, None, pages[None])
    # The modules of the other formats are slow to import.
    if file_format is FileFormat.DICOM:
        from covidapp.readers.dicom.seg import read_seg

        segments, shape, seg_geometry, study_uid = read_seg(path)
        return DecodedMask(shape, seg_geometry, segments=segments, study_uid=study_uid)
    if file_format is FileFormat.NIFTI:
        from covidapp.readers.nifti import read_label_names, read_nifti

        channels, geometry = read_nifti(path, is_mask=True)
        names = read_label_names(path) if len(channels) == 1 else {}
        segments = [Segment(name, value, partial(_select_value, channels[0], value)) for value, name in names.items()]
        return DecodedMask(channels.shape[1:], geometry, None if segments else channels, segments)
    if file_format in VOLUME_FORMATS:
        from covidapp.readers.volume import extract_mask_channels, read_itk_image

        return _attach_slicer_segments(*extract_mask_channels(read_itk_image(path, file_format, is_mask=True)))
    raise ScanError("A mask must be a raster image, a NIfTI, NRRD or MHA volume, or a DICOM SEG.")


def _decode_directory(directory: Path) -> DecodedMask:
    """Read a binary file for each lobe or lung, as TotalSegmentator writes them."""
    if not (paths := list_structure_files(directory)):
        raise ScanError("A directory must have a file for each of the five lobes, or for each lung.")
    first = _decode_file(next(iter(paths.values())))

    def read_structure(path: Path) -> Mask:
        mask = _decode_file(path)
        if mask.channels is None or (mask.shape, mask.geometry) != (first.shape, first.geometry):
            raise ScanError("The files of the lobes or lungs must be binary masks on one grid.")
        return convert_to_labels(mask.channels, is_raster=mask.geometry is None) > 0

    segments = [
        Segment(name, number, partial(read_structure, path)) for number, (name, path) in enumerate(paths.items(), 1)
    ]
    return DecodedMask(first.shape, first.geometry, segments=segments)


def _attach_slicer_segments(channels: Volume, geometry: ImageGeometry, metadata: Mapping[str, str]) -> DecodedMask:
    """3D Slicer stores each segment's layer and value. Before version 4.11, each segment had a layer of its own."""
    segments = []
    for index in sorted(int(match[1]) for key in metadata if (match := _SLICER_NAME_KEY.fullmatch(key))):
        layer = metadata.get(f"Segment{index}_Layer", str(index if len(channels) > 1 else 0)).strip()
        value = metadata.get(f"Segment{index}_LabelValue", "1").strip()
        if not (layer.isdecimal() and value.isdecimal() and int(layer) < len(channels)):
            raise ScanError(f"Its header gives segment {index + 1} a layer or a label value that does not exist.")
        number = int(value) if len(channels) == 1 else index + 1
        read_mask = partial(_select_value, channels[int(layer)], int(value))
        segments.append(Segment(metadata[f"Segment{index}_Name"], number, read_mask))
    return DecodedMask(channels.shape[1:], geometry, None if segments else channels, segments)


def _select_value(values: Volume, value: int) -> Mask:
    return np.asarray(values == value)


def _find_array_channels(source: Any) -> Volume | None:
    """Return an array of class channels as (channels, slices, rows, columns), or None if `source` is no such array."""
    if not hasattr(source, "__array__") or (values := np.asarray(source).squeeze()).dtype.kind not in "biuf":
        return None
    if values.ndim == 4:
        return np.moveaxis(values, -1, 0) if values.shape[-1] <= MAX_LABELS else values
    # With three axes, a short first axis is the slices. A short last axis with larger values is colour.
    if values.ndim == 3 and values.shape[-1] <= 4 and values.max(initial=0) <= 1:
        return np.moveaxis(values, -1, 0)[:, None]
    return None
