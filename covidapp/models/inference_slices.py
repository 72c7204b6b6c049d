"""The slices of a volume that the segmenters run on. Thin slices are too similar to be worth inferring each."""

from collections.abc import Sequence

import numpy as np

from covidapp.core.arrays import FloatArray

INFERENCE_INTERVAL_MM = 3.2


def compute_slice_positions(slice_spacing_mm: FloatArray) -> FloatArray:
    """Return the position of each slice's center along the slice axis, in mm."""
    return slice_spacing_mm.cumsum() - slice_spacing_mm / 2


def select_inference_slices(slice_range: range, positions_mm: FloatArray) -> list[int]:
    """Return the fewest slices that leave no gap above `INFERENCE_INTERVAL_MM`, except where the scan has one."""
    indices = [slice_range[0]]
    for index in slice_range[1:]:
        next_position_mm = positions_mm[min(index + 1, slice_range[-1])]
        if next_position_mm - positions_mm[indices[-1]] > INFERENCE_INTERVAL_MM + 0.01:
            indices.append(index)
    return indices


def group_adjacent_slices(indices: Sequence[int], slice_spacing_mm: FloatArray) -> list[list[int]]:
    """Split ascending `indices` into runs of adjacent slices. Each is one slice, or fits in `INFERENCE_INTERVAL_MM`."""
    groups: list[list[int]] = []
    for index in indices:
        is_adjacent = bool(groups) and groups[-1][-1] == index - 1
        if is_adjacent and np.sum(slice_spacing_mm[groups[-1][0] : index + 1]) <= INFERENCE_INTERVAL_MM + 0.01:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
