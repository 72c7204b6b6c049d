"""The metrics that a validation report states, and their estimates for one method or for a pair of methods."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import isfinite
from typing import NamedTuple

import numpy as np

from covidapp.core.labels import LESIONS
from covidapp.evaluation.agreement import AGREEMENT_LIMIT_Z, estimate_agreement_limit, estimate_kappa, estimate_spearman
from covidapp.evaluation.bootstrap import Estimate, estimate_difference, estimate_statistic
from covidapp.evaluation.cases import CaseResult
from covidapp.evaluation.classification_metrics import estimate_auc, estimate_calibration_error
from covidapp.evaluation.estimators import (
    Cases,
    Estimator,
    Predicate,
    build_fraction_estimator,
    build_mean_estimator,
    build_paired_estimator,
    build_pooled_dice_estimator,
    has_reference,
    list_patients,
)
from covidapp.evaluation.metrics import define_mean_score
from covidapp.evaluation.targets import COVID_TARGET, ETIOLOGY_TARGET, OPACITY_TARGET, Target
from covidapp.models.evaluation_results import Metric
from covidapp.validation.grades import GRADE_SCALES, PERCENT_SCALE

CLASSIFICATION, SEGMENTATION, AGREEMENT = "classification", "segmentation", "agreement"
INVOLVEMENT = "involvement"
TARGET_TITLES = {
    OPACITY_TARGET.name: "Any pneumonia against normal",
    COVID_TARGET.name: "COVID-19 against all others",
    ETIOLOGY_TARGET.name: "COVID-19 against other pneumonia",
    INVOLVEMENT: "Involvement against the masks",
    **{name: scale.title for name, scale in GRADE_SCALES.items()},
}
METRIC_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "indeterminate": "Uncertain or refused",
    "determinate_sensitivity": "Sensitivity, definite verdicts only",
    "determinate_specificity": "Specificity, definite verdicts only",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "auc": "AUC",
    "brier": "Brier score",
    "calibration_error": "Expected calibration error",
    "dice_pooled": "Dice, pooled",
    "dice_mean": "Dice, mean by case",
    "dice_median": "Dice, median by case",
    "precision": "Precision, mean by case",
    "recall": "Recall, mean by case",
    "asd_mm": "Average surface distance, mm",
    "asd_pixels": "Average surface distance, pixels",
    "msd_mm": "Hausdorff distance, mm",
    "msd_pixels": "Hausdorff distance, pixels",
    "bias": "Bias",
    "lower_limit": "Lower limit of agreement",
    "upper_limit": "Upper limit of agreement",
    "absolute_error": "Mean absolute error",
    "spearman": "Spearman correlation",
    "kappa": "Quadratic weighted kappa",
}
PROPORTION_METRICS = frozenset(
    {"sensitivity", "specificity", "indeterminate", "determinate_sensitivity", "determinate_specificity", "ppv", "npv"}
)
# The verdicts select these metrics' cases, so two methods have no common cases to pair.
_UNPAIRED_METRICS = PROPORTION_METRICS - {"sensitivity", "specificity", "indeterminate"}


class Endpoint(NamedTuple):
    """`target` is the condition, label map or scale that `metric` is of."""

    section: str
    target: str
    metric: str
    is_eligible: Predicate
    estimate: Estimator

    @property
    def key(self) -> tuple[str, str]:
        return self.target, self.metric

    @property
    def target_title(self) -> str:
        return TARGET_TITLES.get(self.target, self.target.capitalize())


class EndpointResult(NamedTuple):
    """`case_indices` are those of the eligible cases in their cohort."""

    endpoint: Endpoint
    estimate: Estimate
    case_indices: list[int]
    patient_count: int


def list_targets(cases: Cases) -> list[Target]:
    """Return the conditions that the labels of `cases` can test, without any that would repeat another."""
    labels = {case.reference.label for case in cases}
    if not labels >= {"covid", "pneumonia"}:
        return [OPACITY_TARGET, COVID_TARGET]
    has_other_negatives = labels & (COVID_TARGET.negative_labels - ETIOLOGY_TARGET.negative_labels)
    return [OPACITY_TARGET, *([COVID_TARGET] if has_other_negatives else []), ETIOLOGY_TARGET]


def list_endpoints(cases: Cases) -> list[Endpoint]:
    """Return every endpoint that the references of `cases` may support."""
    endpoints = [endpoint for target in list_targets(cases) for endpoint in define_target_endpoints(target, cases)]
    for name in dict.fromkeys(name for case in cases for name in case.overlaps):
        endpoints += _define_mask_endpoints(name)
    if any(LESIONS in case.overlaps for case in cases):
        endpoints += _define_percent_endpoints(INVOLVEMENT)
    for name in GRADE_SCALES:
        endpoints += _define_percent_endpoints(name) if name == PERCENT_SCALE else _define_grade_endpoints(name)
    return endpoints


def measure_endpoints(cases: Cases, endpoints: Sequence[Endpoint]) -> list[EndpointResult]:
    """Estimate each of `endpoints` that is defined on `cases`."""
    results = []
    for endpoint in endpoints:
        indices = [index for index, case in enumerate(cases) if endpoint.is_eligible(case)]
        eligible = [cases[index] for index in indices]
        if eligible and isfinite((estimate := endpoint.estimate(eligible)).value):
            results.append(EndpointResult(endpoint, estimate, indices, len(set(list_patients(eligible)))))
    return results


def measure_difference(
    result: EndpointResult, cases: Cases, baseline: EndpointResult, baseline_cases: Cases
) -> Estimate | None:
    """Return `result` minus `baseline` on the cases eligible for both. The two cohorts must be in the same order."""
    indices = sorted(set(result.case_indices) & set(baseline.case_indices))
    if not indices or result.endpoint.metric in _UNPAIRED_METRICS:
        return None
    return estimate_difference(
        *(
            side.estimate
            if side.case_indices == indices
            else side.endpoint.estimate([cohort[index] for index in indices])
            for side, cohort in ((result, cases), (baseline, baseline_cases))
        )
    )


def define_target_endpoints(target: Target, cases: Cases) -> Iterator[Endpoint]:
    """Yield the metrics of the verdicts, in which an indeterminate one is an error, and those of the probability."""
    eligible = [case for case in cases if target.is_eligible(case)]
    # With a classifier that does not answer the question, only its rejected cases would be eligible.
    if not any(case.verdict for case in eligible) and any(case.verdict for case in cases):
        return

    def define_endpoint(metric: str, estimator: Estimator, *predicates: Predicate) -> Endpoint:
        def is_eligible(case: CaseResult) -> bool:
            return target.is_eligible(case) and all(predicate(case) for predicate in predicates)

        return Endpoint(CLASSIFICATION, target.name, metric, is_eligible, estimator)

    estimate_accuracy = build_fraction_estimator(target.is_correct)
    yield define_endpoint("sensitivity", estimate_accuracy, target.is_positive)
    yield define_endpoint("specificity", estimate_accuracy, target.is_negative)
    if target is OPACITY_TARGET and not all(map(target.is_determinate, eligible)):
        yield define_endpoint("indeterminate", build_fraction_estimator(lambda case: not target.is_determinate(case)))
        yield define_endpoint("determinate_sensitivity", estimate_accuracy, target.is_positive, target.is_determinate)
        yield define_endpoint("determinate_specificity", estimate_accuracy, target.is_negative, target.is_determinate)
    if len(set(map(target.is_positive, eligible))) < 2 or target.is_confounded(cases):
        return
    yield define_endpoint("ppv", estimate_accuracy, lambda case: case.verdict in target.positive_verdicts)
    yield define_endpoint("npv", estimate_accuracy, lambda case: case.verdict in target.negative_verdicts)
    yield define_endpoint("auc", build_paired_estimator(estimate_auc, target.is_positive, target.get_probability))
    yield define_endpoint(
        "brier", build_mean_estimator(lambda case: (target.get_probability(case) - target.is_positive(case)) ** 2)
    )
    yield define_endpoint(
        "calibration_error",
        build_paired_estimator(
            partial(estimate_calibration_error, prevalence=target.prevalence),
            target.is_positive,
            target.get_probability,
        ),
    )


def get_percent_pair(case: CaseResult, target: str) -> tuple[float, float] | None:
    """Return the reference and the predicted involvement, by the masks or by the visual estimate, if both are known."""
    if target == INVOLVEMENT:
        reference = case.reference_involvement_pct
    else:
        reference = sum(band) / 2 if (band := case.reference.grades.get(target)) else None
    return None if reference is None or case.verdict is None else (reference, case.involvement_pct)


def _define_mask_endpoints(name: str) -> Iterator[Endpoint]:
    def estimate_median_dice(cases: Cases) -> Estimate:
        values = np.array([case.overlaps[name].dice for case in cases])
        return estimate_statistic(lambda indices: float(np.median(values[indices])), list_patients(cases))

    def define_distance(metric: Metric, unit: str) -> Endpoint:
        definition = define_mean_score(metric, name)
        return define_endpoint(
            f"{metric}_{unit}",
            lambda case: definition.is_eligible(case) and case.mask_scores[name].distance_unit == unit,
            definition.estimate,
        )

    define_endpoint, is_annotated = partial(Endpoint, SEGMENTATION, name), partial(has_reference, name=name)
    yield define_endpoint("dice_pooled", lambda case: name in case.overlaps, build_pooled_dice_estimator(name))
    yield define_endpoint("dice_mean", is_annotated, build_mean_estimator(lambda case: case.overlaps[name].dice))
    yield define_endpoint("dice_median", is_annotated, estimate_median_dice)
    for metric in (Metric.PRECISION, Metric.RECALL):
        definition = define_mean_score(metric, name)
        yield define_endpoint(metric.value, definition.is_eligible, definition.estimate)
    yield from (define_distance(metric, unit) for metric in (Metric.ASD, Metric.MSD) for unit in ("mm", "pixels"))


def _define_percent_endpoints(target: str) -> Iterator[Endpoint]:
    def get_pair(case: CaseResult) -> tuple[float, float]:
        return get_percent_pair(case, target) or (np.nan, np.nan)

    def define_endpoint(metric: str, estimator: Estimator) -> Endpoint:
        return Endpoint(AGREEMENT, target, metric, partial(get_percent_pair, target=target), estimator)

    getters = (lambda case: get_pair(case)[0]), (lambda case: get_pair(case)[1])
    for metric, z in (("bias", 0), ("lower_limit", -AGREEMENT_LIMIT_Z), ("upper_limit", AGREEMENT_LIMIT_Z)):
        yield define_endpoint(metric, build_paired_estimator(partial(estimate_agreement_limit, z=z), *getters))
    yield define_endpoint("absolute_error", build_mean_estimator(lambda case: float(np.ptp(get_pair(case)))))
    yield define_endpoint("spearman", build_paired_estimator(estimate_spearman, *getters))


def _define_grade_endpoints(scale: str) -> Iterator[Endpoint]:
    define_endpoint = partial(Endpoint, AGREEMENT, scale)
    yield define_endpoint(
        "spearman",
        lambda case: case.verdict and scale in case.reference.grades,
        build_paired_estimator(
            estimate_spearman, lambda case: sum(case.reference.grades[scale]), lambda case: case.involvement_pct
        ),
    )
    yield define_endpoint(
        "kappa",
        lambda case: scale in case.grades and scale in case.reference.grades,
        build_paired_estimator(
            estimate_kappa, lambda case: case.reference.grades[scale], lambda case: case.grades[scale]
        ),
    )
