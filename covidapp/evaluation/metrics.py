"""The definition of each metric: which cases it counts, and how it is estimated from them."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from covidapp.core.labels import EFFUSION, ETIOLOGIES, LESIONS, LUNGS, NON_COVID, PredictedLabel
from covidapp.evaluation.agreement import estimate_spearman
from covidapp.evaluation.cases import EFFUSION_AS_LESION, CaseResult
from covidapp.evaluation.classification_metrics import (
    estimate_auc,
    estimate_balanced_accuracy,
    estimate_calibration_error,
)
from covidapp.evaluation.estimators import (
    Cases,
    Estimator,
    Predicate,
    build_fraction_estimator,
    build_mean_estimator,
    build_paired_estimator,
    build_pooled_dice_estimator,
    build_ratio_estimator,
    has_reference,
)
from covidapp.models.evaluation_results import Metric

MAX_RALE_SCORE = 8
# Each lung scores a point per started quarter, so a score of n can mean as little as n - 2 eighths of both lungs.
RALE_ROUNDING_POINTS = 2
# In pixels of a 512 × 512 image: the lower bound is inclusive.
LESION_AREA_RANGES = {"under 50": (0, 50), "50 to 150": (50, 150), "150 to 500": (150, 500), "500 or more": (500, inf)}
NORMAL, COVID = PredictedLabel.NORMAL, PredictedLabel.COVID


class MetricDefinition(NamedTuple):
    """`estimate` gets the cases for which `is_eligible` is true, and returns NaN if they do not suffice."""

    metric: Metric
    is_eligible: Predicate
    estimate: Estimator
    subset: str = ""


def get_ill_probability(case: CaseResult) -> float:
    """Return the probability of any pneumonia, which is 0.5 for a rejected case."""
    return 1 - case.probabilities.get("normal", 0.5)


def is_ill_or_healthy(case: CaseResult) -> bool:
    """Return whether the case is labelled ill or healthy, and its classifier distinguishes those."""
    return (case.reference.is_ill or case.reference.is_healthy) and list(case.probabilities) != ["covid"]


def is_within_rale_band(involvement_pct: float, rale_range: tuple[int, int]) -> bool:
    """Return whether `involvement_pct` is above 0, and possible for a RALE score within `rale_range`."""
    score = involvement_pct / 100 * MAX_RALE_SCORE
    return score > 0 and rale_range[0] - RALE_ROUNDING_POINTS <= score <= rale_range[1]


def list_flag_metrics(cases: Cases) -> Iterator[MetricDefinition]:
    """Yield the error rates and the lesion Dice with and without each flag that only some accepted cases have."""
    eligible = [case for case in cases if case.verdict and is_ill_or_healthy(case)]
    for code in sorted({code for case in eligible for code in case.flags}):
        if not all(code in case.flags for case in eligible):
            yield _define_flag_metric(Metric.FLAGGED_ERROR_RATE, code, is_flagged=True)
            yield _define_flag_metric(Metric.UNFLAGGED_ERROR_RATE, code, is_flagged=False)
            yield _define_flag_dice(Metric.FLAGGED_LESION_DICE, code, is_flagged=True)
            yield _define_flag_dice(Metric.UNFLAGGED_LESION_DICE, code, is_flagged=False)


def define_mean_score(metric: Metric, name: str) -> MetricDefinition:
    """Define the mean of a `MaskScores` field, which the value of `metric` names, for the label map `name`."""
    return MetricDefinition(
        metric,
        lambda case: has_reference(case, name) and getattr(case.mask_scores.get(name), metric, None) is not None,
        build_mean_estimator(lambda case: getattr(case.mask_scores[name], metric)),
    )


def _get_covid_probability(case: CaseResult) -> float:
    return case.probabilities.get("covid", 0.5)


def _get_grade(case: CaseResult) -> float | None:
    """Return the radiologists' grade. A RALE band of 0 is an ill patient with a clear film, and is not graded."""
    if case.reference.rale_range:
        return sum(case.reference.rale_range) / 2 or None
    return case.reference.involvement_pct


