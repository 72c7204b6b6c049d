"""Probabilities against true classes: AUC, accuracy, calibration and confusion."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from sklearn.metrics import confusion_matrix

from covidapp.core.labels import CLASSES, NON_COVID
from covidapp.errors import DataError
from covidapp.evaluation.bootstrap import Estimate, Indices, Patients, estimate_statistic

ABNORMAL, NO_PREDICTION = "abnormal", "no answer"
CALIBRATION_BIN_COUNT, CALIBRATION_ERROR_BIN_COUNT = 5, 10
# Labels that are the union of two of the models' classes.
_MERGED_CLASSES = {NON_COVID: ("normal", "pneumonia"), ABNORMAL: ("pneumonia", "covid")}


class Prediction(NamedTuple):
    """`probabilities` are by the models' classes, and empty for a rejected case."""

    ground_truth: str
    probabilities: Mapping[str, float]
    patient: str


class CalibrationBin(NamedTuple):
    """`weight` is the summed weight of the bin's cases."""

    case_count: int
    mean_confidence: float
    observed_frequency: float
    weight: float


class EncodedPredictions(NamedTuple):
    """Predictions as arrays over `classes`. The predicted index of a rejected case is `len(classes)`."""

    classes: tuple[str, ...]
    true_indices: Indices
    predicted_indices: Indices
    probabilities: NDArray[np.float64]

    def compute_confusion_matrix(self) -> list[list[int]]:
        """Return a row for each true class, with a column for each class and a last one for rejected cases."""
        counts = confusion_matrix(self.true_indices, self.predicted_indices, labels=range(len(self.classes) + 1))
        return list(counts[:-1].tolist())


