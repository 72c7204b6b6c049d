"""2.5D input: channels that give a network the context of the adjacent slices."""

import numpy as np

from covidapp.core.arrays import FloatArray

CHANNEL_COUNT = 3
# Slices further apart than this show different anatomy.
MAX_CONTEXT_DISTANCE_MM = 12.0
# Apex-to-base distance, used to estimate the slice spacing of a volume that has none.
TYPICAL_LUNG_HEIGHT_MM = 250.0


def find_adjacent_slices(index: int, slice_spacing_mm: FloatArray, distance_mm: float) -> list[int]:
    """Return the indices about `distance_mm` before and after `index`, or [] if slices are too few or too far apart."""
    slice_count, offset = len(slice_spacing_mm), max(1, round(distance_mm / float(slice_spacing_mm[index])))
    before, after = max(index - offset, 0), min(index + offset, slice_count - 1)
    if slice_count <= 2 * offset or offset * slice_spacing_mm[before : after + 1].max() > MAX_CONTEXT_DISTANCE_MM:
        return []
    return [before, after]


def stack_context_channels(center_slice: FloatArray, adjacent_slices: list[FloatArray]) -> FloatArray:
    """Stack three channels: the slice, its neighbours' mean minus the slice, and their absolute difference.

    The last is large at the diaphragm, where partial volume mixes lung and liver. Both differences are offset by 0.5,
    invariant to the slice order, and constant if `adjacent_slices` is empty.
    """
    before, after = adjacent_slices or (center_slice, center_slice)
    return np.stack([center_slice, 0.5 + ((before + after) / 2 - center_slice), 0.5 + np.abs(after - before)])
