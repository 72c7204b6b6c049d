"""The last step of every reader: from native pixels to a `Scan` with units, in canonical orientation."""

from dataclasses import replace

import numpy as np

from covidapp.core.arrays import Volume
from covidapp.core.scan import ImageGeometry, Scan, Units
from covidapp.errors import ScanError
from covidapp.readers.hounsfield import try_convert_to_hu

# LPS directions of the canonical slice, row and column axes: inferior, posterior and left.
CANONICAL_DIRECTIONS = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def build_scan(native: Volume, geometry: ImageGeometry | None = None, *, intercept: float | None = None) -> Scan:
    """Detect the units of `native`, and reorient it by `geometry`.

    Parameters
    ----------
    native
        (slices, rows, columns) in the file's order. It may be modified in place.
    geometry
        Without it, the orientation is left unchanged.
    intercept
        The rescale intercept, already applied, if the header declares HU.

    Raises
    ------
    ScanError
        If all pixels have the same value.
    """
    if native.dtype.kind == "f":
        _replace_non_finite(native)
    low, high = native.min(), native.max()
    if low == high:
        raise ScanError("The image is blank: every pixel has the same value.")
    rescaled = try_convert_to_hu(native, intercept)
    pixels = rescaled.pixels
    if rescaled.units is Units.GRAYSCALE and low >= 0 and 32 < high <= 255:
        pixels = pixels.astype(np.uint8, copy=False)
    if geometry:
        pixels = geometry.to_canonical(pixels)
        # If the slice axis was transposed, non-contiguous slices would slow every later step.
        pixels = np.ascontiguousarray(pixels) if geometry.axes[0] else pixels
    return Scan(pixels, rescaled.units, grid=geometry, flags=rescaled.flags)


def _replace_non_finite(native: Volume) -> None:
    """Set NaN and infinity to the smaller of 0 and the minimum, in place. A mask of the whole volume is avoided."""
    if indices := [index for index, pixels in enumerate(native) if not np.isfinite(pixels).all()]:
        minimum = min(pixels.min(where=np.isfinite(pixels), initial=0) for pixels in native)
        for index in indices:
            native[index][~np.isfinite(native[index])] = minimum


def build_volume_scan(native: Volume, geometry: ImageGeometry) -> Scan:
    """Like `build_scan`, and set the scan's spacing from `geometry` if that has any."""
    scan = build_scan(native, geometry)
    if not geometry.has_spacing:
        return scan
    step_mm, row_mm, column_mm = geometry.canonical_spacing
    # In a sheared volume, as from a tilted gantry, the distance along the slice normal is less than the step.
    normal_step_mm = step_mm * abs(float(np.linalg.det(np.reshape(geometry.direction, (3, 3)))))
    slice_mm = (normal_step_mm,) * scan.slice_count if scan.is_volume else None
    return replace(scan, pixel_mm=(row_mm, column_mm), slice_mm=slice_mm, is_head_first=geometry.has_orientation)


def orient_geometry(geometry: ImageGeometry) -> ImageGeometry:
    """Return `geometry` with the axis permutation and flips that come closest to the canonical orientation."""
    # The columns of ITK's direction matrix are x, y and z, which is the reverse of the array's axis order.
    alignment = CANONICAL_DIRECTIONS @ np.reshape(geometry.direction, (3, 3))[:, ::-1]
    axes, unassigned = [0, 0, 0], np.abs(alignment)
    for _ in range(3):
        target, source = np.unravel_index(unassigned.argmax(), unassigned.shape)
        axes[target] = int(source)
        unassigned[target, :] = unassigned[:, source] = -1
    flips = tuple(target for target in range(3) if alignment[target, axes[target]] < 0)
    return replace(geometry, axes=tuple(axes), flips=flips)
