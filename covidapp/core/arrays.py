"""Type aliases for the arrays that the package passes around, and sparse mask allocation."""

import math
import mmap
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

# The dtypes that OpenCV accepts and returns.
Pixel = np.integer[Any] | np.floating[Any]

# One slice or radiograph, (rows, columns).
Image = NDArray[Pixel]
# (slices, rows, columns). A single image is a volume with one slice.
Volume = NDArray[Pixel]
# A binary mask, with the shape of the image or volume that it annotates.
Mask = NDArray[np.bool_]
# Class labels such as `Lung` values, with that shape too. 0 is background.
LabelMap = NDArray[np.uint8]
# Either one, where every nonzero value is foreground.
MaskLike = NDArray[np.bool_ | np.uint8]
# (rows, columns, 3).
RgbImage = NDArray[np.uint8]
# Real numbers of any shape. OpenCV's stubs do not preserve the dtype, so its results go through `np.asarray`.
FloatArray = NDArray[np.floating[Any]]
# Element counts or indices.
IntArray = NDArray[np.integer[Any]]
# For a function that returns an array with the dtype of its argument.
ArrayT = TypeVar("ArrayT", bound=NDArray[Any])
MaskScalarT = TypeVar("MaskScalarT", bound=np.bool_ | np.uint8)

MIN_SPARSE_BYTES = 2**24


class SliceSequence(Protocol):
    """A volume that is read one slice at a time, so it need not be in memory as a whole."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Image: ...


def create_empty_mask(shape: tuple[int, ...], dtype: type[MaskScalarT]) -> NDArray[MaskScalarT]:
    """Allocate a zeroed mask whose pages use memory only once they are written to.

    `np.zeros` requests huge pages, so writing one pixel would commit the memory of eight slices.
    """
    if math.prod(shape) < MIN_SPARSE_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, math.prod(shape), access=mmap.ACCESS_COPY), dtype).reshape(shape)
