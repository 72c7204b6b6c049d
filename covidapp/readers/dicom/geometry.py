"""The order and spacing of a DICOM series' slices."""

from dataclasses import dataclass, replace

import numpy as np

from covidapp.core.arrays import FloatArray
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.scan import ImageGeometry
from covidapp.readers.dicom.acquisitions import remove_repeated_acquisitions
from covidapp.readers.dicom.header import Frame
from covidapp.readers.dicom.study import Series
from covidapp.readers.native import orient_geometry

POSITION_TOLERANCE_MM = 0.05
GAP_RATIO_THRESHOLD = 1.4
TILT_THRESHOLD_DEGREES = 1.0
# A slice is on the regular grid if it is within this fraction of the slice spacing of it.
MAX_GRID_OFFSET_FRACTION = 0.1
# For each PatientOrientation letter: the canonical axis of a radiograph, and whether the letter reverses it.
_RADIOGRAPH_AXES = {"F": (1, False), "H": (1, True), "L": (2, False), "R": (2, True)}


@dataclass(frozen=True)
class SeriesLayout:
    """The slices of a series in native order: ascending along the slice normal, as in ITK.

    `has_positions` is True if the order comes from ImagePositionPatient. `duplicates` has a (retained, omitted) pair
    for each frame that repeats another's position.
    """

    frames: list[Frame]
    geometry: ImageGeometry
    slice_mm: tuple[float, ...] | None
    has_positions: bool
    duplicates: list[tuple[Frame, Frame]]
    flags: tuple[Flag, ...]


def compute_layout(series: Series) -> SeriesLayout:
    """Sort the frames of `series`, drop repeated acquisitions and positions, and flag irregular geometry."""
    first, flags = series.headers[0], []
    frames = [frame for header in series.headers for frame in header.list_frames()]
    if all(header.positions for header in series.headers) and len({frame.position_mm for frame in frames}) > 1:
        frames = remove_repeated_acquisitions(frames)
    omitted_count = series.slice_count - len(frames)
    frames.sort(key=lambda frame: frame.header.order)
    positions_mm, has_positions = _compute_positions(frames, np.array(first.normal))
    duplicates = []
    if positions_mm is None:
        frames.sort(key=lambda frame: frame.header.order.instance)
        steps = np.full(len(frames) - 1, first.slice_spacing_mm) if first.slice_spacing_mm else None
        if len(frames) > 1:
            message = "The slices have no positions, so their order comes from instance numbers or file names."
            flags.append(Flag(FlagCode.NO_POSITIONS, message))
    else:
        order = positions_mm.argsort()
        # `frames` is in acquisition order, so the lowest index at each position is the earliest.
        position_groups = [
            np.sort(group)
            for group in np.split(order, 1 + np.flatnonzero(np.diff(positions_mm[order]) > POSITION_TOLERANCE_MM))
        ]
        duplicates = [(frames[group[0]], frames[index]) for group in position_groups for index in group[1:]]
        retained_indices = [group[0] for group in position_groups]
        frames, steps = [frames[index] for index in retained_indices], np.diff(positions_mm[retained_indices])
    if duplicates:
        message = f"{len(duplicates)} of the images repeat another's position and were left out."
        flags.append(Flag(FlagCode.REPEATED_POSITIONS, message))
    if omitted_count:
        message = f"{omitted_count} of the images are from another acquisition of the same range, and were left out."
        flags.append(Flag(FlagCode.OTHER_ACQUISITION, message))
    if len(frames) > 1 and not series.is_axial:
        flags.append(Flag(FlagCode.RESLICED, "The slices are coronal or sagittal, and were resliced to axial."))
    slice_mm, step_mm = None, 1.0
    if steps is not None and len(steps):
        slice_mm = tuple(((np.r_[steps[0], steps] + np.r_[steps, steps[-1]]) / 2).tolist())
        step_mm = float(steps.mean())
        flags += _check_spacing(steps, frames if has_positions else [])
    geometry = _build_geometry(frames, step_mm)
    if has_positions:
        origins = tuple(tuple(header.positions[frame]) for header, frame in frames)
        regular_origins = geometry.origin + np.outer(np.arange(len(frames)) * step_mm, first.normal)
        if not np.allclose(origins, regular_origins, rtol=0, atol=MAX_GRID_OFFSET_FRACTION * step_mm):
            geometry = replace(geometry, slice_origins=origins)
    if geometry.slice_origins or duplicates or omitted_count or not has_positions:
        geometry = replace(geometry, matches_itk=False)
    return SeriesLayout(frames, geometry, slice_mm, has_positions, duplicates, tuple(flags))


