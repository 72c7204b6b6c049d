"""Reading of masks from files or memory, and their alignment with a scan's grid."""

from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LOBES, LOBES_BY_LUNG, LUNGS, Lobe
from covidapp.core.scan import ImageGeometry, Scan
from covidapp.errors import ScanError
from covidapp.readers.identity import read_scan_identity
from covidapp.readers.lobe_numbering import UNKNOWN_NUMBERING_MESSAGE, find_lobe_lookup_table
from covidapp.readers.mask_resampling import resample_labels
from covidapp.readers.mask_sources import decode_mask
from covidapp.readers.mask_values import MAX_LABELS as MAX_LABELS
from covidapp.readers.mask_values import convert_to_labels
from covidapp.readers.segments import UNASSIGNED_LUNG, combine_segments

# Minimum fraction of a mask's volume that must remain after resampling to another grid.
MIN_RETAINED_FRACTION, MIN_SCORING_RETAINED_FRACTION = 0.8, 0.95
ASSUMED_ORIENTATION_MESSAGE = (
    "A mask or its counterpart has no orientation, so its slices, rows and columns were taken to be stored in the same "
    "order."
)


class LabelVolume(NamedTuple):
    """A mask's labels in native orientation.

    Attributes
    ----------
    geometry
        None if the source has no spacing.
    map_name
        The label map whose values these are known to be, from segment names or the lobes' positions; otherwise None.
    study_uid
        None unless the source is a DICOM SEG.
    """

    native: LabelMap
    geometry: ImageGeometry | None
    map_name: str | None = None
    study_uid: str | None = None

    @property
    def canonical(self) -> LabelMap:
        return self.geometry.to_canonical(self.native) if self.geometry else self.native


class AlignedMask(NamedTuple):
    """A mask on the grid of `Scan.pixels`. `map_name` is as in `LabelVolume`, and may be the lobes for a lung mask."""

    labels: LabelMap
    map_name: str | None
    is_orientation_assumed: bool


def read_label_volume(source: object, map_name: str | None = None) -> LabelVolume:
    """Read a mask.

    Parameters
    ----------
    source
        A file, a directory with a file for each lobe or lung, an array or an image.
    map_name
        The label map to read. It selects segments by name, and converts other tools' lobe numbers to `Lobe` values, or
        for the lungs to `Lung` values. Without it, the segments must all be of one map.

    Raises
    ------
    ScanError
        If `source` cannot be read, is a scan, or is ambiguous.
    """
    volume = _read_source(source, map_name)
    is_head_first = bool(volume.geometry and volume.geometry.has_orientation)
    if not volume.map_name and (table := _find_lobe_table(volume.canonical, map_name, is_head_first)) is not None:
        volume = volume._replace(native=table[volume.native], map_name=LOBES)
    if (volume.map_name, map_name) == (LOBES, LUNGS):
        return volume._replace(native=merge_lobes(volume.native), map_name=LUNGS)
    return volume


def read_aligned_mask(scan: Scan, source: object, map_name: str | None = None) -> AlignedMask:
    """Like `read_label_volume`, and align the mask with `scan.pixels`. Lobes that stand for the lungs are kept."""
    volume = _read_source(source, map_name)
    if volume.study_uid and read_scan_identity(scan).study_uid not in ("", volume.study_uid):
        raise ScanError("The DICOM SEG is of another study.")
    if scan.has_reversed_input_axes and isinstance(source, np.ndarray):
        native = volume.native.T if scan.is_volume else volume.native.swapaxes(1, 2)
        volume = LabelVolume(np.ascontiguousarray(native), None)
    labels, known_map = align_labels(volume, scan.grid, scan.pixels.shape), volume.map_name
    if not known_map and (table := _find_lobe_table(labels, map_name, scan.is_head_first)) is not None:
        labels, known_map = table[labels], LOBES
    # The caller of the Python API has both arrays at hand.
    is_assumed = scan.is_volume and scan.input_shape is None and is_orientation_assumed(volume.geometry, scan.grid)
    return AlignedMask(labels, known_map, is_assumed)


def read_aligned_labels(scan: Scan, source: object, map_name: str | None = None) -> LabelMap:
    """Return the labels of `read_aligned_mask`."""
    return read_aligned_mask(scan, source, map_name).labels


def merge_lobes(lobes: LabelMap) -> LabelMap:
    """Convert `Lobe` values to `Lung` values. `UNASSIGNED_LUNG` is kept."""
    lookup_table = np.arange(UNASSIGNED_LUNG + 1, dtype=np.uint8)
    for side, side_lobes in LOBES_BY_LUNG.items():
        lookup_table[list(side_lobes)] = side
    return lookup_table[lobes]