def infer_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the classes that the true `labels` distinguish. A merged label makes the problem binary.

    Raises
    ------
    DataError
        If there are fewer than two classes, or both merged labels occur.
    """
    present = set(labels)
    if present >= _MERGED_CLASSES.keys():
        raise DataError(f"The classes {NON_COVID} and {ABNORMAL} overlap. Use only one of them.")
    candidates = (
        (NON_COVID, "covid") if NON_COVID in present else ("normal", ABNORMAL) if ABNORMAL in present else CLASSES
    )
    classes = tuple(name for name in candidates if present & {name, *_MERGED_CLASSES.get(name, ())})
    if len(classes) < 2:
        raise DataError(
            f"Every case is {next(iter(classes), 'without a class')}, and it takes two classes to score a classifier."
        )
    return classes


def encode_predictions(predictions: Sequence[Prediction]) -> EncodedPredictions:
    """Convert `predictions` to arrays over the classes that their labels distinguish.

    Raises
    ------
    DataError
        If the labels give no valid classes, or the classifier does not distinguish them.
    """
    classes = infer_classes(prediction.ground_truth for prediction in predictions)
    index_by_label = {
        label: index for index, name in enumerate(classes) for label in (name, *_MERGED_CLASSES.get(name, ()))
    }
    probabilities = np.array([_renormalize(prediction.probabilities, classes) for prediction in predictions])
    is_accepted = [bool(prediction.probabilities) for prediction in predictions]
    return EncodedPredictions(
        classes,
        np.array([index_by_label[prediction.ground_truth] for prediction in predictions]),
        np.where(is_accepted, probabilities.argmax(axis=1), len(classes)),
        probabilities,
    )


def estimate_auc(is_positive: ArrayLike, scores: ArrayLike, patients: Patients) -> Estimate:
    """Return the area under the ROC curve, which is NaN unless both classes are present."""
    targets, values = np.asarray(is_positive, bool), np.asarray(scores)

    def compute_auc(indices: Indices) -> float:
        if not _has_both(targets[indices]):
            return np.nan
        # The Mann-Whitney form. `roc_auc_score` spends most of its time validating each resample.
        positive_ranks = rankdata(values[indices])[targets[indices]]
        return float((positive_ranks.mean() - (len(positive_ranks) + 1) / 2) / (len(indices) - len(positive_ranks)))

    return estimate_statistic(compute_auc, patients)


def estimate_balanced_accuracy(is_positive: ArrayLike, is_correct: ArrayLike, patients: Patients) -> Estimate:
    """Return the mean of sensitivity and specificity, which is NaN unless both classes are present."""
    targets, outcomes = np.asarray(is_positive, bool), np.asarray(is_correct, bool)

    def compute_accuracy(indices: Indices) -> float:
        if not _has_both(targets[indices]):
            return np.nan
        return float(np.average(outcomes[indices], weights=compute_balanced_weights(targets[indices])))

    return estimate_statistic(compute_accuracy, patients)


def estimate_calibration_error(
    is_positive: ArrayLike, probabilities: ArrayLike, patients: Patients, prevalence: float = 0.5
) -> Estimate:
    """Return the expected calibration error at `prevalence`, which is NaN unless both classes are present."""
    targets, values = np.asarray(is_positive, bool), np.asarray(probabilities)

    def compute_error(indices: Indices) -> float:
        if not _has_both(targets[indices]):
            return np.nan
        bins = compute_balanced_calibration_bins(targets[indices], values[indices], prevalence)
        return sum(item.weight * abs(item.mean_confidence - item.observed_frequency) for item in bins)

    return estimate_statistic(compute_error, patients)


def compute_balanced_weights(is_positive: NDArray[np.bool_], prevalence: float = 0.5) -> NDArray[np.float64]:
    """Return case weights that sum to `prevalence` over the positive cases, and to 1 over all."""
    return np.where(is_positive, prevalence, 1 - prevalence) / np.where(
        is_positive, is_positive.sum(), (~is_positive).sum()
    )


def compute_balanced_calibration_bins(
    is_positive: ArrayLike, probabilities: ArrayLike, prevalence: float = 0.5
) -> list[CalibrationBin]:
    """Return the bins behind the expected calibration error, with the classes weighted to `prevalence`."""
    targets = np.asarray(is_positive, bool)
    return compute_calibration_bins(
        targets, probabilities, compute_balanced_weights(targets, prevalence), CALIBRATION_ERROR_BIN_COUNT
    )


def compute_calibration_bins(
    is_positive: ArrayLike,
    probabilities: ArrayLike,
    weights: ArrayLike = 1.0,
    bin_count: int = CALIBRATION_BIN_COUNT,
) -> list[CalibrationBin]:
    """Group the cases into `bin_count` bins of equal width by `probabilities`, and return the non-empty bins."""
    values = np.asarray(probabilities, float)
    case_weights = np.broadcast_to(np.asarray(weights, float), values.shape)
    bin_indices = np.minimum((values * bin_count).astype(int), bin_count - 1)
    sums = (np.bincount(bin_indices, case_weights * term) for term in (1, values, np.asarray(is_positive)))
    return [
        CalibrationBin(int(count), float(confidence / weight), float(frequency / weight), float(weight))
        for count, weight, confidence, frequency in zip(np.bincount(bin_indices), *sums, strict=True)
        if count
    ]


def _has_both(is_positive: NDArray[np.bool_]) -> bool:
    return bool(is_positive.any() and not is_positive.all())


def _renormalize(probabilities: Mapping[str, float], classes: tuple[str, ...]) -> NDArray[np.float64]:
    """Return the probabilities conditional on the case being in one of `classes`."""
    if not probabilities:
        return np.full(len(classes), 1 / len(classes))
    if list(probabilities) == ["covid"]:
        if "covid" not in classes or len(classes) > 2:
            raise DataError(
                "This classifier only tells COVID-19 from all else, so it needs two classes, one of them covid."
            )
        return np.array([1 - probabilities["covid"], probabilities["covid"]])
    merged = np.array([sum(probabilities[part] for part in _MERGED_CLASSES.get(name, (name,))) for name in classes])
    return np.asarray((merged + 1e-9) / (merged + 1e-9).sum())
