"""The lesions' distribution and density, which radiologists use to recognize COVID-19."""

from typing import NamedTuple

import cv2
import numpy as np

from covidapp.core.arrays import LabelMap, Mask
from covidapp.core.box import Box
from covidapp.core.labels import Lesion
from covidapp.core.morphology import compute_convex_hull

# The lungs' box is subsampled to no less than this width.
MIN_WIDTH_PX = 128


class LesionPattern(NamedTuple):
    """Each value is higher in COVID-19, and is 0 without lesions.

    Attributes
    ----------
    bilaterality
        0 for lesions in one lung only, and 1 for an equal area in both.
    ground_glass_fraction
        Of the lesions' area. It is 0 for lesions without a type.
    peripherality
        1 minus the lesions' mean depth below the chest wall over the lungs' mean depth.
    multifocality
        The logarithm of the effective number of lesions, which is their count if they are of one size.
    dependent_offset
        The lesions' mean distance below the lungs' middle row, over the lungs' height. That is posterior on CT, and
        caudal on X-ray.
    """

    bilaterality: float = 0.0
    ground_glass_fraction: float = 0.0
    peripherality: float = 0.0
    multifocality: float = 0.0
    dependent_offset: float = 0.0


def measure_lesion_pattern(lungs: Mask, lesions: LabelMap, midline: int) -> LesionPattern:
    """Return the pattern of the volume `lesions`, whose two lungs are on either side of the column `midline`.

    Bilaterality is the mean of the slices. In the other values a slice counts by its lesions' area.
    """
    right, left = (np.count_nonzero(side, axis=(1, 2)) for side in np.split(lesions, [midline], axis=2))
    indices = np.flatnonzero(right + left)
    if not indices.size:
        return LesionPattern()
    slice_values = [_measure_slice(lungs[index], lesions[index]) for index in indices]
    return LesionPattern(
        float(np.mean(2 * np.minimum(right, left) / np.maximum(right + left, 1))),
        *np.average(slice_values, axis=0, weights=(right + left)[indices]).tolist(),
    )


def _measure_slice(lungs: Mask, lesions: LabelMap) -> tuple[float, float, float, float]:
    box = Box.from_mask(lungs)
    step = max(box.width // MIN_WIDTH_PX, 1)
    lungs, lesions = np.pad(box.crop(lungs)[::step, ::step], 1), np.pad(box.crop(lesions)[::step, ::step], 1)
    is_lesion = lungs & (lesions > 0)
    if not is_lesion.any():
        return 0, 0, 0, 0
    depth = cv2.distanceTransform(compute_convex_hull(lungs).view(np.uint8), cv2.DIST_L2, 3)
    areas = cv2.connectedComponentsWithStats(is_lesion.view(np.uint8))[2][1:, cv2.CC_STAT_AREA].astype(float)
    return (
        float(np.mean(lesions[is_lesion] == Lesion.GROUND_GLASS.value)),
        1 - float(depth[is_lesion].mean() / depth[lungs].mean()),
        float(np.log(areas.sum() ** 2 / np.square(areas).sum())),
        float(np.nonzero(is_lesion)[0].mean() / (len(lungs) - 1) - 0.5),
    )
