"""Z-score normalization."""

import numpy as np

from covidapp.core.arrays import FloatArray, Image


def normalize_zscore(image: Image) -> FloatArray:
    """Return `image` as float32 with zero mean and unit variance over its non-zero pixels; zeros if it has none."""
    values = image[image != 0].astype(np.float32)
    if values.size == 0:
        return np.zeros(image.shape, np.float32)
    return ((image - values.mean()) / max(float(values.std()), 1e-6)).astype(np.float32)
