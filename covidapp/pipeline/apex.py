"""Estimating the slice order from the lungs' shape, in a volume of `Lung` values."""

import cv2
import numpy as np

from covidapp.core.areas import compute_lung_areas, compute_slice_areas
from covidapp.core.arrays import LabelMap
from covidapp.core.box import Box
from covidapp.core.labels import Lung
from covidapp.core.sampling import subsample_evenly

# The fraction of a lung's volume, at each end, whose shape is compared.
END_VOLUME_FRACTION = 0.07
# The lung area allowed in the first and last slice, as a fraction of the largest slice's.
MAX_END_AREA_FRACTION = 0.2
# In complete lungs, the dispersion at the apex is about a third of that at the base.
REVERSED_ORDER_RATIO_THRESHOLD = 2.0
MAX_SLICES = 80


def is_apex_first(lungs: LabelMap) -> bool:
    """Return whether the slices more likely run from apex to base."""
    return _compute_end_dispersion_ratio(lungs) <= 1


def is_slice_order_reversed(lungs: LabelMap) -> bool:
    """Return whether the base clearly comes first. This requires a scan that extends past both ends of the lungs."""
    areas = compute_slice_areas(lungs)
    return (
        bool(areas[[0, -1]].max() < MAX_END_AREA_FRACTION * areas.max())
        and _compute_end_dispersion_ratio(lungs) > REVERSED_ORDER_RATIO_THRESHOLD
    )


def _compute_end_dispersion_ratio(lungs: LabelMap) -> float:
    """Return the dispersion of the first slices divided by that of the last.

    At the apex each lung is round and near the other. At the base it is a crescent along the chest wall.
    """
    lungs, ratios = subsample_evenly(lungs, MAX_SLICES), []
    for side, areas in compute_lung_areas(lungs).items():
        if areas.any():
            volume_before, volume_after = areas.cumsum() - areas, areas.sum() - areas.cumsum()
            first, last = (
                np.flatnonzero((outer_volume < END_VOLUME_FRACTION * areas.sum()) & (areas > 0))
                for outer_volume in (volume_before, volume_after)
            )
            ratios.append(_compute_dispersion(lungs[first], side) / _compute_dispersion(lungs[last], side))
    return float(np.exp(np.log(ratios).mean())) if ratios else 1.0


def _compute_dispersion(slices: LabelMap, side: Lung) -> float:
    """Return the normalized moment of inertia of the lung `side`, multiplied by the width of both lungs."""
    box = Box.from_mask(slices)
    moments = [cv2.moments((mask == side.value).view(np.uint8), binaryImage=True) for mask in box.crop(slices)]
    inertia = sum(moment["mu20"] + moment["mu02"] + 1 for moment in moments)
    return float(inertia / sum(moment["m00"] ** 2 for moment in moments) * box.width)
