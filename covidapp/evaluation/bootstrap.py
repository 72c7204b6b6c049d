"""Estimates with 95% intervals. Patients are resampled, since the cases of one patient are not independent."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 500

Indices = NDArray[np.intp]
Patients = Sequence[Hashable]


@dataclass(frozen=True)
class Estimate:
    """A value, the bounds of its interval, and its value in each resample. Whatever is undefined is NaN."""

    value: float
    low: float
    high: float
    resampled_values: NDArray[np.float64] = field(default_factory=lambda: np.empty(0), compare=False, repr=False)


def estimate_statistic(statistic: Callable[[Indices], float], patients: Patients) -> Estimate:
    """Compute any statistic with its percentile bootstrap interval.

    Parameters
    ----------
    statistic
        Takes the indices of the cases in one resample, and returns NaN where it is undefined.
    patients
        The patient of each case.

    Returns
    -------
    The statistic of all cases. A single patient gives no interval.
    """
    patient_indices, resamples = _resample_patients(patients)
    case_indices = np.arange(len(patients))
    values = [
        statistic(case_indices.repeat(np.bincount(resample, minlength=len(resample))[patient_indices]))
        for resample in resamples
    ]
    return _build_estimate(statistic(case_indices), values)


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike, patients: Patients) -> Estimate:
    """Return the sum of `numerators` over the sum of `denominators`. Each has one number per case."""
    patient_indices, resamples = _resample_patients(patients)
    numerator_sums, denominator_sums = (
        np.bincount(patient_indices, np.asarray(values, float)) for values in (numerators, denominators)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return _build_estimate(
            numerator_sums.sum() / denominator_sums.sum(),
            numerator_sums[resamples].sum(axis=1) / denominator_sums[resamples].sum(axis=1),
        )


def estimate_mean(values: ArrayLike, patients: Patients) -> Estimate:
    """Return the mean over the cases."""
    return estimate_ratio(values, np.ones(len(patients)), patients)


def estimate_patient_mean(values: ArrayLike, patients: Patients) -> Estimate:
    """Return the mean over the patients of each patient's mean."""
    patient_indices = _index_patients(patients)
    means = np.bincount(patient_indices, np.asarray(values, float)) / np.bincount(patient_indices)
    return estimate_mean(means, range(len(means)))


def estimate_proportion(outcomes: ArrayLike, patients: Patients) -> Estimate:
    """Return the fraction of true `outcomes`. At 0 and 1, where resamples do not vary, the interval is Wilson's."""
    outcomes = np.asarray(outcomes, bool)
    estimate = estimate_mean(outcomes, patients)
    if outcomes.any() and not outcomes.all():
        return estimate
    from scipy.stats import binomtest  # Slow to import.

    patient_count = len(set(patients))
    low, high = binomtest(patient_count * int(outcomes.all()), patient_count).proportion_ci(method="wilson")
    return replace(estimate, low=float(low), high=float(high))


def estimate_difference(first: Estimate, second: Estimate) -> Estimate:
    """Return `first` minus `second`, with a paired interval.

    Both must be estimates on the same cases in the same order, for which the resamples are identical.
    """
    return _build_estimate(first.value - second.value, first.resampled_values - second.resampled_values)


def _index_patients(patients: Patients) -> Indices:
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(patient, len(indices)) for patient in patients], np.intp)


def _resample_patients(patients: Patients) -> tuple[Indices, Indices]:
    """Return each case's patient index, and one row of patient indices per resample."""
    patient_count = len(set(patients))
    shape = (RESAMPLE_COUNT if patient_count > 1 else 0, patient_count)
    return _index_patients(patients), np.random.default_rng(0).integers(patient_count, size=shape)


def _build_estimate(value: float, resampled_values: ArrayLike) -> Estimate:
    values = np.asarray(resampled_values, float)
    finite_values = values[np.isfinite(values)]
    low, high = np.percentile(finite_values, [2.5, 97.5]) if finite_values.size else (np.nan, np.nan)
    return Estimate(float(value), float(low), float(high), values)
