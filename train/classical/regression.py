"""Logistic regression on sampled pixels of feature maps."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from covidapp.core.arrays import FloatArray, Mask
from covidapp.methods.features import INTERCEPT, PRODUCT_SEPARATOR, FeatureMaps
from covidapp.methods.parameters import Coefficients, Matrix

INVERSE_REGULARIZATION = 30.0
DECIMALS = 3
# The score test skips negative pixels below this probability, which contribute almost nothing to it.
MIN_SCORE_TEST_PROBABILITY, MAX_SCORE_TEST_PIXELS = 0.01, 40_000


class PixelTargets(NamedTuple):
    """One image's features and boolean targets.

    A pixel is sampled with its `sampling_probability`, and weighted by `weight` over that probability.
    """

    features: FeatureMaps
    targets: Mask
    sampling_probability: FloatArray | float
    weight: float = 1.0


def fit_coefficients(images: Iterable[PixelTargets], product_count: int = 0) -> Coefficients:
    """Fit a logistic regression on pixels that are sampled with a fixed seed.

    Parameters
    ----------
    images
        All have the same feature names.
    product_count
        This many products of two features are added, by forward selection.

    Returns
    -------
    The rounded coefficients.
    """
    generator = np.random.default_rng(0)
    sampled_inputs, sampled_targets, sampled_weights = [], [], []
    for image in images:
        probability = np.broadcast_to(image.sampling_probability, image.targets.shape)
        is_sampled = generator.random(probability.shape) < probability
        sampled_inputs.append(np.column_stack([feature[is_sampled] for feature in image.features.values()]))
        sampled_targets.append(image.targets[is_sampled])
        sampled_weights.append(image.weight / probability[is_sampled])
    inputs, targets = np.concatenate(sampled_inputs, dtype=float), np.concatenate(sampled_targets)
    weights = np.concatenate(sampled_weights)
    weights /= weights.mean()
    names = list(image.features)
    model = LogisticRegression(C=INVERSE_REGULARIZATION, solver="newton-cholesky").fit(inputs, targets, weights)
    for _ in range(product_count):
        probabilities = model.predict_proba(inputs)[:, 1]
        first, second = _select_product(inputs, len(image.features), targets, probabilities, weights)
        names.append(f"{names[first]}{PRODUCT_SEPARATOR}{names[second]}")
        inputs = np.column_stack([inputs, inputs[:, first] * inputs[:, second]])
        model.fit(inputs, targets, weights)
    values = np.append(model.intercept_, model.coef_).round(DECIMALS).tolist()
    return dict(zip([INTERCEPT, *names], values, strict=True))


def round_matrix(values: FloatArray, decimals: int = DECIMALS) -> Matrix:
    """Return the 2D array `values` as nested lists, rounded to `decimals`."""
    return np.asarray(values, float).round(decimals).tolist()


def _select_product(
    inputs: FloatArray, feature_count: int, targets: Mask, probabilities: FloatArray, weights: FloatArray
) -> tuple[int, int]:
    """Return the two of the first `feature_count` columns whose product has the largest score test statistic."""
    indices = np.flatnonzero(targets | (probabilities > MIN_SCORE_TEST_PROBABILITY))
    indices = indices[:: len(indices) // MAX_SCORE_TEST_PIXELS + 1]
    scale = np.sqrt(weights * probabilities * (1 - probabilities))[indices, None].clip(min=1e-3)
    residuals = (weights * (targets - probabilities))[indices] / scale[:, 0]
    basis = np.linalg.qr(np.column_stack([inputs[indices], np.ones(len(indices))]) * scale)[0]
    first, second = np.triu_indices(feature_count)
    features = inputs[indices, :feature_count]
    products = features[:, first] * features[:, second] * scale
    # Only the part of a product that the current columns do not span can improve the fit.
    products -= basis @ (basis.T @ products)
    statistics = np.square(residuals @ products) / (np.square(products).sum(axis=0) + 1 / INVERSE_REGULARIZATION)
    return int(first[statistics.argmax()]), int(second[statistics.argmax()])
