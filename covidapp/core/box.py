"""Axis-aligned bounding boxes in pixel coordinates."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from covidapp.core.arrays import ArrayT, MaskLike


@dataclass(frozen=True)
class Box:
    """The half-open ranges of rows `[top, bottom)` and columns `[left, right)`."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Box":
        """Return the box that covers a whole image or volume of `shape`."""
        return cls(0, shape[-2], 0, shape[-1])

    @classmethod
    def from_mask(cls, mask: MaskLike) -> "Box":
        """Return the bounding box of a 2D mask, or of all slices of a 3D one; the whole image if the mask is empty."""
        # `any` would first convert every label to a boolean.
        projection = np.asarray(mask.max(axis=0, initial=0)) if mask.ndim == 3 else mask
        rows, columns = np.flatnonzero(projection.any(axis=1)), np.flatnonzero(projection.any(axis=0))
        if rows.size == 0:
            return cls.from_shape(mask.shape)
        return cls(int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1)

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    def compute_iou(self, other: "Box") -> float:
        """Compute the intersection over union of the two boxes."""
        height = max(min(self.bottom, other.bottom) - max(self.top, other.top), 0)
        width = max(min(self.right, other.right) - max(self.left, other.left), 0)
        return height * width / (self.height * self.width + other.height * other.width - height * width)

    def crop(self, image: ArrayT) -> ArrayT:
        """Crop the last two axes. The result is a view, so assigning to it writes into `image`."""
        return cast(ArrayT, image[..., self.top : self.bottom, self.left : self.right])

    def expand(self, margin: float, bounds: "Box", *, min_fraction: float = 0.0) -> "Box":
        """Return the box enlarged about its centre.

        Parameters
        ----------
        margin
            Padding on each side, as a fraction of the box's height or width.
        bounds
            The padding is clipped to this box.
        min_fraction
            Minimum height and width before clipping, as a fraction of those of `bounds`.
        """

        def expand_range(start: int, stop: int, min_start: int, max_stop: int) -> tuple[int, int]:
            padding = max((stop - start) * margin, (min_fraction * (max_stop - min_start) - (stop - start)) / 2)
            return max(min(min_start, start), round(start - padding)), min(max(max_stop, stop), round(stop + padding))

        return Box(
            *expand_range(self.top, self.bottom, bounds.top, bounds.bottom),
            *expand_range(self.left, self.right, bounds.left, bounds.right),
        )
