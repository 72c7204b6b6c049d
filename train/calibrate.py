"""Calibrating a weights directory's classifiers, and cross-validating that on the external cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sklearn.model_selection import GroupKFold

from covidapp.core.labels import CLASSES, NON_COVID, Modality
from covidapp.models.calibration import Calibration
from covidapp.models.classifier import Classifier
from covidapp.models.manifest import MANIFEST_FILE_NAME
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.baseline_methods import CHAINS
from covidapp.pipeline.options import Options, list_method_names
from covidapp.pipeline.segmenters import WatershedSegmenter
from covidapp.pipeline.verdict import ClassificationResult, apply_calibration
from train.calibration.fit import fit_binary_calibration, fit_calibration
from train.calibration.samples import CalibrationSample, collect_samples
from train.data.dataset import DatasetRecord

# Of each class. Thresholds that are fitted on fewer cases name types far too readily.
MIN_IMAGE_COUNT, MIN_PATIENT_COUNT = 50, 8
FOLD_COUNT = 10


def calibrate(
    records: Sequence[DatasetRecord], weights: ModelRegistry, modality: Modality, name: str = Options.classifier
) -> str:
    """Fit a classifier's calibration, and store it in the manifest of `weights`.

    A default classifier is calibrated together with the U-Net's masks. A published one is calibrated alone, and
    if it is part of the published chain, again with the chain's masks.

    Returns
    -------
    A message that says what was done.

    Raises
    ------
    DataError
        If the `val` and `outside` records lack a class.
    """
    model = weights.get_model(Classifier, name, modality)
    key = model.spec.key
    entry, samples = weights.manifest.models[key], _collect_model_samples(records, weights, model)
    calibration = _fit_model(model, samples)
    message = f"{key} was calibrated on {len(samples)} images and studies."
    if model.has_activation_map and not _has_enough_cases(samples):
        requirement = f"{MIN_IMAGE_COUNT} val or outside images of each class, from {MIN_PATIENT_COUNT} patients"
        if entry.calibration:
            return f"{key} keeps its calibration. A new one takes {requirement}."
        image_rule, volume_rule = (
            replace(rule, class_thresholds={}) for rule in (calibration.image, calibration.volume)
        )
        calibration = replace(calibration, image=image_rule, volume=volume_rule)
        message += f" It will name no type, which takes {requirement}."
    chain_calibration = None
    chain = CHAINS[modality]
    if name == chain.classifier and chain.segmenter in list_method_names("segmenter", weights, modality):
        chain_calibration = fit_calibration(_collect_model_samples(records, weights, model, is_chain=True))
        chain_calibration = replace(chain_calibration, lungs=WatershedSegmenter.name, segmenter=chain.segmenter)
    weights.manifest.models[key] = replace(entry, calibration=calibration, chain_calibration=chain_calibration)
    # Verdicts that were measured with the previous calibration no longer apply.
    weights.manifest.evaluation_results = weights.manifest.evaluation_results.select_experiments()
    weights.manifest.save(weights.directory / MANIFEST_FILE_NAME)
    return message


def predict_out_of_fold(
    records: Sequence[DatasetRecord],
    weights: ModelRegistry,
    modality: Modality,
    name: str = Options.classifier,
    *,
    is_chain: bool = False,
) -> dict[tuple[Path, bool], ClassificationResult]:
    """Classify each `outside` case with a calibration that was fitted without its patient.

    With `is_chain`, the classifier is the end of the published chain.

    Returns
    -------
    The results by the image path of the case's first record, and by whether it is a volume.
    """
    model = weights.get_model(Classifier, name, modality)
    samples = _collect_model_samples(records, weights, model, is_chain=is_chain)
    internal, external = ([sample for sample in samples if sample.is_external is flag] for flag in (False, True))
    patients = [sample.record.group_id for sample in external]
    if len(set(patients)) < 2:
        return {}
    results = {}
    for fitted, held_out in GroupKFold(min(FOLD_COUNT, len(set(patients)))).split(external, groups=patients):
        calibration = _fit_model(model, internal + [external[index] for index in fitted])
        for sample in (external[index] for index in held_out):
            result = apply_calibration(sample.features, calibration, is_volume=sample.is_volume)
            results[sample.record.image_path, sample.is_volume] = result
    return results


def _collect_model_samples(
    records: Sequence[DatasetRecord], weights: ModelRegistry, model: Classifier, *, is_chain: bool = False
) -> list[CalibrationSample]:
    if model.has_activation_map:
        return collect_samples(records, weights, model, Options.lungs, Options.segmenter)
    segmenter = CHAINS[Modality(model.spec.modality or "")].segmenter if is_chain else None
    return collect_samples(records, weights, model, WatershedSegmenter.name, segmenter)


def _fit_model(model: Classifier, samples: Sequence[CalibrationSample]) -> Calibration:
    if NON_COVID in model.spec.classes:
        return fit_binary_calibration(samples)
    return replace(fit_calibration(samples), segmenter=Options.segmenter if model.has_activation_map else None)


def _has_enough_cases(samples: Sequence[CalibrationSample]) -> bool:
    patients_by_class = (
        [sample.record.group_id for sample in samples if sample.record.label == label and not sample.is_volume]
        for label in CLASSES
    )
    return all(len(ids) >= MIN_IMAGE_COUNT and len(set(ids)) >= MIN_PATIENT_COUNT for ids in patients_by_class)
