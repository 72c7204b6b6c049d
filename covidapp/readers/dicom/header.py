"""Parsing of the DICOM header fields that are needed to group, sort and decode files."""

import logging
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pydicom

from covidapp.core.warning_filters import suppress_warnings
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.dicom.attributes import CachedAttributes, ValueCache
from covidapp.readers.sniff import HEAD_BYTES

TRUNCATED_FILE_MESSAGE = "A DICOM file is truncated. Export or copy it again."
RADIOGRAPH_MODALITIES = ("CR", "DX", "RG", "MG", "XA", "RF")
_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0"
# The size of the PixelData element's tag, VR and length fields, by transfer syntax.
_ELEMENT_BYTES = {
    pydicom.uid.ImplicitVRLittleEndian: 8,
    pydicom.uid.ExplicitVRLittleEndian: 12,
    pydicom.uid.JPEGLosslessSV1: 12,
}
_PATIENT_KEYWORDS = ("PatientID", "PatientName")
_DEMOGRAPHIC_KEYWORDS = ("PatientBirthDate", "PatientSex", "PatientAge", "StudyDate")
_NON_IMAGE_MODALITIES = ("SEG", "RTDOSE", "SR", "PR", "KO")
# The preamble, the prefix and the group length element, which the file meta information's length does not count.
_META_PREFIX_BYTES = 144
# The largest scan within the limits, at 16 bits, and 64 MiB for its header.
MAX_INFLATED_BYTES = 2 * limits.MAX_VOXELS + 2**26
MAX_DEFLATE_RATIO = 1032

Vector = tuple[float, ...]


class AcquisitionOrder(NamedTuple):
    """AcquisitionNumber and InstanceNumber; 0 where the file has none."""

    acquisition: float
    instance: float


class Rescale(NamedTuple):
    slope: float
    intercept: float


class PixelData(NamedTuple):
    """The file offset and layout of 16-bit grayscale pixels, uncompressed or in JPEG Lossless, as most CT has."""

    offset: int
    bits_stored: int
    is_signed: bool
    is_jpeg_lossless: bool


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Header:
    """The parsed header of one DICOM file.

    Attributes
    ----------
    patient, demographics
        The values of `_PATIENT_KEYWORDS` and `_DEMOGRAPHIC_KEYWORDS`, used only to separate patients and studies.
    study_uid
        Empty if the file has no valid StudyInstanceUID.
    acquisition_seconds
        AcquisitionTime, in seconds since midnight.
    positions
        ImagePositionPatient of each frame, or empty if any frame lacks it.
    patient_orientation
        The first letter of each PatientOrientation value: the directions of a radiograph's rows and columns.
    inversion_offset
        For MONOCHROME1, ITK returns a value v as `inversion_offset - v`. None otherwise.
    has_voi
        Whether the file has a VOI LUT or a window.
    sample_format
        BitsAllocated, BitsStored and PixelRepresentation. With `rescales`, they determine the decoded dtype.
    is_complete
        False if the pixel data is truncated.
    """

    path: Path
    patient: tuple[str, ...]
    study_uid: str
    demographics: tuple[str, ...]
    series_uid: str
    series_number: int | None
    description: str
    kernel: str
    modality: str
    image_type: str
    order: AcquisitionOrder
    acquisition_seconds: float
    frame_count: int
    stack_ids: tuple[str, ...]
    shape: tuple[int, int]
    positions: tuple[Vector, ...]
    orientation: Vector | None
    patient_orientation: str
    slice_location: float | None
    pixel_mm: Vector | None
    slice_spacing_mm: float | None
    rescales: tuple[Rescale, ...]
    inversion_offset: float | None
    has_voi: bool
    sample_format: tuple[str, ...]
    is_complete: bool
    pixel_data: PixelData | None

    @property
    def is_rescaled_to_hu(self) -> bool:
        return self.rescales[0].intercept <= -1000

    @property
    def declares_hu(self) -> bool:
        return self.is_rescaled_to_hu and self.modality == "CT"

    @property
    def is_localizer(self) -> bool:
        return "LOCALIZER" in self.image_type

    @property
    def normal(self) -> Vector:
        if self.orientation is None:
            return 0.0, 0.0, 1.0
        # np.cross is fifty times slower, and this runs for every file.
        ax, ay, az, bx, by, bz = self.orientation
        return ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx

    def list_frames(self) -> list["Frame"]:
        return [Frame(self, number) for number in range(self.frame_count)]


class Frame(NamedTuple):
    """One image of a file. `number` is its zero-based frame index."""

    header: Header
    number: int

    @property
    def position_mm(self) -> float:
        """The coordinate on the patient axis nearest the normal. Unlike a projection, it ignores rounded cosines."""
        header = self.header
        if not header.positions:
            return header.slice_location or 0.0
        normal = header.normal
        return header.positions[self.number][max(range(3), key=lambda axis: abs(normal[axis]))]


