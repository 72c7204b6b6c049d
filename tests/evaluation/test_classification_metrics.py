import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from sklearn.metrics import balanced_accuracy_score

from covidapp.core.labels import CLASSES
from covidapp.errors import DataError
from covidapp.evaluation.classification_metrics import (
    Prediction,
    encode_predictions,
    estimate_auc,
    estimate_balanced_accuracy,
    estimate_calibration_error,
)

SEEDS = st.integers(0, 10**6)


def create_predictions(*cases):
    return [
        Prediction(label, dict(zip(CLASSES, probabilities, strict=False)), str(index))
        for index, (label, *probabilities) in enumerate(cases)
    ]


def create_binary_cases(seed, case_count=40):
    """Return targets of both classes, tied scores, and one patient for all, which skips the bootstrap."""
    rng = np.random.default_rng(seed)
    is_positive = np.arange(case_count) < rng.integers(1, case_count)
    return is_positive, rng.random(case_count).round(1), ["patient"] * case_count


def test_rejected_case_has_its_own_confusion_column():
    encoded = encode_predictions(
        create_predictions(
            ("covid", 0.1, 0.1, 0.8),
            ("covid", 0.4, 0.3, 0.3),
            ("covid",),
            ("non-covid", 0.5, 0.1, 0.4),
            ("normal", 0.9, 0, 0.1),
        )
    )
    assert encoded.classes == ("non-covid", "covid")
    assert encoded.compute_confusion_matrix() == [[2, 0, 0], [1, 1, 1]]


def test_absent_class_is_never_predicted():
    encoded = encode_predictions(create_predictions(("covid", 0.1, 0.6, 0.3), ("normal", 0.6, 0.3, 0.1)))
    assert encoded.classes == ("normal", "covid")
    assert encoded.compute_confusion_matrix() == [[1, 0, 0], [0, 1, 0]]


def test_single_class_raises_data_error():
    with pytest.raises(DataError, match="Every case is covid"):
        encode_predictions(create_predictions(("covid", 0.1, 0.6, 0.3)))


@given(SEEDS)
def test_auc_matches_mann_whitney_statistic(seed):
    is_positive, scores, patients = create_binary_cases(seed)
    statistic = mannwhitneyu(scores[is_positive], scores[~is_positive]).statistic
    expected = statistic / is_positive.sum() / (~is_positive).sum()
    assert estimate_auc(is_positive, scores, patients).value == pytest.approx(expected)


@given(SEEDS)
def test_balanced_accuracy_matches_scikit_learn(seed):
    is_positive, scores, patients = create_binary_cases(seed)
    estimate = estimate_balanced_accuracy(is_positive, (scores > 0.5) == is_positive, patients)
    assert estimate.value == pytest.approx(balanced_accuracy_score(is_positive, scores > 0.5))


@given(SEEDS)
def test_calibration_error_does_not_depend_on_prevalence(seed):
    is_positive, scores, patients = create_binary_cases(seed)
    indices = np.arange(len(scores)).repeat(np.where(is_positive, 5, 1))
    oversampled = estimate_calibration_error(is_positive[indices], scores[indices], ["patient"] * len(indices))
    assert oversampled.value == pytest.approx(estimate_calibration_error(is_positive, scores, patients).value)


@pytest.mark.parametrize(
    ("probabilities", "expected"), [([0.5] * 4, 0), ([1, 0, 0, 0], 0), ([0.75] * 4, 0.25), ([0.95, 0, 0, 0.95], 0.1333)]
)
def test_calibration_error_matches_hand_computed_values(probabilities, expected):
    estimate = estimate_calibration_error([True, False, False, False], probabilities, "aaaa")
    assert estimate.value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("estimator", [estimate_auc, estimate_balanced_accuracy, estimate_calibration_error])
def test_binary_metrics_are_nan_for_one_class(estimator):
    assert np.isnan(estimator([True, True], [1, 0], "ab").value)
