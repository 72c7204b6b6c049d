"""Resizing of images and masks. Sizes are (width, height), as in OpenCV."""

from typing import cast

import cv2
import numpy as np

from covidapp.core.arrays import ArrayT, SliceSequence

Size = tuple[int, int]


def get_image_size(image: SliceSequence) -> Size:
    return image.shape[-1], image.shape[-2]


def fit_size(size: Size, max_side: int) -> Size:
    """Scale `size` down, preserving the aspect ratio, so that no side exceeds `max_side`."""
    scale = min(1.0, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: ArrayT, size: Size) -> ArrayT:
    """Resize with area interpolation when downsampling, and bilinear interpolation otherwise."""
    is_downsampling = size[0] * size[1] < image.shape[0] * image.shape[1]
    return cast(ArrayT, cv2.resize(image, size, interpolation=cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR))


def resize_labels(labels: ArrayT, size: Size) -> ArrayT:
    """Resize with nearest-neighbour interpolation, preserving the dtype."""
    resized = cv2.resize(labels.astype(np.uint8, copy=False), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return cast(ArrayT, resized.astype(labels.dtype, copy=False))
