"""Histogram-based statistics of 8-bit images, which avoid sorting the pixels."""

import cv2
import numpy as np

from covidapp.core.arrays import Image


def compute_percentile(pixels: Image, percent: float) -> float:
    """Compute a percentile of uint8 `pixels`, as `np.percentile(method="inverted_cdf")` does."""
    cumulative_counts = cv2.calcHist([pixels.reshape(1, -1)], [0], None, [256], [0, 256]).cumsum(dtype=np.float64)
    return float(np.searchsorted(cumulative_counts, max(1, cumulative_counts[-1] * percent / 100)))