@contextmanager
def disable_dicom_validation() -> Iterator[None]:
    """Silence pydicom's validation. Anonymisers leave invalid values, and its warnings and logs would print them."""
    logger = logging.getLogger("pydicom")
    with suppress_warnings("(pydicom|highdicom)"), pydicom.config.disable_value_validation():
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)


def read_header(path: Path, value_cache: ValueCache | None = None) -> Header | None:
    """Parse the header of a DICOM file. Passing one `value_cache` for many files makes that faster.

    Returns
    -------
    None if the file is not an image, such as a DICOMDIR or a report.

    Raises
    ------
    ScanError
        If the header is truncated or damaged, or the file exceeds the size limits.
    """
    try:
        with disable_dicom_validation(), path.open("rb") as file:
            _check_inflated_size(file)
            parsed = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            dataset = CachedAttributes(parsed, {} if value_cache is None else value_cache)
            syntax = parsed.file_meta.get("TransferSyntaxUID")
            if not dataset.get("Rows"):
                sop_class = parsed.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
                if sop_class and "Image Storage" not in sop_class.name:
                    return None
                raise ScanError(TRUNCATED_FILE_MESSAGE)
            if dataset.get("Modality") in _NON_IMAGE_MODALITIES:
                return None
            pixel_data = _locate_pixel_data(dataset, syntax, file.tell())
            return _parse_header(path, dataset, _is_complete(file, dataset, syntax), pixel_data)
    except ScanError:
        raise
    except Exception as error:  # pydicom raises many exception types on damaged input.
        raise ScanError("The header of a DICOM file is truncated or damaged. Export or copy it again.") from error


def _check_inflated_size(file: BinaryIO) -> None:
    """pydicom inflates a deflated file in memory to read its header, so first count its bytes in chunks."""
    head, size = file.read(HEAD_BYTES), file.seek(0, os.SEEK_END)
    if pydicom.uid.DeflatedExplicitVRLittleEndian.encode() in head and size * MAX_DEFLATE_RATIO > MAX_INFLATED_BYTES:
        file.seek(_META_PREFIX_BYTES + int.from_bytes(head[_META_PREFIX_BYTES - 4 : _META_PREFIX_BYTES], "little"))
        decompressor, inflated_bytes = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not decompressor.eof and (chunk := file.read(2**14)):
            inflated_bytes += len(decompressor.decompress(chunk))
            if inflated_bytes > MAX_INFLATED_BYTES:
                raise ScanError(f"The DICOM file inflates to more than the limit of {MAX_INFLATED_BYTES:,} bytes.")
    file.seek(0)


def _parse_header(path: Path, dataset: CachedAttributes, is_complete: bool, pixel_data: PixelData | None) -> Header:
    frame_count = int(_parse_number(dataset.get("NumberOfFrames")) or 1)
    if frame_count < 1:
        raise ValueError(f"NumberOfFrames is {frame_count}")
    shape = int(dataset.get("Rows")), int(dataset.get("Columns"))
    if frame_count > limits.MAX_SLICES:
        # Time and memory grow with `frame_count` from here on.
        limits.check_size(frame_count, *shape)
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or []

    def get_attribute(sequence: str, keyword: str, frame: int = 0) -> Any:
        """Get an attribute from the per-frame or shared functional groups, or from the top level of a classic file."""
        groups = [
            group[sequence][0]
            for group in (*per_frame_groups[frame : frame + 1], *shared_groups)
            if group.get(sequence)
        ]
        return (groups[0] if groups else dataset).get(keyword)

    def get_texts(keywords: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(dataset.get(keyword) or "").strip("^ ").upper() for keyword in keywords)

    def get_rescale(frame: int) -> Rescale:
        slope, intercept = (
            _parse_number(get_attribute("PixelValueTransformationSequence", keyword, frame))
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        return Rescale(slope or 1.0, intercept or 0.0)

    positions = [
        _parse_vector(get_attribute("PlanePositionSequence", "ImagePositionPatient", frame), 3)
        for frame in range(len(per_frame_groups) or 1)
    ]
    orientation = _parse_vector(get_attribute("PlaneOrientationSequence", "ImageOrientationPatient"), 6)
    pixel_mm = _parse_vector(get_attribute("PixelMeasuresSequence", "PixelSpacing"), 2)
    series_number = _parse_number(dataset.get("SeriesNumber"))
    study_uid = str(dataset.get("StudyInstanceUID") or "")
    return Header(
        path,
        patient=get_texts(_PATIENT_KEYWORDS),
        study_uid=study_uid if re.fullmatch(r"\d+(\.\d+){3,}", study_uid) else "",
        demographics=get_texts(_DEMOGRAPHIC_KEYWORDS),
        series_uid=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=None if series_number is None else int(series_number),
        description=str(dataset.get("SeriesDescription") or "").strip(),
        kernel=_parse_kernel(get_attribute("CTReconstructionSequence", "ConvolutionKernel")),
        modality=str(dataset.get("Modality") or "").upper(),
        image_type=str(dataset.get("ImageType") or "").upper(),
        order=AcquisitionOrder(
            _parse_number(dataset.get("AcquisitionNumber")) or 0, _parse_number(dataset.get("InstanceNumber")) or 0
        ),
        acquisition_seconds=_parse_time_seconds(str(dataset.get("AcquisitionTime") or "")),
        frame_count=frame_count,
        stack_ids=tuple(
            str(get_attribute("FrameContentSequence", "StackID", frame) or "") for frame in range(frame_count)
        ),
        shape=shape,
        positions=tuple(position for position in positions if position)
        if all(positions) and len(positions) == frame_count
        else (),
        orientation=orientation if orientation and any(orientation[:3]) and any(orientation[3:]) else None,
        patient_orientation="".join(
            str(direction)[:1].upper() for direction in dataset.get("PatientOrientation") or ""
        ),
        slice_location=_parse_number(dataset.get("SliceLocation")),
        pixel_mm=pixel_mm if pixel_mm and min(pixel_mm) > 0 else None,
        slice_spacing_mm=abs(_parse_number(get_attribute("PixelMeasuresSequence", "SpacingBetweenSlices")) or 0)
        or None,
        rescales=tuple(get_rescale(frame) for frame in range(len(per_frame_groups) or 1)),
        inversion_offset=_compute_inversion_offset(dataset, get_rescale(0)),
        has_voi="VOILUTSequence" in dataset or bool(dataset.get("WindowWidth")),
        sample_format=get_texts(("BitsAllocated", "BitsStored", "PixelRepresentation")),
        is_complete=is_complete,
        pixel_data=pixel_data,
    )


def _parse_kernel(value: Any) -> str:
    """Join the values of ConvolutionKernel. Some vendors add the iterative reconstruction strength as a second."""
    names = value if isinstance(value, pydicom.multival.MultiValue) else [value or ""]
    return " ".join(str(name).strip() for name in names)


def _parse_time_seconds(time: str) -> float:
    match = re.match(r"(\d\d):?(\d\d):?(\d\d)", time)
    return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3]) if match else 0.0


