"""Per-slice pixel counts of masks."""

import numpy as np

from covidapp.core.arrays import FloatArray, LabelMap, MaskLike
from covidapp.core.labels import LESIONS, LUNGS, Lung, NamedMasks
from covidapp.core.sampling import subsample_evenly


def compute_slice_areas(mask: MaskLike) -> FloatArray:
    """Count the nonzero pixels in each slice of `mask`."""
    # np.count_nonzero is ten times slower with an `axis` argument.
    return np.array([np.count_nonzero(slice_mask) for slice_mask in mask])


def compute_lung_areas(lungs: LabelMap) -> dict[Lung, FloatArray]:
    """Count the pixels of each lung in each slice of a volume of `Lung` labels."""
    left_areas = np.array([np.count_nonzero(slice_mask == Lung.LEFT.value) for slice_mask in lungs])
    return {Lung.RIGHT: compute_slice_areas(lungs) - left_areas, Lung.LEFT: left_areas}


def select_large_slices(areas: FloatArray, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices of the slices with at least half the largest area."""
    return subsample_evenly(np.flatnonzero(areas >= areas.max() / 2).tolist(), max_count)


def compute_lesion_fraction(maps: NamedMasks) -> float:
    """Divide the lesion pixel count by the lung pixel count."""
    return float(np.count_nonzero(maps[LESIONS]) / max(int(np.count_nonzero(maps[LUNGS])), 1))
