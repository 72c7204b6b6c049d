"""Logistic regressions for the probabilities, and thresholds at stated operating points."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from covidapp.core.arrays import FloatArray
from covidapp.core.labels import CLASSES, ETIOLOGIES, NON_COVID, Modality
from covidapp.errors import DataError
from covidapp.models.calibration import PREVALENCE, Calibration, DecisionRule
from covidapp.models.evaluation_results import Unit
from covidapp.pipeline.verdict import apply_calibration
from train.calibration.samples import CalibrationSample
from train.data.dataset import DatasetRecord

INVOLVEMENT_OFFSET_PCT = 0.1
# Of the L2 penalty on standardized features. It shares the weight among correlated features when patients are few.
INVERSE_REGULARIZATION = 1.0
# Operating points. The threshold of `normal` gives this sensitivity, unless the specificity would be lower.
# Annotated CT slices mostly show extensive disease, so only their last few percent stand for mild disease.
TARGET_SENSITIVITY = {Unit.IMAGE: 0.9, Unit.STUDY: 0.95, Unit.SLICE: 0.98}
MIN_SPECIFICITY = 0.85
# `abnormal`, or a type, is given to at most 1 minus this fraction of healthy cases.
TARGET_SPECIFICITY = 0.92
# A type is named for at most this fraction of any one source's cases of other disease, and from this probability.
MAX_WRONG_TYPE_RATE, MIN_NAMED_PROBABILITY = 0.06, 0.6
# There are too few volumes of other disease to measure that rate on, so a volume needs a higher probability.
MIN_NAMED_VOLUME_PROBABILITY = 0.85
# A type is named only if that is this many times as frequent for its own cases as for those of the other type.
MIN_LIKELIHOOD_RATIO = 2.5
# External validation of a type takes this many correctly named cases.
MIN_NAMED_CASE_COUNT = 5
# Volumes of each class that a rule of their own needs. With fewer, they use the regression for single images.
MIN_VOLUME_COUNT = 8
# An unannotated image teaches the type only if the model finds an opacity in it with this probability.
MIN_TYPED_OPACITY_PROBABILITY = 0.8


def check_classes(records: Iterable[DatasetRecord]) -> None:
    """Raise a `DataError` unless the records have every class."""
    if not {record.label for record in records} >= set(CLASSES):
        raise DataError(f"Calibration needs val or outside rows of each class: {', '.join(CLASSES)}.")


def fit_calibration(samples: Sequence[CalibrationSample]) -> Calibration:
    """Fit the rules of a three-class classifier.

    Raises
    ------
    DataError
        If the images lack a class.
    """
    images, volumes = ([sample for sample in samples if sample.is_volume is flag] for flag in (False, True))
    check_classes(sample.record for sample in images)
    image_rule = _fit_opacity_rule(images)
    volume_counts = Counter(sample.record.label == "normal" for sample in volumes if sample.record.label in CLASSES)
    has_volumes = min(volume_counts[False], volume_counts[True]) >= MIN_VOLUME_COUNT
    volume_rule = _fit_opacity_rule(volumes) if has_volumes else image_rule
    ill = [sample for sample in images if sample.record.label in ETIOLOGIES]
    is_visible = _predict_class(ill, image_rule, "normal") < 1 - MIN_TYPED_OPACITY_PROBABILITY
    etiology = _fit_etiology([sample for sample, flag in zip(ill, is_visible, strict=True) if flag], ill)
    image_rule = _add_class_thresholds(replace(image_rule, etiology_coefficients=etiology), images)
    volume_rule = replace(volume_rule, etiology_coefficients=etiology)
    volume_thresholds = (_add_class_thresholds(volume_rule, volumes) if has_volumes else image_rule).class_thresholds
    # Volumes are too few to justify a lower threshold, or another type, than the images do.
    thresholds = {
        name: max(threshold, image_rule.class_thresholds[name], MIN_NAMED_VOLUME_PROBABILITY)
        for name, threshold in volume_thresholds.items()
        if name in image_rule.class_thresholds
    }
    return Calibration(image_rule, replace(volume_rule, class_thresholds=thresholds), INVOLVEMENT_OFFSET_PCT)


def fit_binary_calibration(samples: Sequence[CalibrationSample]) -> Calibration:
    """Fit the rule of a classifier that separates COVID-19 from everything else.

    Raises
    ------
    DataError
        If the images lack either class.
    """
    images = [sample for sample in samples if not sample.is_volume]
    is_covid = [sample.record.label == "covid" for sample in images]
    if len(set(is_covid)) < 2:
        raise DataError("Calibration needs val or outside rows with COVID-19 and without.")
    coefficients = _fit_logistic(images, [sample.features.to_etiology_vector() for sample in images], is_covid)
    rule = DecisionRule((), coefficients, class_thresholds={"covid": PREVALENCE})
    return Calibration(rule, rule, INVOLVEMENT_OFFSET_PCT)


def _fit_opacity_rule(samples: Sequence[CalibrationSample]) -> DecisionRule:
    """A patient's label says little of one CT slice, and a film may be clear too, so annotated images come first."""
    healthy = [sample for sample in samples if sample.record.label == "normal"]
    ill = [sample for sample in samples if sample.record.label in ETIOLOGIES]
    annotated = [sample for sample in ill if sample.has_annotated_opacity] or ill
    positives = ill if samples[0].record.modality is Modality.XRAY else annotated
    fitted = healthy + positives
    vectors = [sample.features.to_opacity_vector(INVOLVEMENT_OFFSET_PCT) for sample in fitted]
    coefficients = _fit_logistic(fitted, vectors, [False] * len(healthy) + [True] * len(positives))
    rule = DecisionRule(coefficients, (0,) * len(fitted[0].features.to_etiology_vector()))

    def compute_quantile(group: list[CalibrationSample], fraction: float) -> float:
        probabilities = 1 - _predict_class(group, rule, "normal")
        return float(np.quantile(probabilities, fraction, weights=_weigh_sources(group), method="inverted_cdf"))

    unit = Unit.from_scan(samples[0].record.modality, is_volume=samples[0].is_volume)
    sensitive_threshold = compute_quantile(annotated, 1 - TARGET_SENSITIVITY[unit])
    normal_threshold = min(max(sensitive_threshold, compute_quantile(healthy, MIN_SPECIFICITY) + 1e-3), PREVALENCE)
    opacity_threshold = max(compute_quantile(healthy, TARGET_SPECIFICITY), PREVALENCE)
    return replace(rule, normal_threshold=round(normal_threshold, 4), opacity_threshold=round(opacity_threshold, 4))