def _compute_positions(frames: list[Frame], normal: FloatArray) -> tuple[FloatArray | None, bool]:
    """Return each frame's position along `normal` or None, and whether it is in patient space.

    SliceLocation is the fallback. Positions that are all equal have been blanked by an anonymiser, and are ignored.
    """
    if all(header.positions for header, _ in frames):
        positions_mm = np.array([header.positions[frame] for header, frame in frames]) @ normal
        if np.ptp(positions_mm) > POSITION_TOLERANCE_MM:
            return positions_mm, True
    locations = {header.slice_location for header, _ in frames}
    if None not in locations and len(locations) > 1:
        return np.array([header.slice_location for header, _ in frames]), False
    return None, False


def _check_spacing(steps: FloatArray, positioned_frames: list[Frame]) -> list[Flag]:
    flags = []
    median_step = float(np.median(steps))
    if steps.max() > GAP_RATIO_THRESHOLD * median_step:
        message = (
            f"There are gaps of up to {steps.max():.1f} mm between slices that are otherwise {median_step:.1f} mm "
            "apart. Volumes bridge the gaps; the mask files have even spacing."
        )
        flags.append(Flag(FlagCode.SLICE_GAPS, message))
    if positioned_frames:
        (first_header, first_frame), (last_header, last_frame) = positioned_frames[0], positioned_frames[-1]
        distance_mm = np.linalg.norm(
            np.subtract(last_header.positions[last_frame], first_header.positions[first_frame])
        )
        tilt = np.degrees(np.arccos(min(1.0, steps.sum() / distance_mm)))
        if tilt > TILT_THRESHOLD_DEGREES:
            message = (
                f"The gantry was tilted by {tilt:.0f}°. Volumes allow for it; the mask files cannot hold the shear."
            )
            flags.append(Flag(FlagCode.GANTRY_TILT, message))
    return flags


def _build_geometry(frames: list[Frame], step_mm: float) -> ImageGeometry:
    header, frame = frames[0]
    row_mm, column_mm = header.pixel_mm or (1.0, 1.0)
    orientation = header.orientation or (1.0, 0, 0, 0, 1.0, 0)
    direction = np.column_stack([orientation[:3], orientation[3:], header.normal])
    origin = header.positions[frame] if header.positions else (0.0, 0.0, 0.0)
    geometry = ImageGeometry(origin, (column_mm, row_mm, step_mm), tuple(direction.ravel().tolist()))
    oriented = orient_geometry(geometry)
    if len(frames) == 1 and (header.orientation is None or oriented.axes[0] != 0) and not header.is_rescaled_to_hu:
        return _apply_patient_orientation(geometry, header.patient_orientation)
    # A single coronal or sagittal slice keeps its native orientation.
    return oriented if oriented.axes[0] == 0 or len(frames) > 1 else geometry


def _apply_patient_orientation(geometry: ImageGeometry, directions: str) -> ImageGeometry:
    """Orient a frontal radiograph by PatientOrientation: the row direction, then the column direction."""
    if len(directions) != 2 or not set(directions) <= _RADIOGRAPH_AXES.keys():
        return geometry
    along_row, down_column = (_RADIOGRAPH_AXES[letter] for letter in directions)
    if along_row[0] == down_column[0]:
        return geometry
    flips = tuple(axis for axis, is_reversed in (down_column, along_row) if is_reversed)
    return replace(geometry, axes=(0, down_column[0], along_row[0]), flips=flips)
