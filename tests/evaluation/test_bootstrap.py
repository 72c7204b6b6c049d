import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covidapp.evaluation.bootstrap import (
    estimate_difference,
    estimate_mean,
    estimate_patient_mean,
    estimate_ratio,
    estimate_statistic,
)


def test_patient_mean_counts_each_patient_once():
    assert estimate_patient_mean([1, 1, 1, 0], "aaab").value == 0.5


def test_intervals_resample_patients_instead_of_slices():
    values = [0] * 50 + [1] * 50
    by_slice, by_patient = estimate_mean(values, range(100)), estimate_mean(values, values)
    assert by_patient.low == 0
    assert by_patient.high == 1
    assert 0.35 < by_slice.low < by_slice.high < 0.65


def test_single_patient_has_no_interval():
    estimate = estimate_mean([0, 1], "aa")
    assert estimate.value == 0.5
    assert np.isnan(estimate.low)


@given(st.integers(0, 10**6))
def test_vectorized_ratio_matches_generic_bootstrap(seed):
    rng = np.random.default_rng(seed)
    (numerators, denominators), patients = rng.uniform(1, 9, (2, 30)), rng.integers(8, size=30).tolist()
    expected = estimate_statistic(lambda indices: numerators[indices].sum() / denominators[indices].sum(), patients)
    estimate = estimate_ratio(numerators, denominators, patients)
    assert estimate.value == pytest.approx(expected.value)
    assert estimate.resampled_values == pytest.approx(expected.resampled_values)


def test_paired_difference_matches_bootstrap_of_differences():
    first, second = np.random.default_rng(0).normal(size=(2, 30))
    patients = (np.arange(30) // 3).tolist()
    difference = estimate_difference(estimate_mean(first, patients), estimate_mean(second, patients))
    expected = estimate_mean(first - second, patients)
    assert (difference.low, difference.high) == pytest.approx((expected.low, expected.high))
