"""Fitting a user's lobes to the lungs, so that the lobes' volumes and lesions add up to the lungs'."""

import cv2
import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import Lung
from covidapp.core.morphology import find_nonempty_slices
from covidapp.readers.mask import merge_lobes


def fit_lobes_to_lungs(lobes: LabelMap, lungs: LabelMap) -> LabelMap:
    """Clip `lobes` to their lung, and give each remaining lung voxel the nearest lobe of its side.

    A lung without any lobe gets none. Nearness is measured within the nearest slice that has a lobe of that side.
    """
    sides = merge_lobes(lobes)
    fitted = lobes * (sides == lungs)
    for side in Lung:
        if not (source_indices := find_nonempty_slices(sides == side.value)):
            continue
        unassigned = (lungs == side.value) & (fitted == 0)
        for index in find_nonempty_slices(unassigned):
            source_index = source_indices[np.abs(np.subtract(source_indices, index)).argmin()]
            nearest_lobes = _expand_labels(lobes[source_index] * (sides[source_index] == side.value))
            np.copyto(fitted[index], nearest_lobes, where=unassigned[index])
    return np.asarray(fitted)


def compute_lobe_iou(lobes: LabelMap, lungs: LabelMap) -> float:
    """Return the IoU of the non-empty `lobes` with their own sides of `lungs`, without any lung that has no lobe."""
    sides, intersection, union = merge_lobes(lobes), 0, 0
    for side in Lung:
        if (side_lobes := sides == side.value).any():
            intersection += int(np.count_nonzero(side_lobes & (lungs == side.value)))
            union += int(np.count_nonzero(side_lobes | (lungs == side.value)))
    return intersection / union


def _expand_labels(labels: LabelMap) -> LabelMap:
    """Give every pixel of a slice the value of the nearest labelled pixel."""
    background = np.ascontiguousarray(labels == 0).view(np.uint8)
    _, seed_ids = cv2.distanceTransformWithLabels(background, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    lookup_table = np.zeros(seed_ids.max() + 1, np.uint8)
    lookup_table[seed_ids[labels > 0].astype(np.intp)] = labels[labels > 0]
    return lookup_table[seed_ids.astype(np.intp)]