def _compute_inversion_offset(dataset: CachedAttributes, rescale: Rescale) -> float | None:
    if dataset.get("PhotometricInterpretation") != "MONOCHROME1":
        return None
    stored_range_sum = (
        -1 if dataset.get("PixelRepresentation") else 2 ** min(int(dataset.get("BitsStored") or 16), 64) - 1
    )
    return float(stored_range_sum * rescale.slope + 2 * rescale.intercept)


def _locate_pixel_data(dataset: CachedAttributes, syntax: Any, element_offset: int) -> PixelData | None:
    """Return None unless the pixels are 16-bit MONOCHROME2, in a transfer syntax of `_ELEMENT_BYTES`."""
    element_bytes = _ELEMENT_BYTES.get(syntax)
    bits_stored = dataset.get("BitsStored")
    pixel_format = [
        dataset.get(keyword) for keyword in ("PhotometricInterpretation", "SamplesPerPixel", "BitsAllocated", "HighBit")
    ]
    if (
        element_bytes is None
        or bits_stored not in range(1, 17)
        or pixel_format != ["MONOCHROME2", 1, 16, bits_stored - 1]
    ):
        return None
    is_signed, is_jpeg_lossless = bool(dataset.get("PixelRepresentation")), syntax == pydicom.uid.JPEGLosslessSV1
    return PixelData(element_offset + element_bytes, bits_stored, is_signed, is_jpeg_lossless)


def _is_complete(file: BinaryIO, dataset: CachedAttributes, syntax: Any) -> bool:
    """Check the length of the pixel data, at which `file` is positioned. GDCM pads a truncated file with zeros."""
    if syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
        return True
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    if syntax and syntax not in pydicom.uid.UncompressedTransferSyntaxes:
        file.seek(max(start, end - 65_536))
        return _END_OF_FRAGMENTS in file.read()
    samples = 2 if dataset.get("PhotometricInterpretation") == "YBR_FULL_422" else dataset.get("SamplesPerPixel", 1)
    # int() rejects a damaged value that is text or a list, which multiplying would repeat.
    factors = [dataset.get(keyword) for keyword in ("Rows", "Columns", "BitsAllocated")]
    bits = math.prod(map(int, [*factors, samples, dataset.get("NumberOfFrames") or 1]))
    return bool(end - start >= bits // 8 + 8)


def _parse_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if abs(number) < 1e12 else None


def _parse_vector(values: Any, length: int) -> Vector | None:
    numbers = [_parse_number(value) for value in values] if isinstance(values, pydicom.multival.MultiValue) else []
    valid_numbers = tuple(number for number in numbers if number is not None)
    return valid_numbers if len(valid_numbers) == length else None
