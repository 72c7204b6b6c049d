"""Exact distances between the surfaces of two masks, in a time that does not grow with the distance.

The squared distance is separable: a 2D distance transform of each slice, then a minimum across the slices, which is
evaluated at the surface voxels only. A KD-tree is far slower for distant surfaces, and SciPy's overflows the stack
in a process that flushes denormals to zero.
"""

from collections.abc import Sequence
from math import isclose

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Mask
from covidapp.core.threads import map_slices


def compute_surface_distances(first: Mask, second: Mask, spacing: Sequence[float]) -> FloatArray:
    """Return the distance from each surface voxel of either mask to the nearest surface voxel of the other.

    Parameters
    ----------
    first, second
        Non-empty boolean masks of one shape, 2D or 3D. A surface voxel has a face on the background or the border.
    spacing
        One number per axis.
    """
    if first.ndim == 2:
        first, second, spacing = first[None], second[None], (1.0, *spacing)
    # Along an axis of length 1, every voxel would be on the surface.
    eroded_axes = [axis for axis in range(3) if first.shape[axis] > 1] or [0]
    box = find_bounding_box(first | second)
    # OpenCV's fast transform needs square pixels.
    slice_axis = min(range(3), key=lambda axis: np.ptp(np.delete(spacing, axis)))
    surfaces = [
        np.ascontiguousarray(np.moveaxis(_extract_surface(mask[box], eroded_axes), slice_axis, 0))
        for mask in (first, second)
    ]
    spacing = (spacing[slice_axis], *np.delete(spacing, slice_axis))
    return np.concatenate(
        [_compute_directed_distances(surfaces[index], surfaces[1 - index], spacing) for index in (0, 1)]
    )


def find_bounding_box(mask: Mask) -> tuple[slice, ...]:
    """Return the index ranges of the nonzero values of a 3D `mask`. A margin of one voxel keeps its surface."""
    projection = mask.max(axis=0)
    profiles = (mask.max(axis=(1, 2)), projection.max(axis=1), projection.max(axis=0))
    return tuple(
        slice(max(indices[0] - 1, 0), indices[-1] + 2) if (indices := np.flatnonzero(profile)).size else slice(2)
        for profile in profiles
    )


def _extract_surface(mask: Mask, axes: Sequence[int]) -> Mask:
    interior = mask.copy()
    for axis in axes:
        source, target = np.moveaxis(mask, axis, 0), np.moveaxis(interior, axis, 0)
        target[1:] &= source[:-1]
        target[:-1] &= source[1:]
        target[[0, -1]] = False
    return np.asarray(mask ^ interior)


def _compute_directed_distances(source: Mask, target: Mask, spacing: Sequence[float]) -> FloatArray:
    queries = (source > target).reshape(len(source), -1)
    coincident = np.zeros(np.count_nonzero(source) - np.count_nonzero(queries))
    is_queried = queries.any(axis=0)
    if not is_queried.any():
        return coincident
    pixel_indices, row_by_pixel = np.flatnonzero(is_queried), np.cumsum(is_queried) - 1
    target_indices = np.flatnonzero(target.any(axis=(1, 2)))

    def transform_slice(index: int) -> FloatArray:
        return np.square(_compute_distance_transform(target[index], spacing[1:]).take(pixel_indices))

    # A row for each queried pixel, and a column for each slice of the target.
    in_plane = cv2.transpose(np.stack(map_slices(transform_slice, target_indices.tolist())))

    def query_slice(index: int) -> FloatArray:
        rows = row_by_pixel[np.flatnonzero(queries[index])]
        across = np.square((target_indices - index) * spacing[0], dtype=np.float32)
        # No slice can be nearer than its own offset, so the nearest slice bounds the search.
        bound = in_plane[rows, across.argmin()].max() + across.min()
        start, last = np.flatnonzero(across <= bound)[[0, -1]]
        squared = in_plane[rows, start : last + 1]
        return np.asarray(np.add(squared, across[start : last + 1], out=squared).min(axis=1))

    squared_distances = map_slices(query_slice, np.flatnonzero(queries.any(axis=1)).tolist())
    return np.asarray(np.sqrt(np.concatenate([coincident, *squared_distances])))


def _compute_distance_transform(surface: Mask, spacing: Sequence[float]) -> FloatArray:
    if isclose(*spacing, rel_tol=1e-7):
        distances = cv2.distanceTransform((~surface).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        return np.asarray(distances * np.float32(spacing[0]))
    from scipy import ndimage  # Slow to import.

    return np.asarray(ndimage.distance_transform_edt(~surface, spacing), np.float32)