def _fit_etiology(visible: list[CalibrationSample], ill: list[CalibrationSample]) -> tuple[float, ...]:
    """Use the sources that have both types, since in any other the source confounds the type."""
    samples = visible if len({sample.record.label for sample in visible}) > 1 else ill
    covid_sources, other_sources = (
        {sample.record.source for sample in samples if sample.record.label == name} for name in ("covid", "pneumonia")
    )
    samples = [sample for sample in samples if sample.record.source in covid_sources & other_sources] or samples
    vectors = [sample.features.to_etiology_vector() for sample in samples]
    return _fit_logistic(samples, vectors, [sample.record.label == "covid" for sample in samples])


def _add_class_thresholds(rule: DecisionRule, samples: Sequence[CalibrationSample]) -> DecisionRule:
    thresholds = {}
    for name in ETIOLOGIES:
        other_disease = defaultdict(list)
        for sample in samples:
            if _excludes_class(sample.record, name):
                other_disease[sample.record.source, sample.record.label].append(sample)
        limits = [
            np.quantile(_predict_class(group, rule, name), 1 - MAX_WRONG_TYPE_RATE, method="higher") + 1e-3
            for group in other_disease.values()
        ]
        threshold = round(max([MIN_NAMED_PROBABILITY, *map(float, limits)]), 4)
        if _is_informative(samples, rule, name, threshold):
            thresholds[name] = threshold
    return replace(rule, class_thresholds=thresholds)


def _excludes_class(record: DatasetRecord, name: str) -> bool:
    """Return whether the record has a disease other than `name`. `non-covid` alone may be another pneumonia."""
    if record.label == NON_COVID:
        return name == "covid" or bool(record.finding or record.scan)
    return record.label not in (name, "normal")


def _is_informative(samples: Sequence[CalibrationSample], rule: DecisionRule, name: str, threshold: float) -> bool:
    """Return whether naming the type holds on the external cases, or without any on all cases."""
    ill = [sample for sample in samples if sample.record.label in ETIOLOGIES]
    ill = [sample for sample in ill if sample.is_external] or ill
    is_named, is_member = _predict_class(ill, rule, name) >= threshold, np.array([s.record.label == name for s in ill])
    if is_member.all() or not is_member.any():
        return bool(is_member.any())
    # Half a case keeps the ratio finite.
    false_rate = (is_named[~is_member].sum() + 0.5) / (~is_member).sum()
    has_enough_cases = is_named[is_member].sum() >= MIN_NAMED_CASE_COUNT or not ill[0].is_external
    return bool(has_enough_cases and is_named[is_member].mean() >= MIN_LIKELIHOOD_RATIO * false_rate)


def _fit_logistic(
    samples: Sequence[CalibrationSample], vectors: list[FloatArray], is_positive: list[bool]
) -> tuple[float, ...]:
    """Return the intercept and the non-negative coefficients at `PREVALENCE`. Each vector starts with a 1."""
    targets, weights = np.array(is_positive), np.zeros(len(samples))
    for target, prevalence in ((True, PREVALENCE), (False, 1 - PREVALENCE)):
        group = [sample for sample, flag in zip(samples, is_positive, strict=True) if flag == target]
        weights[targets == target] = prevalence * _weigh_sources(group)
    # The weights sum to the number of patients, so that the L2 penalty matters only where those are few.
    patient_count = len({sample.record.group_id for sample in samples})
    features = np.array(vectors)[:, 1:]
    means = weights @ features
    # A constant feature gets no weight at any scale.
    scales = np.maximum(np.sqrt(weights @ np.square(features - means)), 1e-6)
    standardized = (features - means) / scales
    while True:
        model = LogisticRegression(C=INVERSE_REGULARIZATION).fit(standardized, targets, weights * patient_count)
        if model.coef_.min() >= 0:
            break
        # Each feature is evidence for the class. A negative coefficient comes from collinearity, so it is dropped.
        standardized[:, model.coef_.argmin()] = 0
    coefficients = model.coef_[0] / scales
    return tuple(round(float(value), 4) for value in (model.intercept_[0] - coefficients @ means, *coefficients))


def _weigh_sources(samples: Sequence[CalibrationSample]) -> FloatArray:
    """Return weights that sum to 1. A source counts by the root of its size, and twice if it is external."""
    counts = Counter(sample.record.source for sample in samples)
    weights = np.array([(1 + sample.is_external) / np.sqrt(counts[sample.record.source]) for sample in samples])
    return weights / weights.sum()


def _predict_class(samples: Iterable[CalibrationSample], rule: DecisionRule, name: str) -> FloatArray:
    calibration = Calibration(rule, rule, INVOLVEMENT_OFFSET_PCT)
    return np.array(
        [apply_calibration(sample.features, calibration, is_volume=False).probabilities[name] for sample in samples]
    )
