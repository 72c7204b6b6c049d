"""Recognising how a label map numbers the lobes, from where its labels lie."""

import numpy as np

from covidapp.core.arrays import FloatArray, LabelMap
from covidapp.core.labels import LOBES_BY_LUNG, Lobe, Lung

# The values of RUL, RML, RLL, LUL and LLL: in covidapp, in lungmask, and in TotalSegmentator 2 and 1.
_LOBE_NUMBERINGS = ((1, 2, 3, 4, 5), (3, 4, 5, 1, 2))
_MULTI_ORGAN_NUMBERINGS = ((12, 13, 14, 10, 11), (15, 16, 17, 13, 14))
MAX_SAMPLED_SIDE = 128

UNKNOWN_NUMBERING_MESSAGE = (
    "Its labels do not lie as the lobes do in covidapp's, lungmask's or TotalSegmentator's numbering. It may be "
    "flipped. Otherwise number the right upper, middle and lower lobe 1 to 3, and the left upper and lower 4 and 5."
)


def find_lobe_lookup_table(labels: LabelMap, *, is_head_first: bool, require_all: bool) -> LabelMap | None:
    """Return the table from the values of `labels` to `Lobe` values, or None unless exactly one numbering fits.

    Parameters
    ----------
    labels
        In canonical orientation. It may have other organs' labels too.
    is_head_first
        Whether its slices are known to run from head to feet.
    require_all
        Whether all five lobes must be present. They always must among other organs.
    """
    centroids = _compute_centroids(labels)
    values = sorted(centroids)
    numberings: set[tuple[int, ...]] = {*_MULTI_ORGAN_NUMBERINGS, *(_LOBE_NUMBERINGS if len(values) <= 5 else ())}
    if len(values) == len(Lobe):
        # Tools number each lung's lobes downwards, and start with either lung.
        numberings |= {tuple(values[index - 1] for index in numbering) for numbering in _LOBE_NUMBERINGS}
    matches = []
    for numbering in numberings:
        lobes = {lobe: centroids[value] for lobe, value in zip(Lobe, numbering, strict=True) if value in centroids}
        is_complete = len(lobes) == len(Lobe) or (not require_all and len(lobes) == len(values))
        if is_complete and _are_sides_plausible(lobes) and _are_levels_plausible(lobes, is_head_first):
            matches.append(numbering)
    if len(matches) != 1:
        return None
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[list(matches[0])] = list(Lobe)
    return lookup_table


def _compute_centroids(labels: LabelMap) -> dict[int, FloatArray]:
    """Return each label's (slice, row, column) centroid, as fractions of the shape."""
    stride = max(1, min(labels.shape[1:]) // MAX_SAMPLED_SIDE)
    sample = labels[:, ::stride, ::stride]
    coordinates = np.nonzero(sample)
    values = sample[coordinates]
    counts, sums = np.bincount(values), np.column_stack([np.bincount(values, axis + 0.5) for axis in coordinates])
    return {value: sums[value] / counts[value] / sample.shape for value in np.flatnonzero(counts).tolist()}


def _are_sides_plausible(centroids: dict[Lobe, FloatArray]) -> bool:
    """Whether the lobes of each lung are closer to each other than to the other lung's, which lies to its side."""
    right, left = ([centroids[lobe][2] for lobe in LOBES_BY_LUNG[side] if lobe in centroids] for side in Lung)
    if not right or not left:
        return all(column < 0.5 for column in right) and all(column > 0.5 for column in left)
    return bool(min(left) - max(right) > max(np.ptp(right), np.ptp(left)))


def _are_levels_plausible(centroids: dict[Lobe, FloatArray], is_head_first: bool) -> bool:
    """Whether each upper lobe lies above the others, and the middle lobe above or in front of the lower."""
    pairs = ((Lobe.RUL, Lobe.RML), (Lobe.RUL, Lobe.RLL), (Lobe.LUL, Lobe.LLL))
    directions = {
        float(np.sign(centroids[lower][0] - centroids[upper][0]))
        for upper, lower in pairs
        if upper in centroids and lower in centroids
    }
    if len(directions) > 1 or (is_head_first and -1 in directions):
        return False
    if Lobe.RML not in centroids or Lobe.RLL not in centroids:
        return True
    downward_offset, backward_offset, _ = centroids[Lobe.RLL] - centroids[Lobe.RML]
    return bool(downward_offset * next(iter(directions), 1) > 0 or backward_offset > 0)
