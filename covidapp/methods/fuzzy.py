"""Fuzzy c-means on gray levels."""

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, LabelMap, Mask

CLUSTER_COUNT = 5
FUZZINESS = 2
QUANTILE_COUNT = 384


def compute_cluster_centers(counts: Image, cluster_count: int = CLUSTER_COUNT) -> FloatArray:
    """Cluster a histogram of gray levels.

    Its quantiles replace the pixels, which gives the same centers in a few percent of the time.

    Parameters
    ----------
    counts
        The pixel count of each gray level.
    cluster_count
        The number of clusters.

    Returns
    -------
    The centers, in ascending order.
    """
    from skfuzzy.cluster import cmeans  # Slow to import.

    cumulative_counts = np.cumsum(counts)
    ranks = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT * cumulative_counts[-1]
    quantiles = np.searchsorted(cumulative_counts, ranks).astype(float)
    memberships = initialize_memberships(quantiles, cluster_count)
    centers = cmeans(quantiles[None], cluster_count, FUZZINESS, error=5e-3, maxiter=100, init=memberships)[0]
    return np.sort(centers.ravel())


def initialize_memberships(values: FloatArray, cluster_count: int) -> FloatArray:
    """Return the memberships of `values` in `cluster_count` evenly spaced clusters: a deterministic initialization."""
    centers = np.linspace(np.percentile(values, 5), np.percentile(values, 99), cluster_count)
    similarity = 1 / (np.square(values - centers[:, None]) + 1)
    return np.asarray(similarity / similarity.sum(axis=0))


def assign_fuzzy_clusters(image: Image, lungs: Mask, cluster_count: int = CLUSTER_COUNT) -> LabelMap:
    """Cluster the lungs' gray levels.

    Parameters
    ----------
    image, lungs
        An 8-bit image and its lung mask, which may be empty.
    cluster_count
        The number of clusters.

    Returns
    -------
    Each lung pixel's cluster, from 1 for the darkest; 0 outside the lungs.
    """
    if not lungs.any():
        return np.zeros(image.shape, np.uint8)
    lung_mask = (lungs > 0).view(np.uint8)
    centers = compute_cluster_centers(cv2.calcHist([image], [0], lung_mask, [256], [0, 256]).ravel(), cluster_count)
    # The nearest center has the greatest membership.
    lookup_table = 1 + np.abs(np.arange(256)[:, None] - centers).argmin(axis=1)
    return np.asarray(cv2.LUT(image, lookup_table.astype(np.uint8)) * lung_mask)
