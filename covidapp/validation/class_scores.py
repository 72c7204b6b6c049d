"""The table that `score --labels` prints."""

from collections import Counter
from collections.abc import Iterator

from covidapp.core.labels import ETIOLOGIES
from covidapp.errors import DataError
from covidapp.evaluation.classification_metrics import (
    ABNORMAL,
    NO_PREDICTION,
    Prediction,
    compute_calibration_bins,
    encode_predictions,
)
from covidapp.evaluation.estimators import Cases
from covidapp.evaluation.targets import CLASS_TARGETS, OPACITY_TARGET
from covidapp.export.table import CsvRow
from covidapp.validation.endpoints import define_target_endpoints, measure_endpoints

COLUMNS = ("measure", "class", "called", "value", "low", "high", "cases")
_METRICS = ("sensitivity", "specificity", "auc", "brier")


def build_rows(cases: Cases) -> list[CsvRow]:
    """Return the metrics, confusion counts, verdict counts and calibration bins of the labelled `cases`."""
    cases = [case for case in cases if case.reference.label]
    labels = {case.reference.label for case in cases}
    has_opacities = "normal" in labels and any(map(OPACITY_TARGET.is_positive, cases))
    rows: list[tuple[object, ...]] = []
    calibration_rows = []
    for target in CLASS_TARGETS:
        if target.name not in labels and not (target is OPACITY_TARGET and has_opacities):
            continue
        endpoints = [endpoint for endpoint in define_target_endpoints(target, cases) if endpoint.metric in _METRICS]
        for endpoint, estimate, indices, _ in measure_endpoints(cases, endpoints):
            rows.append((endpoint.metric, target.name, None, estimate.value, estimate.low, estimate.high, len(indices)))
            if endpoint.metric == "auc":
                eligible = [cases[index] for index in indices]
                bins = compute_calibration_bins(
                    list(map(target.is_positive, eligible)), list(map(target.get_probability, eligible))
                )
                calibration_rows += [
                    (
                        "calibration",
                        target.name,
                        item.mean_confidence,
                        item.observed_frequency,
                        None,
                        None,
                        item.case_count,
                    )
                    for item in bins
                ]
    rows += _list_confusion_rows(cases)
    verdicts = Counter((case.reference.label, str(case.verdict or "refused")) for case in cases)
    rows += [("verdict", *pair, None, None, None, count) for pair, count in sorted(verdicts.items())]
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows + calibration_rows]


def _list_confusion_rows(cases: Cases) -> Iterator[tuple[object, ...]]:
    """Yield the counts by most probable class, if the classifier distinguishes two or more of the true classes."""
    labels = {case.reference.label for case in cases}
    # Against normal cases alone, one cause of pneumonia stands for any opacity.
    aliases = dict.fromkeys(ETIOLOGIES, ABNORMAL) if len(labels) == 2 and "normal" in labels else {}
    predictions = [
        Prediction(aliases.get(case.reference.label, case.reference.label), case.probabilities, case.reference.patient)
        for case in cases
    ]
    try:
        encoded = encode_predictions(predictions)
    except DataError:
        return
    for name, counts in zip(encoded.classes, encoded.compute_confusion_matrix(), strict=True):
        for predicted, count in zip((*encoded.classes, NO_PREDICTION), counts, strict=True):
            if count or predicted != NO_PREDICTION:
                yield "confusion", name, predicted, None, None, None, count
