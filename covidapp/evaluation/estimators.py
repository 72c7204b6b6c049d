"""Factories of estimators: functions from a cohort's case results to a value with its interval by patient."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from covidapp.evaluation.bootstrap import Estimate, estimate_mean, estimate_proportion, estimate_ratio
from covidapp.evaluation.cases import CaseResult

Cases = Sequence[CaseResult]
Predicate = Callable[[CaseResult], object]
Estimator = Callable[[Cases], Estimate]


def list_patients(cases: Iterable[CaseResult]) -> list[str]:
    return [case.reference.patient for case in cases]


def has_reference(case: CaseResult, name: str) -> bool:
    """Return whether the case has a non-empty reference mask of the label map `name`."""
    return name in case.overlaps and case.overlaps[name].reference_count > 0


def build_fraction_estimator(predicate: Predicate) -> Estimator:
    return lambda cases: estimate_proportion([bool(predicate(case)) for case in cases], list_patients(cases))


def build_mean_estimator(get_value: Callable[[CaseResult], float]) -> Estimator:
    return lambda cases: estimate_mean([get_value(case) for case in cases], list_patients(cases))


def build_ratio_estimator(get_counts: Callable[[CaseResult], tuple[int, int]]) -> Estimator:
    """`get_counts` returns a case's numerator and denominator, and each is summed over the cases."""

    def estimate_pooled_ratio(cases: Cases) -> Estimate:
        numerators, denominators = zip(*map(get_counts, cases), strict=True)
        return estimate_ratio(numerators, denominators, list_patients(cases))

    return estimate_pooled_ratio


def build_pooled_dice_estimator(name: str) -> Estimator:
    return build_ratio_estimator(
        lambda case: (2 * case.overlaps[name].intersection_count, case.overlaps[name].total_count)
    )


def build_paired_estimator(
    estimate: Callable[..., Estimate],
    get_reference: Callable[[CaseResult], Any],
    get_prediction: Callable[[CaseResult], Any],
) -> Estimator:
    """`estimate` takes the cases' reference values, their predicted values and their patients."""
    return lambda cases: estimate(
        list(map(get_reference, cases)), list(map(get_prediction, cases)), list_patients(cases)
    )