def _is_ill(case: CaseResult) -> bool:
    return case.reference.is_ill


def _is_covid(case: CaseResult) -> bool:
    return case.reference.label == "covid"


def _is_labelled(case: CaseResult) -> bool:
    return bool(case.reference.label)


def _is_accepted_non_covid(case: CaseResult) -> bool:
    return case.reference.label == NON_COVID and case.verdict is not None


def _build_verdict_estimator(verdict: PredictedLabel) -> Estimator:
    return build_fraction_estimator(lambda case: case.verdict is verdict)


def _build_accuracy_estimator(is_positive: Predicate, get_probability: Callable[[CaseResult], float]) -> Estimator:
    """The threshold is 0.5, and a rejected case is misclassified."""
    return build_paired_estimator(
        estimate_balanced_accuracy,
        is_positive,
        lambda case: case.verdict is not None and (get_probability(case) > 0.5) == is_positive(case),
    )


def _define_mean_dice(metric: Metric, name: str) -> MetricDefinition:
    return MetricDefinition(
        metric, lambda case: has_reference(case, name), build_mean_estimator(lambda case: case.overlaps[name].dice)
    )


def _define_lesion_recall(subset: str, min_area: float, max_area: float) -> MetricDefinition:
    def count_lesions(case: CaseResult) -> tuple[int, int]:
        outcomes = [lesion.is_detected for lesion in case.lesion_detections if min_area <= lesion.area < max_area]
        return sum(outcomes), len(outcomes)

    return MetricDefinition(
        Metric.LESION_RECALL, lambda case: count_lesions(case)[1], build_ratio_estimator(count_lesions), subset
    )


def _define_flag_metric(metric: Metric, code: str, *, is_flagged: bool) -> MetricDefinition:
    """Errors are those of `model_verdict`, since some flags themselves rule out the verdict `normal`."""
    return MetricDefinition(
        metric,
        lambda case: case.verdict and is_ill_or_healthy(case) and (code in case.flags) == is_flagged,
        build_fraction_estimator(lambda case: (case.model_verdict is NORMAL) != case.reference.is_healthy),
        code,
    )


def _define_flag_dice(metric: Metric, code: str, *, is_flagged: bool) -> MetricDefinition:
    dice = _define_mean_dice(metric, LESIONS)
    return dice._replace(
        is_eligible=lambda case: case.verdict and dice.is_eligible(case) and (code in case.flags) == is_flagged,
        subset=code,
    )


