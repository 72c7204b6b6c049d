"""Connected components and morphology of binary masks."""

import cc3d
import cv2
import numpy as np

from covidapp.core.areas import compute_slice_areas
from covidapp.core.arrays import Image, IntArray, Mask, MaskLike, create_empty_mask
from covidapp.core.box import Box

# As a fraction of the largest component. A collapsed lung is larger than this, and bowel gas is smaller.
MIN_COMPONENT_FRACTION = 0.02


def label_components(mask: Mask, *, diagonal: bool = True) -> IntArray:
    """Label the components of a 2D or 3D mask, starting from 1. With `diagonal`, diagonal neighbors are connected."""
    return np.asarray(cc3d.connected_components(np.ascontiguousarray(mask, bool), connectivity=26 if diagonal else 6))


def label_foreground_voxels(mask: Mask, slab_slices: int = 512) -> IntArray:
    """Return `label_components(mask)[mask]`, with labels in memory for only `slab_slices` slices at a time."""
    if len(mask) <= slab_slices:
        return label_components(mask)[mask]
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    slab_ids: list[IntArray] = []
    links, label_count = [], 0
    for start in range(0, len(mask), slab_slices):
        # Each slab repeats the last slice of the previous one, which links their labels.
        slab, shared_count = (
            mask[max(start - 1, 0) : start + slab_slices],
            np.count_nonzero(mask[start - 1]) if start else 0,
        )
        ids = label_components(slab)[slab].astype(np.int32) + label_count
        if shared_count:
            links.append(np.stack([slab_ids[-1][-shared_count:], ids[:shared_count]]))
        slab_ids.append(ids[shared_count:])
        label_count = int(ids.max(initial=label_count))
    edges = np.hstack([np.zeros((2, 1), np.int32), *links])
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(label_count + 1, label_count + 1))
    return csgraph.connected_components(graph, directed=False)[1][np.concatenate(slab_ids)]


def remove_small_components(mask: Mask) -> Mask:
    """Remove the components of a boolean volume that are smaller than `MIN_COMPONENT_FRACTION` of the largest."""
    box, result = Box.from_mask(mask), create_empty_mask(mask.shape, np.bool_)
    labels = label_components(box.crop(mask))
    # np.bincount would convert the labels to int64, which takes gigabytes in a long study.
    sizes = cc3d.statistics(labels, no_slice_conversion=True)["voxel_counts"]
    sizes[0] = 0
    is_retained = sizes >= max(MIN_COMPONENT_FRACTION * sizes.max(), 1)
    for label_slice, result_slice in zip(labels, box.crop(result), strict=True):
        result_slice[:] = is_retained.take(label_slice)
    return result


def select_overlapping_components(mask: Mask, other: Mask, *, diagonal: bool = True) -> Mask:
    """Return the components of the 2D or 3D `mask` that overlap `other`."""
    labels = label_components(mask, diagonal=diagonal)
    is_overlapping = np.zeros(labels.max(initial=0) + 1, bool)
    is_overlapping[labels[mask & other]] = True
    result = np.zeros_like(mask)
    result[mask] = is_overlapping[labels[mask]]
    return result


def find_nonempty_slices(mask: MaskLike) -> list[int]:
    return list(np.flatnonzero(compute_slice_areas(mask)).tolist())


def select_largest_components(mask: Mask, max_count: int, *, min_fraction: float = 0.0) -> Mask:
    """Keep up to `max_count` components of a 2D mask, each at least `min_fraction` of the largest's area."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    sizes = statistics[1:, cv2.CC_STAT_AREA]
    is_selected = np.zeros(len(statistics), bool)
    for index in np.argsort(-sizes)[:max_count]:
        is_selected[index + 1] = sizes[index] >= min_fraction * sizes.max()
    return is_selected[np.asarray(labels)]


def fill_holes(mask: Mask) -> Mask:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros(mask.shape, np.uint8), contours, -1, (1,), cv2.FILLED) > 0


def compute_convex_hull(mask: Mask) -> Mask:
    if not mask.any():
        return mask > 0
    points = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), points, (1,)) > 0


def create_disk_kernel(diameter: int) -> Image:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))


def create_ellipse_mask(shape: tuple[int, ...], radius: float) -> Mask:
    """Return a centered ellipse, such as a CT's field of view. A `radius` of 1 touches the image's borders."""
    y, x = (np.linspace(-1, 1, length) for length in shape)
    return np.asarray(x**2 < radius**2 - y[:, None] ** 2)


def open_mask(mask: Mask, diameter: int) -> Mask:
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, create_disk_kernel(diameter)) > 0


def close_mask(mask: Mask, diameter: int) -> Mask:
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, create_disk_kernel(diameter)) > 0


def dilate_mask(mask: Mask, diameter: int) -> Mask:
    return cv2.dilate(mask.astype(np.uint8), create_disk_kernel(diameter)) > 0


def erode_mask(mask: Mask, diameter: int) -> Mask:
    return cv2.erode(mask.astype(np.uint8), create_disk_kernel(diameter)) > 0
