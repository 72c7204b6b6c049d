import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import cohen_kappa_score

from covidapp.evaluation.agreement import encode_grades, estimate_agreement_limit, estimate_kappa, estimate_spearman


def test_agreement_limit_is_bias_plus_standard_deviations():
    assert estimate_agreement_limit([1, 1, 1], [2, 4, 6], "aaa", z=1.96).value == pytest.approx(3 + 1.96 * 2)


@given(st.integers(0, 10**6))
def test_kappa_and_spearman_match_scikit_learn_and_scipy(seed):
    reference, predicted = np.random.default_rng(seed).choice([0, 1, 4, 8], (2, 20))
    patients = ["patient"] * 20
    kappa = estimate_kappa([(grade, grade) for grade in reference], predicted, patients)
    assert kappa.value == pytest.approx(cohen_kappa_score(reference, predicted, labels=range(9), weights="quadratic"))
    expected_correlation = spearmanr(reference, predicted).statistic
    assert estimate_spearman(reference, predicted, patients).value == pytest.approx(expected_correlation)


def test_predicted_grades_are_assigned_to_disjoint_bands():
    categories, true_indices, predicted_indices = encode_grades([(1, 2), (3, 5), (6, 8), (3, 5)], [0, 5, 6, 2])
    assert categories == [(0, 0), (1, 2), (3, 5), (6, 8)]
    assert true_indices.tolist() == [1, 2, 3, 2]
    assert predicted_indices.tolist() == [0, 2, 3, 1]


def test_overlapping_bands_are_reduced_to_midpoints():
    categories, true_indices, _ = encode_grades([(1, 3), (2, 3)], [2, 3])
    assert [categories[index] for index in true_indices] == [(2, 2), (3, 3)]


def test_constant_reference_has_no_correlation_or_kappa():
    assert np.isnan(estimate_spearman([1, 1], [1, 2], "aa").value)
    assert np.isnan(estimate_kappa([(1, 1), (1, 1)], [1, 2], "aa").value)
