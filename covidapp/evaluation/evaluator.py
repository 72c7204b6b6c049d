"""From case results to measurements: by source, and pooled over the external and over the internal sources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import isfinite

from covidapp.errors import DataError
from covidapp.evaluation.bootstrap import Estimate
from covidapp.evaluation.cases import CaseResult
from covidapp.evaluation.classification_metrics import (
    Prediction,
    compute_balanced_calibration_bins,
    encode_predictions,
)
from covidapp.evaluation.estimators import Cases
from covidapp.evaluation.metrics import (
    MetricDefinition,
    get_ill_probability,
    is_ill_or_healthy,
    list_flag_metrics,
)
from covidapp.models.evaluation_results import (
    CALIBRATED_METRICS,
    DEFAULT_METHOD,
    Cohort,
    ConfusionMatrix,
    EvaluationResults,
    Measurement,
    Metric,
    ReliabilityCurve,
)
from covidapp.models.manifest import ModelEntry

DECIMALS = 4


def is_external_source(source: str, models: Iterable[ModelEntry]) -> bool:
    """Return whether `source` trained none of `models`. A model with no recorded sources may have seen any."""
    return all(
        model.training.sources and source.casefold() not in map(str.casefold, model.training.sources)
        for model in models
    )


def evaluate_cases(cases: Cases, definitions: Sequence[MetricDefinition], method: str) -> EvaluationResults:
    """Measure one method, separately for each modality and unit.

    Parameters
    ----------
    cases
        The method's results.
    definitions
        The metrics to compute wherever there are eligible cases.
    method
        The identifier to store. The default method also gets confusion matrices, reliability curves, and its error
        rates by flag on the external cases.

    Returns
    -------
    Measurements for each source, for all external sources pooled, and for all internal sources pooled.
    """
    results = EvaluationResults()
    for group in _group_cases(cases):
        for source in sorted({case.reference.source for case in group if case.reference.modality}):
            source_cases = [case for case in group if case.reference.source == source]
            results.measurements += measure_cases(source_cases, definitions, method, is_pooled=False)
        results.measurements += measure_cases(group, definitions, method, is_pooled=True)
        if method == DEFAULT_METHOD:
            results.confusion_matrices += _compute_confusion_matrix(group, method)
            results.reliability_curves += _compute_reliability_curve(group, method)
            if group[0].is_external:
                results.measurements += measure_cases(group, list_flag_metrics(group), method, is_pooled=True)
    return results


def measure_cases(
    cases: Cases, definitions: Iterable[MetricDefinition], method: str, *, is_pooled: bool
) -> list[Measurement]:
    """Return each metric that is defined on `cases`, which must share one modality and unit."""
    measurements = []
    for metric, is_eligible, estimator, subset in definitions:
        eligible = [case for case in cases if is_eligible(case)]
        if eligible and isfinite((estimate := estimator(eligible)).value):
            cohort = describe_cohort(eligible, method, is_pooled=is_pooled)
            measurements.append(build_measurement(cohort, metric, estimate, subset))
    return measurements


def describe_cohort(cases: Cases, method: str, *, is_pooled: bool) -> Cohort:
    """Return the sources and counts of `cases`, which must share one modality and unit."""
    references = [case.reference for case in cases]
    return Cohort(
        method=method,
        modality=references[0].modality,
        unit=references[0].unit,
        sources=tuple(sorted({reference.source for reference in references})),
        splits=tuple(sorted({reference.split for reference in references})),
        case_count=len(cases),
        patient_count=len({reference.patient for reference in references}),
        is_external=all(case.is_external for case in cases),
        is_cross_validated=any(case.is_cross_validated for case in cases),
        is_pooled=is_pooled,
        is_sampled=any(reference.is_sampled for reference in references),
    )


def build_measurement(cohort: Cohort, metric: Metric, estimate: Estimate, subset: str = "") -> Measurement:
    """Return `estimate` in its stored form: rounded, and without an interval if that is undefined."""
    value, low, high = (round(number, DECIMALS) for number in (estimate.value, estimate.low, estimate.high))
    cohort = replace(cohort, is_cross_validated=cohort.is_cross_validated and metric in CALIBRATED_METRICS)
    return Measurement(
        **vars(cohort), metric=metric, subset=subset, value=value, interval=(low, high) if isfinite(low) else None
    )


def _group_cases(cases: Cases) -> list[list[CaseResult]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.reference.modality, case.reference.unit, case.is_external].append(case)
    return list(groups.values())


def _compute_confusion_matrix(cases: Cases, method: str) -> Iterator[ConfusionMatrix]:
    """Yield the matrix of the accepted cases, if they have at least two classes."""
    eligible = [case for case in cases if case.verdict and is_ill_or_healthy(case)]
    try:
        encoded = encode_predictions(
            [Prediction(case.reference.label, case.probabilities, case.reference.patient) for case in eligible]
        )
    except DataError:
        return
    yield ConfusionMatrix(
        **vars(describe_cohort(eligible, method, is_pooled=True)),
        classes=list(encoded.classes),
        counts=[row[:-1] for row in encoded.compute_confusion_matrix()],
    )


def _compute_reliability_curve(cases: Cases, method: str) -> Iterator[ReliabilityCurve]:
    """Yield the curve, if there are both ill and healthy cases."""
    eligible = [case for case in cases if is_ill_or_healthy(case)]
    is_ill = [case.reference.is_ill for case in eligible]
    if len(set(is_ill)) == 2:
        bins = compute_balanced_calibration_bins(is_ill, list(map(get_ill_probability, eligible)))
        yield ReliabilityCurve(
            **vars(describe_cohort(eligible, method, is_pooled=True)),
            mean_confidence=[round(item.mean_confidence, DECIMALS) for item in bins],
            observed_frequency=[round(item.observed_frequency, DECIMALS) for item in bins],
        )
