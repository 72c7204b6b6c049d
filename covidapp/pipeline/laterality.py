"""Splitting a lung mask into right and left, and detecting mirrored scans."""

import cv2
import numpy as np

from covidapp.core.areas import compute_lung_areas
from covidapp.core.arrays import FloatArray, Image, IntArray, LabelMap, Mask, MaskLike, SliceSequence, create_empty_mask
from covidapp.core.box import Box
from covidapp.core.histogram import compute_percentile
from covidapp.core.labels import Lung
from covidapp.core.morphology import find_nonempty_slices
from covidapp.core.sampling import subsample_evenly
from covidapp.core.threads import map_slices

# The depth of the valley between the lungs in the column profile, as a fraction of its peak.
MIN_VALLEY_DEPTH = 0.15
# The distance from the midline to the seam between the lungs, as a fraction of their width.
MAX_SEAM_OFFSET_FRACTION = 0.22
# The seam's maximum slope, in columns per row.
MAX_SEAM_SLOPE = 2
# The junction line's minimum intensity, from lung (0) to tissue (1), and the seam's cost per pixel on it.
JUNCTION_CONTRAST, JUNCTION_COST = 0.2, 0.15
# The cost per row at the maximum offset, and per column of lateral movement. A lung pixel costs 1.
OFF_CENTER_COST, LATERAL_STEP_COST = 0.03, 0.02
SEAM_BATCH_SIZE, MAX_MIDLINE_SLICES = 64, 80
# The heart's row range, and its maximum offset to the patient's right, as fractions of the lungs' bounding box.
# About 1% of unmirrored scans exceed that offset.
HEART_ROWS_XRAY, HEART_OFFSET_XRAY = (0.55, 0.85), 0.05
HEART_ROWS_CT, HEART_OFFSET_CT = (0.15, 0.5), 0.015
# The right lung's volume divided by the left's, which is typically 1.15.
MIRRORED_VOLUME_RATIO_THRESHOLD = 0.9


def split_left_right(lungs: Mask, images: SliceSequence) -> LabelMap:
    """Split a lung mask into right and left.

    Parameters
    ----------
    lungs, images
        A boolean volume and its 8-bit slices in the canonical orientation, where the patient's right is on the left.

    Returns
    -------
    The mask as `Lung` values. Where the lungs touch, they are split along the pleura between them.
    """
    box, sides = Box.from_mask(lungs), create_empty_mask(lungs.shape, np.uint8)
    midline = find_midline(lungs)
    max_offset = round(MAX_SEAM_OFFSET_FRACTION * box.width)
    band = Box(box.top, box.bottom, max(midline - max_offset, 0), min(midline + max_offset + 1, lungs.shape[2]))
    crossing_indices = find_nonempty_slices(lungs[:, :, midline : midline + 1])
    borders: dict[int, IntArray] = {}
    for start in range(0, len(crossing_indices), SEAM_BATCH_SIZE):
        batch_indices = crossing_indices[start : start + SEAM_BATCH_SIZE]
        costs = np.stack(
            map_slices(
                lambda index: _compute_seam_cost(band.crop(lungs[index]), band.crop(images[index])), batch_indices
            )
        )
        borders.update(
            zip(
                batch_indices,
                (band.left + _find_minimum_cost_seams(costs, midline - band.left)).astype(np.int32),
                strict=True,
            )
        )
    columns = np.arange(box.left, box.right, dtype=np.int32)

    def split_slice(index: int) -> None:
        border = borders[index][:, None] if index in borders else midline
        side = np.uint8(Lung.RIGHT) + (columns >= border).view(np.uint8)
        np.copyto(box.crop(sides[index]), side, where=box.crop(lungs[index]))

    map_slices(split_slice, find_nonempty_slices(lungs))
    return sides


