"""Kirsch compass edges and the local directional number pattern (LDN)."""

import cv2
import numpy as np

from covidapp.core.arrays import Image, LabelMap, Volume

# (row, column) of a pixel's neighbors in a 3×3 patch, anticlockwise from east.
NEIGHBOR_INDICES = ((1, 2), (0, 2), (0, 1), (0, 0), (1, 0), (2, 0), (2, 1), (2, 2))
CODE_COUNT = 64


def create_kirsch_kernel(direction: int) -> Image:
    """Return the 3×3 Kirsch kernel for `direction`, from 0 (east) to 7 anticlockwise."""
    kernel = np.zeros((3, 3), np.float32)
    for neighbor, index in enumerate(NEIGHBOR_INDICES):
        kernel[index] = 5 if (neighbor - direction) % 8 in (7, 0, 1) else -3
    return kernel


_KIRSCH_KERNELS = [create_kirsch_kernel(direction) for direction in range(8)]


def compute_kirsch_responses(image: Image) -> Volume:
    """Return the (8, rows, columns) responses of the 8-bit `image`. They are integers, so ties are exact."""
    return np.stack([cv2.filter2D(image, cv2.CV_16S, kernel) for kernel in _KIRSCH_KERNELS])


def compute_kirsch_edges(image: Image) -> Image:
    """Return the largest Kirsch response at each pixel of the 8-bit `image`."""
    return np.asarray(compute_kirsch_responses(image).max(axis=0))


def compute_ldn(image: Image) -> LabelMap:
    """Return 8 × argmax + argmin of the 8-bit `image`'s responses. The codes are categorical: do not interpolate."""
    # With the direction in the low bits, a plain maximum finds it; argmax is several times slower.
    scaled, directions = compute_kirsch_responses(image) * np.int16(8), np.arange(8, dtype=np.int16)[:, None, None]
    strongest, weakest = 7 - ((scaled + 7 - directions).max(axis=0) & 7), (scaled + directions).min(axis=0) & 7
    return np.asarray(8 * strongest + weakest, np.uint8)