VERDICT_METRICS = [
    MetricDefinition(
        Metric.HEALTHY_CALLED_NORMAL, lambda case: case.reference.is_healthy, _build_verdict_estimator(NORMAL)
    ),
    MetricDefinition(Metric.ILL_CALLED_NORMAL, _is_ill, _build_verdict_estimator(NORMAL)),
    MetricDefinition(Metric.NON_COVID_CALLED_NORMAL, _is_accepted_non_covid, _build_verdict_estimator(NORMAL)),
    MetricDefinition(
        Metric.UNCERTAIN,
        is_ill_or_healthy,
        build_fraction_estimator(lambda case: case.verdict in (None, PredictedLabel.UNCERTAIN)),
    ),
    MetricDefinition(
        Metric.RIGHT_TYPE, _is_ill, build_fraction_estimator(lambda case: case.verdict == case.reference.label)
    ),
    MetricDefinition(
        Metric.WRONG_TYPE,
        _is_ill,
        build_fraction_estimator(lambda case: case.verdict in ETIOLOGIES and case.verdict != case.reference.label),
    ),
    MetricDefinition(Metric.COVID_NAMED_COVID, _is_covid, _build_verdict_estimator(COVID)),
    MetricDefinition(
        Metric.PNEUMONIA_NAMED_COVID,
        lambda case: case.reference.label == "pneumonia",
        _build_verdict_estimator(COVID),
    ),
    MetricDefinition(
        Metric.OTHERS_NAMED_COVID,
        lambda case: _is_labelled(case) and not _is_covid(case) and case.verdict,
        _build_verdict_estimator(COVID),
    ),
]
ACCURACY_METRICS = [
    MetricDefinition(
        Metric.ILL_BALANCED_ACCURACY, is_ill_or_healthy, _build_accuracy_estimator(_is_ill, get_ill_probability)
    ),
    MetricDefinition(
        Metric.COVID_BALANCED_ACCURACY, _is_labelled, _build_accuracy_estimator(_is_covid, _get_covid_probability)
    ),
]
PROBABILITY_METRICS = [
    MetricDefinition(
        Metric.ILL_AUC, is_ill_or_healthy, build_paired_estimator(estimate_auc, _is_ill, get_ill_probability)
    ),
    MetricDefinition(
        Metric.ILL_CALIBRATION_ERROR,
        is_ill_or_healthy,
        build_paired_estimator(estimate_calibration_error, _is_ill, get_ill_probability),
    ),
    MetricDefinition(
        Metric.COVID_AUC, _is_labelled, build_paired_estimator(estimate_auc, _is_covid, _get_covid_probability)
    ),
]
LUNG_METRICS = [_define_mean_dice(Metric.LUNG_DICE, LUNGS)]
LESION_METRICS = [
    MetricDefinition(
        Metric.LESION_DICE_POOLED,
        lambda case: LESIONS in case.overlaps and not case.reference.is_healthy,
        build_pooled_dice_estimator(LESIONS),
    ),
    _define_mean_dice(Metric.LESION_DICE_MEAN, LESIONS),
    *(
        define_mean_score(metric, LESIONS)
        for metric in (Metric.PRECISION, Metric.RECALL, Metric.VOE, Metric.RVD, Metric.ASD, Metric.RMSD, Metric.MSD)
    ),
]
FINDING_METRICS = [
    *(_define_lesion_recall(subset, *area_range) for subset, area_range in LESION_AREA_RANGES.items()),
    _define_mean_dice(Metric.EFFUSION_DICE, EFFUSION),
    MetricDefinition(
        Metric.EFFUSION_AS_LESION,
        lambda case: has_reference(case, EFFUSION),
        build_ratio_estimator(
            lambda case: (case.overlaps[EFFUSION_AS_LESION].intersection_count, case.overlaps[EFFUSION].reference_count)
        ),
    ),
    MetricDefinition(
        Metric.INVOLVEMENT_ERROR_PCT,
        lambda case: case.reference_involvement_pct,
        build_mean_estimator(lambda case: abs(case.involvement_pct - (case.reference_involvement_pct or 0))),
    ),
    MetricDefinition(
        Metric.NON_COVID_INVOLVEMENT_PCT,
        _is_accepted_non_covid,
        build_mean_estimator(lambda case: case.involvement_pct),
    ),
    MetricDefinition(
        Metric.WITHIN_RALE_BAND,
        lambda case: case.reference.rale_range and _get_grade(case),
        build_fraction_estimator(
            lambda case: (band := case.reference.rale_range) and is_within_rale_band(case.involvement_pct, band)
        ),
    ),
    MetricDefinition(
        Metric.GRADE_SPEARMAN,
        lambda case: _get_grade(case) is not None,
        build_paired_estimator(estimate_spearman, _get_grade, lambda case: case.involvement_pct),
    ),
]
ACCEPTANCE_METRICS = [
    MetricDefinition(
        Metric.CHEST_ACCEPTED,
        lambda case: case.reference.is_chest,
        build_fraction_estimator(lambda case: case.modality is case.reference.modality),
    ),
    MetricDefinition(
        Metric.NON_CHEST_ACCEPTED,
        lambda case: case.reference.is_chest is False,
        build_fraction_estimator(lambda case: case.verdict),
    ),
]
DEFAULT_METRICS = [
    *VERDICT_METRICS,
    *PROBABILITY_METRICS,
    *LUNG_METRICS,
    *LESION_METRICS,
    *FINDING_METRICS,
    *ACCEPTANCE_METRICS,
]
