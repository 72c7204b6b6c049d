"""Reading a DICOM SEG as named segments on a regular grid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom

from covidapp.core.arrays import FloatArray, IntArray, Mask
from covidapp.core.scan import ImageGeometry
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.dicom.geometry import POSITION_TOLERANCE_MM
from covidapp.readers.dicom.header import disable_dicom_validation
from covidapp.readers.mask_values import PROBABILITY_THRESHOLD, SCAN_MESSAGE
from covidapp.readers.native import orient_geometry
from covidapp.readers.segment_names import interpret_segment_name
from covidapp.readers.segments import Segment


def read_seg(path: Path) -> tuple[list[Segment], tuple[int, ...], ImageGeometry | None, str]:
    """Read a binary, fractional or label map segmentation.

    Returns
    -------
    Its segments, their (slices, rows, columns), their geometry, and the study's UID. The slices span the stored frames
    only. A radiograph's SEG has no geometry.

    Raises
    ------
    ScanError
        If the file is no SEG, is damaged, or is outside the size limits.
    """
    with _translate_seg_errors():
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if "SegmentSequence" not in header:
            raise ScanError(SCAN_MESSAGE if "Rows" in header else "It is a DICOM file, but not a SEG.")
        limits.check_mask_size((header.Columns, header.Rows))
        seg = highdicom.seg.segread(path)
        frames = seg.PerFrameFunctionalGroupsSequence
        slice_indices, geometry = _locate_frames(seg, frames)
        shape = int(slice_indices.max()) + 1, int(seg.Rows), int(seg.Columns)
        limits.check_mask_size(shape[::-1])
        segments = [
            Segment(
                _get_name(item),
                item.SegmentNumber,
                partial(_read_segment, seg, item.SegmentNumber, slice_indices, shape),
            )
            for item in seg.SegmentSequence
            # 0 is the background of a label map.
            if item.SegmentNumber
        ]
        return segments, shape, geometry, str(seg.get("StudyInstanceUID", ""))


def _get_name(description: Any) -> str:
    """Return the segment's label, or its coded type if only that is a known name."""
    label = str(description.get("SegmentLabel", ""))
    names = [label, *(str(code.CodeMeaning) for code in description.get("SegmentedPropertyTypeCodeSequence", ()))]
    return next((name for name in names if interpret_segment_name(name).map_name), label)


def _read_segment(seg: Any, number: int, slice_indices: IntArray, shape: tuple[int, ...]) -> Mask:
    mask = np.zeros(shape, bool)
    with _translate_seg_errors():
        threshold = PROBABILITY_THRESHOLD * seg.get("MaximumFractionalValue", 1)
        for index, frame in enumerate(seg.PerFrameFunctionalGroupsSequence):
            if seg.SegmentationType == "LABELMAP":
                mask[slice_indices[index]] |= seg.get_stored_frame(index + 1) == number
            elif _get_group(seg, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber == number:
                mask[slice_indices[index]] |= seg.get_stored_frame(index + 1) >= threshold
    return mask


def _locate_frames(seg: Any, frames: Sequence[Any]) -> tuple[IntArray, ImageGeometry | None]:
    """Return the slice index of each frame, and the grid's geometry, which is sheared for a tilted gantry."""
    if _get_group(seg, frames[0], "PlanePositionSequence") is None:
        sources = (_get_group(seg, frame, "DerivationImageSequence") for frame in frames)
        if len({item.SourceImageSequence[0].ReferencedSOPInstanceUID for item in sources if item}) > 1:
            raise ScanError("The SEG is of several images, and has no positions to order them by.")
        return np.zeros(len(frames), int), None
    origins = np.array(
        [_get_group(seg, frame, "PlanePositionSequence").ImagePositionPatient for frame in frames], float
    )
    orientation = np.array(_get_group(seg, frames[0], "PlaneOrientationSequence").ImageOrientationPatient, float)
    measures, normal = _get_group(seg, frames[0], "PixelMeasuresSequence"), np.cross(orientation[:3], orientation[3:])
    first_origin, last_origin = origins[(origins @ normal).argmin()], origins[(origins @ normal).argmax()]
    offsets_mm = (origins - first_origin) @ normal
    step_mm = _estimate_slice_spacing_mm(offsets_mm, measures)
    slice_indices = np.rint(offsets_mm / step_mm).astype(int)
    step = (last_origin - first_origin) / offsets_mm.max() * step_mm if slice_indices.any() else normal * step_mm
    direction = np.column_stack([orientation[:3], orientation[3:], step / np.linalg.norm(step)])
    spacing = float(measures.PixelSpacing[1]), float(measures.PixelSpacing[0]), float(np.linalg.norm(step))
    geometry = ImageGeometry(tuple(first_origin.tolist()), spacing, tuple(direction.ravel().tolist()))
    return slice_indices, orient_geometry(geometry)


def _estimate_slice_spacing_mm(offsets_mm: FloatArray, measures: Any) -> float:
    """Writers omit empty frames, so the distances between the stored ones may all be multiples of the spacing."""
    steps = np.diff(np.sort(offsets_mm))
    steps = steps[steps > POSITION_TOLERANCE_MM]
    declared_mm = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0))
    if declared_mm and np.allclose(np.rint(offsets_mm / declared_mm), offsets_mm / declared_mm, rtol=0, atol=0.1):
        return declared_mm
    return float(steps.min()) if len(steps) else 1.0


def _get_group(seg: Any, frame: Any, keyword: str) -> Any:
    """Return the item of a frame's own or the shared functional group `keyword`, or None."""
    items = frame.get(keyword) or seg.SharedFunctionalGroupsSequence[0].get(keyword)
    return items[0] if items else None


@contextmanager
def _translate_seg_errors() -> Iterator[None]:
    try:
        with disable_dicom_validation():
            yield
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError, EOFError) as error:
        raise ScanError("The DICOM SEG is truncated or damaged, or lacks required attributes.") from error
