"""Resampling labels between two grids with world coordinates."""

import numpy as np

from covidapp.core.arrays import FloatArray, LabelMap
from covidapp.core.scan import ImageGeometry
from covidapp.errors import ScanError

# Two grids match if their corners are within this many voxels of each other.
POSITION_TOLERANCE_VOXELS = 0.3


def resample_labels(
    native: LabelMap,
    source: ImageGeometry,
    target: ImageGeometry,
    shape: tuple[int, ...],
    min_retained_fraction: float,
    *,
    is_exact: bool = False,
) -> LabelMap:
    """Resample labels by nearest neighbour, and return them in the target's canonical orientation.

    Parameters
    ----------
    native, source
        The labels and their geometry.
    target, shape
        The target's geometry and canonical shape. If its slices are off the regular grid, each is sampled at its own
        position, unless the labels were drawn on that regular grid.
    min_retained_fraction
        The fraction of the labelled volume that must lie inside the target.
    is_exact
        Whether `source` is known to give the true position of each slice, as a DICOM SEG does.

    Raises
    ------
    ScanError
        If too much of the labelled volume lies outside the target.
    """
    canonical, native_shape = source.to_canonical(native), target.to_stored(np.broadcast_to(False, shape)).shape
    is_slice_for_slice = canonical.shape == shape and not (is_exact and target.slice_origins)
    corners = _compute_corners(source, native.shape), _compute_corners(target, native_shape)
    if is_slice_for_slice and np.allclose(*corners, atol=POSITION_TOLERANCE_VOXELS * max(target.spacing)):
        return canonical
    import SimpleITK as sitk  # Slow to import.

    image = source.to_sitk_image(native)

    def sample_slices(origin: tuple[float, ...], slice_count: int) -> LabelMap:
        size, interpolator = (*native_shape[:0:-1], slice_count), sitk.sitkNearestNeighbor
        resampled = sitk.Resample(image, size, sitk.Transform(), interpolator, origin, target.spacing, target.direction)
        return np.asarray(sitk.GetArrayFromImage(resampled))

    mask = sample_slices(target.origin, native_shape[0])
    original_volume = np.count_nonzero(native) * np.prod(source.spacing)
    if np.count_nonzero(mask) * np.prod(target.spacing) < min_retained_fraction * original_volume:
        raise ScanError(
            "By their headers, the mask lies elsewhere than its scan or reference. It may be of another scan."
        )
    if target.slice_origins:
        if is_slice_for_slice:
            return canonical
        is_crop_of_grid = np.allclose(source.ras_affine[:3, :3], target.ras_affine[:3, :3], rtol=1e-4, atol=1e-5)
        if is_exact or not is_crop_of_grid:
            mask = np.concatenate([sample_slices(origin, 1) for origin in target.slice_origins])
    return target.to_canonical(mask)


def _compute_corners(geometry: ImageGeometry, native_shape: tuple[int, ...]) -> FloatArray:
    last_voxel = geometry.ras_affine @ [*(np.array(native_shape[::-1]) - 1), 1]
    return np.sort([geometry.ras_affine[:, 3], last_voxel], axis=0)
