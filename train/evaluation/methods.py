"""Evaluating the default models and the published methods."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from covidapp.core.labels import CLASSES, Modality
from covidapp.core.sampling import subsample_evenly
from covidapp.errors import DataError
from covidapp.evaluation import metrics
from covidapp.evaluation.evaluator import evaluate_cases
from covidapp.evaluation.metrics import MetricDefinition
from covidapp.models.evaluation_results import CALIBRATION_SPLIT, CHAIN_METHOD, DEFAULT_METHOD, EvaluationResults
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.baseline_methods import CHAINS, TWO_PATH
from covidapp.pipeline.options import ROLES, Options, list_method_names
from covidapp.pipeline.segmenters import WatershedSegmenter
from covidapp.pipeline.verdict import ClassificationResult
from train import calibrate
from train.data.dataset import DatasetRecord
from train.evaluation.cases import EvaluationCase, list_cases, run_cases

EVALUATION_SPLITS = ("test", CALIBRATION_SPLIT)
# For the published methods, which are slower. Sources that trained no model are evaluated in full.
MAX_CASES_PER_TRAINING_SOURCE = 60


def evaluate_default_models(records: Sequence[DatasetRecord], weights: ModelRegistry) -> EvaluationResults:
    """Measure the default options on every `test` and `outside` case."""
    cases = _add_out_of_fold_results(_list_evaluation_cases(records), records, weights, Options.classifier)
    return evaluate_cases(run_cases(cases, weights), metrics.DEFAULT_METRICS, DEFAULT_METHOD)


def evaluate_segmenters(records: Sequence[DatasetRecord], weights: ModelRegistry) -> EvaluationResults:
    """Measure each non-default segmenter's lungs, or its lesions within the U-Net's lungs."""
    results = EvaluationResults()
    for name in list_method_names("lungs", weights)[1:]:
        cases = _select_cases(records, weights, Options(lungs=name), _has_lung_mask)
        results.update(_evaluate_method(name, cases, weights, Options(lungs=name), metrics.LUNG_METRICS))
    for name in list_method_names("segmenter", weights)[1:]:
        cases = _select_cases(records, weights, Options(segmenter=name), _has_lesion_mask)
        results.update(_evaluate_method(name, cases, weights, Options(segmenter=name), metrics.LESION_METRICS))
    return results


def evaluate_classifiers(records: Sequence[DatasetRecord], weights: ModelRegistry) -> EvaluationResults:
    """Measure each non-default classifier with the watershed's lungs, as in the published chain."""
    results = EvaluationResults()
    for name in list_method_names("classifier", weights):
        if name != Options.classifier:
            options = Options(classifier=name, lungs=WatershedSegmenter.name)
            cases = _select_cases(records, weights, options, lambda case: case.reference.label)
            cases = _add_out_of_fold_results(cases, records, weights, name)
            results.update(_evaluate_method(name, cases, weights, options, metrics.ACCURACY_METRICS))
    return results


def evaluate_chain(records: Sequence[DatasetRecord], weights: ModelRegistry) -> EvaluationResults:
    """Measure the lesions and the verdicts of each modality's published chain."""
    results, definitions = EvaluationResults(), [*metrics.LESION_METRICS, *metrics.VERDICT_METRICS]
    for modality, options in CHAINS.items():
        cases = _select_cases(
            records, weights, options, lambda case: _has_lesion_mask(case) or case.reference.label in CLASSES
        )
        cases = [case for case in cases if case.reference.modality is modality]
        cases = _add_out_of_fold_results(cases, records, weights, options.classifier, is_chain=True)
        results.update(_evaluate_method(CHAIN_METHOD, cases, weights, options, definitions))
    return results


def _evaluate_method(
    method: str,
    cases: Sequence[EvaluationCase],
    weights: ModelRegistry,
    options: Options,
    definitions: Sequence[MetricDefinition],
) -> EvaluationResults:
    # Only the two-path paper reports surface distances.
    with_distances = method == TWO_PATH
    return evaluate_cases(run_cases(cases, weights, options, with_distances=with_distances), definitions, method)


def _has_lung_mask(case: EvaluationCase) -> bool:
    return case.records[0].lung_path is not None


def _has_lesion_mask(case: EvaluationCase) -> bool:
    return case.records[0].lesion_path is not None and not case.reference.is_healthy


def _list_evaluation_cases(records: Sequence[DatasetRecord]) -> list[EvaluationCase]:
    return list_cases(record for record in records if record.split in EVALUATION_SPLITS)


def _select_cases(
    records: Sequence[DatasetRecord],
    weights: ModelRegistry,
    options: Options,
    predicate: Callable[[EvaluationCase], object],
) -> list[EvaluationCase]:
    """Return the cases that satisfy `predicate` and that `options` supports, with training sources subsampled."""
    modalities = [
        modality
        for modality in Modality
        if all(getattr(options, role) in list_method_names(role, weights, modality) for role in ROLES)
    ]
    training_sources = {source for entry in weights.manifest.models.values() for source in entry.training.sources}
    cases_by_source = defaultdict(list)
    for case in _list_evaluation_cases(records):
        reference = case.reference
        if reference.modality in modalities and (reference.is_chest or reference.is_healthy) and predicate(case):
            cases_by_source[reference.source].append(case)
    return [
        case
        for source, cases in cases_by_source.items()
        for case in (subsample_evenly(cases, MAX_CASES_PER_TRAINING_SOURCE) if source in training_sources else cases)
    ]


def _add_out_of_fold_results(
    cases: Sequence[EvaluationCase],
    records: Sequence[DatasetRecord],
    weights: ModelRegistry,
    classifier: str,
    *,
    is_chain: bool = False,
) -> list[EvaluationCase]:
    """Give each `outside` case a classification whose calibration was fitted without its patient.

    If the records do not suffice for a calibration, the cases keep the weights' own, and are not cross-validated.
    """
    classifications: dict[tuple[Path, bool], ClassificationResult] = {}
    for modality in Modality:
        if any(case.reference.split == CALIBRATION_SPLIT and case.reference.modality is modality for case in cases):
            with suppress(DataError):
                classifications |= calibrate.predict_out_of_fold(
                    records, weights, modality, classifier, is_chain=is_chain
                )
    return [
        replace(case, classification=classifications.get((case.records[0].image_path, len(case.records) > 1)))
        for case in cases
    ]
