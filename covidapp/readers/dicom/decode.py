"""Decoding DICOM frames."""

import math
import struct
from collections import defaultdict

import cv2
import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydicom.encaps import generate_frames

from covidapp.core.arrays import Volume
from covidapp.core.temporary import create_ascii_symlink
from covidapp.core.threads import ProgressCallback, map_slices
from covidapp.errors import ScanError
from covidapp.readers.dicom.header import TRUNCATED_FILE_MESSAGE, Frame, Header, PixelData, disable_dicom_validation
from covidapp.readers.native import LUMA_WEIGHTS

_END_OF_IMAGE = b"\xff\xd9"


def decode_frames(frames: list[Frame], progress: ProgressCallback | None = None) -> Volume:
    """Decode `frames` into one volume in the given order, with the rescale applied. Raises `ScanError` on damage."""
    frames_by_file: dict[Header, list[tuple[int, int]]] = defaultdict(list)
    for slice_index, (header, frame_index) in enumerate(frames):
        frames_by_file[header].append((slice_index, frame_index))
    first_file = _decode_file(frames[0].header)
    # The files of a series may differ in rescale, and so in dtype. HU fit in int16.
    dtype: DTypeLike
    if any(header.is_rescaled_to_hu for header in frames_by_file):
        dtype = np.int16
    else:
        encodings = {(header.rescales, header.sample_format) for header in frames_by_file}
        needs_float = (
            len(frames_by_file) > 1 and first_file.itemsize > 1 and (len(encodings) > 1 or first_file.itemsize > 2)
        )
        dtype = np.float32 if needs_float else first_file.dtype
    if len(frames_by_file) == 1 and first_file.dtype == dtype:
        # A view avoids a second copy of a multi-frame file, whose frames are usually in ascending or descending order.
        for step in (1, -1):
            if [frame.number for frame in frames] == list(range(len(first_file)))[::step]:
                return first_file[::step]
    volume = np.empty((len(frames), *first_file.shape[1:]), dtype)

    def decode_into_volume(header: Header) -> None:
        decoded = first_file if header is frames[0].header else _decode_file(header)
        for slice_index, frame_index in frames_by_file[header]:
            needs_clipping = dtype == np.int16 and decoded.dtype != np.int16
            volume[slice_index] = decoded[frame_index].clip(-32768, 32767) if needs_clipping else decoded[frame_index]

    map_slices(decode_into_volume, list(frames_by_file), progress)
    return volume


def undo_monochrome1_inversion(values: Volume, header: Header) -> Volume:
    """Reverse the inversion that ITK applies to MONOCHROME1 pixels. Other pixels are returned unchanged."""
    return (
        values
        if header.inversion_offset is None
        else np.asarray(round(header.inversion_offset) - values.astype(np.int32))
    )


def _decode_file(header: Header) -> Volume:
    """Decode typical CT directly, which is five times as fast as GDCM and avoids importing SimpleITK."""
    rescale, pixel_data = header.rescales[0], header.pixel_data
    if pixel_data and set(header.rescales) == {rescale} and rescale.slope == 1 and rescale.intercept % 1 == 0:
        is_int16 = header.declares_hu or (pixel_data.is_signed and rescale.intercept == 0)
        read_values = _decode_jpeg_lossless if pixel_data.is_jpeg_lossless else _read_uncompressed
        if is_int16 and (values := read_values(header, pixel_data.offset)) is not None:
            return _convert_stored_values(values, pixel_data, rescale.intercept)
    return _decode_with_gdcm(header)


def _read_uncompressed(header: Header, offset: int) -> NDArray[np.uint16]:
    shape = header.frame_count, *header.shape
    values = np.fromfile(header.path, "<u2", math.prod(shape), offset=offset)
    if values.size < math.prod(shape):
        raise ScanError(TRUNCATED_FILE_MESSAGE)
    return values.reshape(shape)


def _decode_jpeg_lossless(header: Header, offset: int) -> NDArray[np.uint16] | None:
    """Return None for a stream that libjpeg-turbo rejects. GDCM accepts some that violate the standard."""
    values = np.empty((header.frame_count, *header.shape), np.uint16)
    # pydicom allocates a fragment's declared length when it reads from a file, and not from bytes.
    encapsulated = header.path.read_bytes()[offset:]
    try:
        with disable_dicom_validation():
            streams = list(generate_frames(encapsulated, number_of_frames=header.frame_count))
        for stream, frame in zip(streams, values, strict=True):
            # libjpeg-turbo pads a truncated stream instead of raising. A padding byte may follow the marker.
            if _END_OF_IMAGE not in stream[-3:]:
                return None
            # With `out`, a stream of another size or precision raises before anything is allocated.
            imagecodecs.jpeg8_decode(stream, out=frame)
    except (imagecodecs.Jpeg8Error, ValueError, struct.error):
        return None
    return values


def _convert_stored_values(words: NDArray[np.uint16], pixel_data: PixelData, intercept: float) -> Volume:
    """Convert the uint16 words of a file to int16, and add `intercept`. This overwrites `words`, to save memory."""
    converted, unused_bits = words.view(np.int16), 16 - pixel_data.bits_stored
    for values, converted_frame in zip(converted if pixel_data.is_signed else words, converted, strict=True):
        # The bits above BitsStored are undefined.
        stored_values = (values << unused_bits >> unused_bits) if unused_bits else values
        converted_frame[:] = cv2.add(stored_values, intercept, dtype=cv2.CV_16S)
    return converted


def _decode_with_gdcm(header: Header) -> Volume:
    import SimpleITK as sitk  # Slow to import.

    # GDCM's warnings include file names and header values.
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        with create_ascii_symlink(header.path) as name:
            image = sitk.ReadImage(name, imageIO="GDCMImageIO")
        pixels = sitk.GetArrayFromImage(image)
        if image.GetNumberOfComponentsPerPixel() > 1:
            pixels = np.rint(pixels[..., :3] @ LUMA_WEIGHTS).astype(pixels.dtype)
        # MONOCHROME1 affects only the display of HU, not their values.
        pixels = undo_monochrome1_inversion(pixels, header) if header.declares_hu else pixels
        return _apply_per_frame_rescales(pixels.reshape(header.frame_count, *header.shape), header)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ScanError(
            "The pixels of a DICOM file are damaged, encrypted or in an encoding that cannot be decoded."
        ) from error


def _apply_per_frame_rescales(frames: Volume, header: Header) -> Volume:
    """Apply each frame's own rescale. GDCM applies the first frame's to all frames of a file."""
    if len(set(header.rescales)) == 1:
        return frames
    applied, values = header.rescales[0], np.empty(frames.shape, np.int16 if header.is_rescaled_to_hu else np.float32)
    for index, (frame, rescale) in enumerate(zip(frames, header.rescales, strict=True)):
        rescaled = (frame.astype(np.float64) - applied.intercept) / applied.slope * rescale.slope + rescale.intercept
        values[index] = np.rint(rescaled).clip(-32768, 32767) if header.is_rescaled_to_hu else rescaled
    return values
