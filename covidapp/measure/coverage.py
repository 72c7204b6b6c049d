"""Checking that a mask contains two complete lungs."""

from dataclasses import dataclass
from itertools import pairwise, permutations

import cv2
import numpy as np

from covidapp.core.areas import compute_lung_areas, select_large_slices
from covidapp.core.arrays import FloatArray, LabelMap, SliceSequence
from covidapp.core.labels import Lung
from covidapp.core.morphology import dilate_mask

# Lung area, as a fraction of the largest slice's, above which a lung is taken to continue past a slice.
TRUNCATION_AREA_FRACTION = 0.2
# The length of lung border without chest wall, as a fraction of the lung's width. Single images are often cropped.
MAX_OPEN_BORDER_VOLUME, MAX_OPEN_BORDER_IMAGE = 0.35, 0.7
MAX_CHECKED_SLICES = 8
# A lung's volume divided by the other's. The right lung is typically a sixth larger than the left.
MIN_VOLUME_RATIO = {Lung.RIGHT: 0.75, Lung.LEFT: 0.5}
# The same ratio for part of a chest, where the heart and the diaphragm cause larger differences.
MIN_AREA_RATIO = 0.25
# The axial offset between the two apices, as a fraction of the lungs' height. It is typically under 1 cm.
MAX_APEX_OFFSET_FRACTION = 0.13


@dataclass(frozen=True)
class Coverage:
    """The parts of the lungs that a mask lacks.

    Attributes
    ----------
    missing
        The lungs that have no pixels.
    truncated_axially, truncated_in_plane
        The lungs that extend past the first or last slice, or past the field of view.
    undersized
        The lungs that are too small relative to the other.
    max_gap_mm
        The largest distance between two consecutive slices within the lungs. Slices without lung do not count.
    """

    missing: frozenset[Lung]
    truncated_axially: frozenset[Lung]
    truncated_in_plane: frozenset[Lung]
    undersized: frozenset[Lung]
    max_gap_mm: float

    @property
    def complete_lungs(self) -> list[Lung]:
        return [
            side
            for side in Lung
            if side not in self.missing | self.truncated_axially | self.truncated_in_plane | self.undersized
        ]


def assess_coverage(
    lungs: LabelMap,
    slice_spacing_mm: FloatArray,
    ct_images: SliceSequence | None = None,
    *,
    is_laterality_known: bool = True,
    is_apex_first: bool = True,
    is_sampled: bool = False,
) -> Coverage:
    """Check the lungs against the scan's bounds and against each other.

    Parameters
    ----------
    lungs
        `Lung` values, in the canonical orientation.
    slice_spacing_mm
        The spacing at each slice.
    ct_images
        A CT's 8-bit slices, which show the border of a circular field of view.
    is_laterality_known
        If false, either lung may be the smaller.
    is_apex_first
        Whether the slices run from head to feet.
    is_sampled
        Whether the slices are a sample of a study. If so, axial truncation and gaps are not reported.

    Returns
    -------
    What the mask lacks.
    """
    areas = compute_lung_areas(lungs)
    present_sides = [side for side in Lung if areas[side].any()]
    is_study, total_areas = len(lungs) > 1 and not is_sampled, areas[Lung.RIGHT] + areas[Lung.LEFT]
    truncated_axially = {
        side
        for side in present_sides
        if is_study and areas[side][[0, -1]].max() > TRUNCATION_AREA_FRACTION * areas[side].max()
    }
    open_lengths = _measure_open_border(lungs, ct_images, total_areas)
    max_open_fraction = MAX_OPEN_BORDER_VOLUME if is_study else MAX_OPEN_BORDER_IMAGE
    truncated_in_plane = {
        side for side in present_sides if open_lengths[side] > max_open_fraction * np.sqrt(areas[side].max())
    }
    # The typical volume ratio holds only for a whole chest.
    is_whole_chest = is_study and not truncated_axially and not truncated_in_plane
    undersized, head_first = set(), np.s_[:: 1 if is_apex_first else -1]
    for side, other_side in permutations(present_sides, 2):
        min_ratio = MIN_VOLUME_RATIO[side if is_laterality_known else Lung.LEFT] if is_whole_chest else MIN_AREA_RATIO
        is_too_small = slice_spacing_mm @ areas[side] < min_ratio * (slice_spacing_mm @ areas[other_side])
        if is_too_small or (
            is_whole_chest
            and _is_apex_missing(areas[side][head_first], areas[other_side][head_first], slice_spacing_mm[head_first])
        ):
            undersized.add(side)
    missing = frozenset(Lung).difference(present_sides)
    max_gap_mm = _compute_max_gap_mm(total_areas, slice_spacing_mm) if is_study and present_sides else 0.0
    return Coverage(
        missing, frozenset(truncated_axially), frozenset(truncated_in_plane), frozenset(undersized), max_gap_mm
    )


def _compute_max_gap_mm(areas: FloatArray, slice_spacing_mm: FloatArray) -> float:
    """Return the largest gap that lies between, or next to, slices with a large lung area."""
    large_indices = np.flatnonzero(areas > TRUNCATION_AREA_FRACTION * areas.max())
    first, last = max(large_indices[0] - 1, 0), min(large_indices[-1] + 1, len(areas) - 1)
    indices = [index for index in range(first, last + 1) if areas[index] or index in (first, last)]
    # The two slices that border a gap each account for half of it, plus half of the regular spacing.
    spans_mm = (slice_spacing_mm[start : end + 1].sum() for start, end in pairwise(indices))
    return float(max(spans_mm) - np.median(slice_spacing_mm))


def _measure_open_border(lungs: LabelMap, ct_images: SliceSequence | None, areas: FloatArray) -> dict[Lung, float]:
    """Return each lung's longest contact, in pixels, with the image border or the background around the body."""
    max_lengths = dict.fromkeys(Lung, 0.0)
    for index in select_large_slices(areas, MAX_CHECKED_SLICES):
        background = np.zeros(lungs.shape[1:], bool)
        if ct_images is not None:
            image = ct_images[index]
            low, high = np.percentile(image[::4, ::4], [2, 90])
            background = (image < (2 * low + high) / 3) & (lungs[index] == 0)
        components = cv2.connectedComponents(np.pad(background, 1, constant_values=True).astype(np.uint8))[1]
        # A mask may stop a pixel short of the edge, so the band is two pixels deep and counts half.
        border_band = dilate_mask(components == components[0, 0], 5)[1:-1, 1:-1]
        for side in Lung:
            max_lengths[side] = max(max_lengths[side], np.count_nonzero(lungs[index][border_band] == side.value) / 2)
    return max_lengths


def _is_apex_missing(areas: FloatArray, other_areas: FloatArray, slice_spacing_mm: FloatArray) -> bool:
    positions_mm = slice_spacing_mm.cumsum()
    lung_mm, other_lung_mm = positions_mm[areas > 0], positions_mm[other_areas > 0]
    return bool(
        lung_mm[0] - other_lung_mm[0]
        > max(MAX_APEX_OFFSET_FRACTION * (other_lung_mm[-1] - other_lung_mm[0]), 1.5 * slice_spacing_mm.max())
    )