def is_orientation_assumed(first: ImageGeometry | None, second: ImageGeometry | None) -> bool:
    """Whether exactly one of two volumes has an orientation, so that aligning them rests on their storage order."""
    return _has_orientation(first) != _has_orientation(second)


def align_labels(
    labels: LabelVolume,
    geometry: ImageGeometry | None,
    shape: tuple[int, ...],
    *,
    min_retained_fraction: float = MIN_RETAINED_FRACTION,
) -> LabelMap:
    """Convert a mask to the canonical orientation and grid of a target volume.

    If both have world coordinates the mask is resampled, so it may be cropped, as 3D Slicer saves it, or have another
    resolution. If either has no orientation, the mask is assumed to be stored like the target.

    Parameters
    ----------
    labels
        The mask.
    geometry, shape
        The target's geometry and canonical shape.
    min_retained_fraction
        The fraction of the mask's volume that must lie inside the target.

    Raises
    ------
    ScanError
        If the shapes differ and the mask cannot be resampled, or too much of it lies outside the target.
    """
    source = labels.geometry
    if geometry is None:
        mask = labels.canonical if _has_orientation(source) else labels.native
    elif source and source.has_world_coordinates and geometry.has_world_coordinates and shape[0] > 1:
        is_seg = labels.study_uid is not None
        mask = resample_labels(labels.native, source, geometry, shape, min_retained_fraction, is_exact=is_seg)
    elif source and _has_orientation(source) and _has_orientation(geometry):
        # A radiograph's canonical orientation also depends on PatientOrientation, which its mask lacks.
        is_stored_alike = np.allclose(source.direction, geometry.direction, atol=1e-3)
        mask = geometry.to_canonical(labels.native) if is_stored_alike else labels.canonical
    else:
        mask = geometry.to_canonical(labels.native)
    if mask.shape != shape:
        sizes = [" × ".join(map(str, array_shape[::-1])) for array_shape in (mask.shape, shape)]
        raise ScanError(f"The mask is {sizes[0]}, and its scan or reference is {sizes[1]}. They must be on one grid.")
    return mask


def resample_to_common_grid(
    first: LabelVolume, second: LabelVolume
) -> tuple[LabelMap, LabelMap, tuple[float, ...] | None]:
    """Return both masks in canonical orientation, and their spacing or None.

    The grid with the larger physical extent is used, because the other mask may be cropped.
    """

    def rank_grid(labels: LabelVolume) -> tuple[bool, float]:
        extent = float(labels.native.size * np.prod(labels.geometry.spacing)) if labels.geometry else 0
        return _has_orientation(labels.geometry), extent

    larger, smaller = sorted((first, second), key=rank_grid, reverse=True)
    masks = (
        larger.canonical,
        align_labels(
            smaller, larger.geometry, larger.canonical.shape, min_retained_fraction=MIN_SCORING_RETAINED_FRACTION
        ),
    )
    first_mask, second_mask = masks if larger is first else masks[::-1]
    return first_mask, second_mask, larger.geometry.canonical_spacing if larger.geometry else None


def _read_source(source: object, map_name: str | None) -> LabelVolume:
    shape, geometry, channels, segments, study_uid = decode_mask(source)
    if channels is None:
        native, known_map = combine_segments(segments, shape, map_name)
    else:
        native, known_map = convert_to_labels(channels, is_raster=geometry is None and shape[0] == 1), None
    if map_name == LOBES and known_map:
        native[native == UNASSIGNED_LUNG] = 0
    return LabelVolume(native, geometry if geometry and geometry.has_spacing else None, known_map, study_uid)


def _find_lobe_table(canonical: LabelMap, map_name: str | None, is_head_first: bool) -> LabelMap | None:
    """Return the lookup table to `Lobe` values, which a lobe mask must have and a mask of five labels may have."""
    max_label = int(canonical.max())
    may_have_lobes = {LOBES: max_label > 0, LUNGS: max_label >= len(Lobe), None: max_label == len(Lobe)}
    if not may_have_lobes.get(map_name):
        return None
    lookup_table = find_lobe_lookup_table(canonical, is_head_first=is_head_first, require_all=map_name != LOBES)
    if lookup_table is None and map_name == LOBES:
        raise ScanError(UNKNOWN_NUMBERING_MESSAGE)
    return lookup_table


def _has_orientation(geometry: ImageGeometry | None) -> bool:
    return geometry is not None and geometry.has_orientation and geometry.has_spacing
