"""A decoded scan: pixels, geometry and units. It holds no patient field."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from covidapp.core.arrays import ArrayT, FloatArray, Image, LabelMap, Volume
from covidapp.core.files import compute_fingerprint
from covidapp.core.flags import Flag
from covidapp.core.labels import Modality

if TYPE_CHECKING:
    import SimpleITK as sitk

# Lower and upper HU of the display window: level -600, width 1500.
LUNG_WINDOW = (-1350.0, 150.0)
# Converts between RAS (NIfTI) and LPS (DICOM, ITK) coordinates. It is its own inverse.
_RAS_AND_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


class Units(StrEnum):
    HU = "HU"
    GRAYSCALE = "grey"


@dataclass(frozen=True)
class ImageGeometry:
    """A volume's position in LPS patient space, and the mapping from its native array to `Scan.pixels`.

    The native array is in the file's axis order, as SimpleITK reads it. The canonical array is `Scan.pixels`.

    Attributes
    ----------
    origin, spacing, direction
        As in ITK: (x, y, z) order, in mm.
    axes, flips
        Canonical axis i is native axis `axes[i]`, reversed if i is in `flips`.
    has_orientation
        False if the file has no orientation, and `direction` is a default.
    is_spacing_overridden
        True if `spacing` comes from the user instead of the file.
    slice_origins
        The position of each native slice, if gaps or a gantry tilt put the slices off the regular grid.
    matches_itk
        False if ITK's own readers give the source another grid, or cannot read it.
    """

    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    direction: tuple[float, ...]
    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[int, ...] = ()
    has_orientation: bool = True
    is_spacing_overridden: bool = False
    slice_origins: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
    matches_itk: bool = True

    @classmethod
    def create_default(cls, spacing: tuple[float, ...] = (1.0, 1.0, 1.0)) -> "ImageGeometry":
        """Create the geometry of a volume that has no origin or orientation."""
        return cls((0.0, 0.0, 0.0), spacing, tuple(np.eye(3).ravel().tolist()), has_orientation=False)

    @classmethod
    def from_ras_affine(cls, affine: FloatArray) -> "ImageGeometry":
        lps_affine = _RAS_AND_LPS @ affine
        axis_vectors, spacing = lps_affine[:3, :3], np.linalg.norm(lps_affine[:3, :3], axis=0)
        return cls(
            tuple(lps_affine[:3, 3].tolist()), tuple(spacing.tolist()), tuple((axis_vectors / spacing).ravel().tolist())
        )

    @property
    def ras_affine(self) -> FloatArray:
        """The NIfTI affine, from native voxel indices (x, y, z) to RAS coordinates in mm."""
        lps_affine = np.eye(4)
        lps_affine[:3, :3], lps_affine[:3, 3] = np.reshape(self.direction, (3, 3)) * self.spacing, self.origin
        return np.asarray(_RAS_AND_LPS @ lps_affine)

    @property
    def canonical_spacing(self) -> tuple[float, ...]:
        """The spacing in mm along the canonical (slice, row, column) axes."""
        return tuple(self.spacing[::-1][axis] for axis in self.axes)

    @property
    def has_world_coordinates(self) -> bool:
        """Whether the geometry is complete enough to resample between this grid and another."""
        return self.has_spacing and self.has_orientation and not self.is_spacing_overridden

    @property
    def has_spacing(self) -> bool:
        """Whether the spacing is real. Converters default to 1 mm and a zero origin; a resampled scan has an origin."""
        return self.spacing != (1, 1, 1) or any(self.origin)

    def compute_position_mm(self, index: Sequence[float]) -> tuple[float, ...]:
        """Return the LPS position of a continuous native index (x, y, z)."""
        axis_vectors = np.reshape(self.direction, (3, 3)) * self.spacing
        if not self.slice_origins:
            return tuple((self.origin + axis_vectors @ index).tolist())
        origin = [np.interp(index[2], range(len(values)), values) for values in np.transpose(self.slice_origins)]
        return tuple((origin + axis_vectors[:, :2] @ index[:2]).tolist())

    def to_canonical(self, native: ArrayT) -> ArrayT:
        """Return a view of a native array in canonical orientation."""
        return cast(ArrayT, np.flip(native.transpose(self.axes), self.flips))

    def to_sitk_image(self, native: Volume) -> "sitk.Image":
        import SimpleITK as sitk  # Slow to import.

        image = sitk.GetImageFromArray(native)
        image.SetOrigin(self.origin)
        image.SetSpacing(self.spacing)
        image.SetDirection(self.direction)
        return image

    def to_stored(self, canonical: ArrayT) -> ArrayT:
        """Return a view of a canonical array in native orientation: the inverse of `to_canonical`."""
        return cast(ArrayT, np.flip(canonical, self.flips).transpose(np.argsort(self.axes)))


@dataclass(frozen=True, eq=False)
class Scan:
    """A decoded radiograph, CT slice or CT volume.

    Attributes
    ----------
    pixels
        (slices, rows, columns). Rows run from anterior to posterior and columns from the patient's right to left, if
        the file gives its orientation.
    pixel_mm
        (row, column) spacing.
    slice_mm
        The extent of each slice along the slice axis, including any gap to its neighbours.
    grid
        The geometry of the source file, if it has one.
    is_head_first
        True if the slices are known to run from head to feet; otherwise their direction is unknown.
    flags
        The reader's warnings and notes.
    input_shape, has_reversed_input_axes
        For an in-memory image: its shape, and whether its axes were in nibabel's (x, y, z) order.
    dicom_frames, dicom_fingerprint
        (file, frame index) of each slice in native order, and the first file's hash, to reread the source headers.
    keep_alive
        A reference that keeps the temporary directory of an extracted archive from being deleted.
    """

    pixels: Volume
    units: Units = Units.GRAYSCALE
    pixel_mm: tuple[float, float] | None = None
    slice_mm: tuple[float, ...] | None = None
    grid: ImageGeometry | None = None
    is_head_first: bool = False
    series_number: int | None = None
    kernel: str = ""
    flags: tuple[Flag, ...] = ()
    input_shape: tuple[int, ...] | None = None
    has_reversed_input_axes: bool = False
    dicom_frames: tuple[tuple[Path, int], ...] = field(default=(), repr=False)
    dicom_fingerprint: str = field(default="", repr=False)
    keep_alive: object = field(default=None, repr=False)

    @property
    def slice_count(self) -> int:
        return len(self.pixels)

    @property
    def is_volume(self) -> bool:
        return self.slice_count > 1

    def has_hu(self, modality: Modality) -> bool:
        """Whether the pixels are Hounsfield units. A radiograph's values can be mistaken for them."""
        return self.units is Units.HU and modality is Modality.CT

    @property
    def has_stale_source_files(self) -> bool:
        """Whether the source DICOM files have been deleted or replaced since they were read."""
        return bool(self.dicom_frames) and compute_fingerprint(self.dicom_frames[0][0]) != self.dicom_fingerprint

    def compute_fingerprint(self) -> str:
        """Hash every 8th row and column, to recognise the scan later. It is stored, so do not redefine it."""
        return hashlib.sha256(self.pixels[:, ::8, ::8].astype("<f4").tobytes()).hexdigest()[:16]

    def to_input_layout(self, mask: LabelMap) -> LabelMap:
        """Convert a mask of `pixels` to the input's shape and axis order; for a file, those that SimpleITK reads."""
        native = self.grid.to_stored(mask) if self.grid else mask
        shape = self.input_shape or (native.shape if self.is_volume or self.grid else native.shape[1:])
        return np.array(native.T if self.has_reversed_input_axes else native, order="C").reshape(shape)

    def get_windowed_slice(self, index: int, window: tuple[float, float] | None = None) -> Image:
        return self.apply_window(self.pixels[index], window)

    def apply_window(self, pixels: Image, window: tuple[float, float] | None = None) -> Image:
        """Map `pixels` to uint8 by a (low, high) intensity `window`, which defaults to `self.window`."""
        low, high = window or self.window
        if pixels.dtype == np.uint8 and (low, high) == (0, 255):
            return np.ascontiguousarray(pixels)
        clipped = np.clip(pixels.astype(np.float32), low, high)
        scale = 255 / max(high - low, 1e-12)
        return cv2.convertScaleAbs(clipped, alpha=scale, beta=-low * scale)

    @cached_property
    def window(self) -> tuple[float, float]:
        """The default (low, high) display range: the lung window for HU, otherwise the scan's intensity range."""
        if self.units is Units.HU:
            return LUNG_WINDOW
        if self.pixels.dtype == np.uint8:
            return 0, 255
        low, high = np.percentile(subsample_voxels(self.pixels), [0.1, 99.9])
        return float(low), float(high)


def subsample_voxels(pixels: Volume) -> Volume:
    """Return a strided view of at most a few hundred thousand voxels, for statistics."""
    strides = [
        max(1, length // target_length) for length, target_length in zip(pixels.shape, (8, 128, 128), strict=True)
    ]
    return pixels[:: strides[0], :: strides[1], :: strides[2]]