def is_mirrored(lungs: LabelMap) -> bool:
    """Whether the heart lies on the patient's right, in a radiograph or a whole study with `Lung` values."""
    if len(lungs) == 1:
        return _compute_mediastinum_offset(lungs[0], HEART_ROWS_XRAY) < -HEART_OFFSET_XRAY
    right, left = compute_lung_areas(lungs).values()
    min_areas = np.minimum(right, left)
    central_indices = np.flatnonzero(min_areas > min_areas.max() / 2)
    if right.sum() >= MIRRORED_VOLUME_RATIO_THRESHOLD * left.sum() or not len(central_indices):
        return False
    offsets = [
        _compute_mediastinum_offset(lungs[index], HEART_ROWS_CT) for index in subsample_evenly(central_indices, 16)
    ]
    return bool(np.mean(offsets) < -HEART_OFFSET_CT)


def _compute_mediastinum_offset(lungs: LabelMap, rows: tuple[float, float]) -> float:
    """Return the mediastinum's offset to the patient's left within `rows`, as a fraction of the lungs' width."""
    box = Box.from_mask(lungs)
    heart_region, columns = box.crop(lungs)[int(rows[0] * box.height) : int(rows[1] * box.height)], np.arange(box.width)
    right, left = heart_region == Lung.RIGHT.value, heart_region == Lung.LEFT.value
    gap_centers = (np.where(right, columns, 0).max(axis=1) + np.where(left, columns, box.width).min(axis=1)) / 2
    has_both = right.any(axis=1) & left.any(axis=1)
    return float(gap_centers[has_both].mean() / box.width - 0.5) if has_both.any() else 0.0


def find_midline(lungs: MaskLike) -> int:
    """Return the column between the lungs of a volume, or the center column if there is only one lung."""
    profile = subsample_evenly(lungs, MAX_MIDLINE_SLICES).sum(axis=(0, 1), dtype=np.int32).astype(np.float32)
    smoothed = cv2.GaussianBlur(profile[None], (0, 0), len(profile) / 50)[0]
    depth = np.minimum(np.maximum.accumulate(smoothed), np.maximum.accumulate(smoothed[::-1])[::-1]) - smoothed
    if depth.max() <= MIN_VALLEY_DEPTH * smoothed.max():
        return lungs.shape[-1] // 2
    return int(np.median(np.flatnonzero(depth >= 0.95 * depth.max())))


def _compute_seam_cost(lungs: Mask, image: Image) -> FloatArray:
    """Return each pixel's cost: 0 outside the lungs, and lower in bright lung than in dark."""
    smoothed = cv2.GaussianBlur(np.ascontiguousarray(image), (0, 0), 1)
    lung, tissue = compute_percentile(smoothed[lungs], 50), compute_percentile(smoothed[::4, ::4], 90)
    brightness = (smoothed - np.float32(lung)) / max(JUNCTION_CONTRAST * (tissue - lung), 1)
    # Dilation keeps a lateral step from skipping a thin strip of lung at no cost.
    dilated = cv2.dilate(np.ascontiguousarray(lungs).view(np.uint8), np.ones((1, 3), np.uint8))
    return np.asarray(np.clip(1 - brightness, JUNCTION_COST, 1) * (lungs + 0.02 * dilated), np.float32)


def _find_minimum_cost_seams(costs: FloatArray, midline: int) -> IntArray:
    """Return, for each slice of `costs`, the column in each row of the minimum-cost path from top to bottom."""
    slice_count, row_count, width = costs.shape
    steps = np.arange(-MAX_SEAM_SLOPE, MAX_SEAM_SLOPE + 1)
    sources = np.clip(np.arange(width) + steps[:, None], 0, width - 1)
    step_costs = (LATERAL_STEP_COST * np.abs(steps)[:, None]).astype(np.float32)
    totals = costs + (OFF_CENTER_COST * np.abs(np.arange(width) - midline) / (width / 2)).astype(np.float32)
    for row in range(1, row_count):
        totals[:, row] += (totals[:, row - 1].take(sources, axis=1) + step_costs).min(axis=1)
    seams, slice_indices = np.empty((slice_count, row_count), int), np.arange(slice_count)
    seams[:, -1] = totals[:, -1].argmin(axis=1)
    for row in reversed(range(row_count - 1)):
        candidates = sources[:, seams[:, row + 1]]
        seams[:, row] = candidates[(totals[slice_indices, row, candidates] + step_costs).argmin(axis=0), slice_indices]
    return seams
