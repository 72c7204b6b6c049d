"""Agreement of a predicted quantity with a reference: rank correlation, kappa and Bland-Altman limits.

The closed forms here are tested against SciPy and scikit-learn, whose input checks would dominate each resample.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from covidapp.evaluation.bootstrap import Estimate, Indices, Patients, estimate_statistic
from covidapp.evaluation.cases import Band

# The limits of agreement are this many standard deviations from the bias.
AGREEMENT_LIMIT_Z = 1.96


def estimate_spearman(reference: ArrayLike, predicted: ArrayLike, patients: Patients) -> Estimate:
    """Return Spearman's rank correlation, which is NaN if either side is constant."""
    pairs = np.column_stack([reference, predicted])

    def compute_correlation(indices: Indices) -> float:
        if not np.ptp(pairs[indices], axis=0).all():
            return np.nan
        return float(np.corrcoef(rankdata(pairs[indices].T, axis=1))[0, 1])

    return estimate_statistic(compute_correlation, patients)


def estimate_agreement_limit(reference: ArrayLike, predicted: ArrayLike, patients: Patients, *, z: float) -> Estimate:
    """Return the mean of `predicted` minus `reference`, plus `z` standard deviations of that difference."""
    differences = np.subtract(predicted, reference)

    def compute_limit(indices: Indices) -> float:
        return float(differences[indices].mean() + z * differences[indices].std(ddof=1)) if len(indices) > 1 else np.nan

    return estimate_statistic(compute_limit, patients)


def estimate_kappa(reference: Sequence[Band], predicted: ArrayLike, patients: Patients) -> Estimate:
    """Return Cohen's kappa with quadratic weights on the categories of `encode_grades`; NaN for one true category."""
    _, true_indices, predicted_indices = encode_grades(reference, predicted)

    def compute_kappa(indices: Indices) -> float:
        first, second = true_indices[indices], predicted_indices[indices]
        expected_error = first.var() + second.var() + (first.mean() - second.mean()) ** 2
        return float(1 - np.square(first - second).mean() / expected_error) if np.ptp(first) else np.nan

    return estimate_statistic(compute_kappa, patients)


def encode_grades(reference: Sequence[Band], predicted: ArrayLike) -> tuple[list[Band], Indices, Indices]:
    """Return the ordered categories, and the category index of each reference and of each predicted grade.

    Disjoint reference bands, such as 1 to 2 and 3 to 5, are the categories, with one more for each integer grade that
    no band contains. Overlapping bands, such as the range of two readers, are reduced to their rounded midpoints.
    """
    if any(lower[1] >= upper[0] for lower, upper in pairwise(sorted(set(reference)))):
        reference = [(int(sum(band) / 2 + 0.5),) * 2 for band in reference]
    grades = np.asarray(predicted)
    bands = set(reference)
    all_grades = range(int(min(*grades, *map(min, bands))), int(max(*grades, *map(max, bands))) + 1)
    categories = sorted(
        bands | {(grade, grade) for grade in all_grades if not any(low <= grade <= high for low, high in bands)}
    )
    upper_bounds = [high for _, high in categories]
    return (
        categories,
        np.searchsorted(upper_bounds, [high for _, high in reference]),
        np.searchsorted(upper_bounds, grades),
    )
