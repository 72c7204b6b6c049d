"""Per-pixel feature maps, and the logistic regression that combines them."""

import math

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.methods.parameters import Coefficients

INTERCEPT = "intercept"
# Joins the names of two features in the name of their product.
PRODUCT_SEPARATOR = "*"
# Float32 maps of one shape, by name.
FeatureMaps = dict[str, FloatArray]


def compute_logits(features: FeatureMaps, coefficients: Coefficients) -> FloatArray:
    """Evaluate a logistic regression at every pixel.

    Parameters
    ----------
    features
        The feature maps.
    coefficients
        The intercept, and a coefficient for each feature or product of two features.

    Returns
    -------
    The float32 logit map.

    Raises
    ------
    KeyError
        If `features` lacks a name in `coefficients`, which means that `parameters.json` must be fitted again.
    """
    logits = np.full(next(iter(features.values())).shape, coefficients[INTERCEPT], np.float32)
    for term, coefficient in coefficients.items():
        if term != INTERCEPT:
            logits += math.prod(
                (features[name] for name in term.split(PRODUCT_SEPARATOR)), start=np.float32(coefficient)
            )
    return logits


def blur_map(values: Image | Mask, sigma: float) -> FloatArray:
    """Return `values` as float32, convolved with a Gaussian of `sigma` pixels that is truncated at 2.5 `sigma`."""
    kernel_size = 2 * round(2.5 * sigma) + 1
    blurred = cv2.GaussianBlur(values.astype(np.float32, copy=False), (kernel_size, kernel_size), sigma)
    return np.asarray(blurred, np.float32)


def blur_weighted(values: FloatArray, weights: FloatArray, sigma: float, default: float = 0.0) -> FloatArray:
    """Return the local mean of `values` under `weights`; it tends to `default` where the weights vanish."""
    epsilon = 1e-3
    return (blur_map(values * weights, sigma) + epsilon * default) / (blur_map(weights, sigma) + epsilon)


def select_row_ends(mask: Mask) -> Mask:
    """Return the first and last pixel of each horizontal run in `mask`. Their convex hull is its own, and is faster."""
    ends = mask.copy()
    ends[:, 1:-1] &= ~(mask[:, :-2] & mask[:, 2:])
    return ends


def compute_distance_to(mask: Mask) -> FloatArray:
    """Return each pixel's distance to the boolean `mask`, in pixels, capped at the sum of the image's sides."""
    return np.minimum(cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3), np.float32(sum(mask.shape)))
