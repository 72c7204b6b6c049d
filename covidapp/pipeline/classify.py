"""Running a classifier on a scan, and extracting the features that its calibration takes."""

import numpy as np

from covidapp.core.areas import compute_lesion_fraction, compute_slice_areas
from covidapp.core.arrays import FloatArray, MaskLike, SliceSequence
from covidapp.core.labels import LESIONS, LUNGS, NamedMasks
from covidapp.core.sampling import subsample_evenly
from covidapp.errors import WeightsError
from covidapp.measure.pattern import measure_lesion_pattern
from covidapp.models.classifier import Classifier
from covidapp.pipeline.laterality import find_midline
from covidapp.pipeline.options import Options
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.pipeline.verdict import CalibrationFeatures, ClassificationResult, apply_calibration, select_top_class

MAX_CLASSIFIED_SLICES = 12
# Minimum lung area as a fraction of the largest slice's. The classifiers were not trained on the apex and the base.
MIN_LUNG_FRACTION = 0.4


def classify_scan(runner: SegmentationRunner, name: str, lungs: MaskLike) -> ClassificationResult:
    """Classify a scan with the classifier `name`.

    One that was calibrated on a segmenter's masks uses those, whichever masks are shown; any other uses `lungs`.

    Raises
    ------
    WeightsError
        If the classifier is missing, or has a class activation map but no calibration.
    """
    model, images = runner.weights.get_model(Classifier, name, runner.scan.modality), runner.scan.images
    calibration = model.entry.calibration
    if calibration is None:
        if model.has_activation_map:
            raise WeightsError(f"{model.spec.key} is not calibrated. Run `python -m train calibrate` on these weights.")
        indices = subsample_evenly(_select_central_slices(lungs), MAX_CLASSIFIED_SLICES)
        return select_top_class(_predict_logits(model, images, lungs, indices), model.spec.classes)
    masks = runner.get_label_maps(calibration.segmenter) if calibration.segmenter else {LUNGS: lungs}
    features = extract_features(model, images, masks, runner.get_opacity_logit(calibration.segmenter))
    return apply_calibration(features, calibration, is_volume=len(images) > 1)


def classify_analysis(runner: SegmentationRunner, options: Options, masks: NamedMasks) -> ClassificationResult:
    """Classify a scan whose `masks` the methods in `options` made. In the published chain they count too."""
    model, images = runner.weights.get_model(Classifier, options.classifier, runner.scan.modality), runner.scan.images
    chain = model.entry.chain_calibration
    if chain is None or (chain.lungs, chain.segmenter) != (options.lungs, options.segmenter):
        return classify_scan(runner, options.classifier, masks[LUNGS])
    return apply_calibration(extract_features(model, images, masks), chain, is_volume=len(images) > 1)


def extract_features(
    model: Classifier, images: SliceSequence, masks: NamedMasks, opacity_logit: float = 0.0
) -> CalibrationFeatures:
    """Classify the most affected third of the slices, since the others look normal in any patient.

    They are ranked by the lesions in `masks`, or without a lesion mask by the classifier's own logits.
    """
    lungs = masks[LUNGS]
    central_indices = _select_central_slices(lungs)
    if LESIONS not in masks:
        logits = _predict_logits(model, images, lungs, subsample_evenly(central_indices, 3 * MAX_CLASSIFIED_SLICES))
        # The first class is the one without the disease.
        order = np.argsort(logits[:, 0] - logits[:, 1:].max(axis=1))
        return CalibrationFeatures.from_logits(0.0, logits[order[: max(len(logits) // 3, 1)]])
    areas = compute_slice_areas(masks[LESIONS])
    ranked_indices = sorted(central_indices, key=lambda index: -areas[index])
    indices = subsample_evenly(sorted(ranked_indices[: max(len(ranked_indices) // 3, 1)]), MAX_CLASSIFIED_SLICES)
    midline = find_midline(lungs[indices])
    return CalibrationFeatures.from_logits(
        100 * compute_lesion_fraction(masks),
        _predict_logits(model, images, lungs, indices),
        pattern=measure_lesion_pattern(lungs[indices] > 0, masks[LESIONS][indices].view(np.uint8), midline),
        opacity_logit=opacity_logit,
    )


def _predict_logits(model: Classifier, images: SliceSequence, lungs: MaskLike, indices: list[int]) -> FloatArray:
    return model.predict_logits([images[index] for index in indices], [lungs[index] for index in indices])


def _select_central_slices(lungs: MaskLike) -> list[int]:
    areas = compute_slice_areas(lungs)
    return list(np.flatnonzero(areas >= MIN_LUNG_FRACTION * areas.max()).tolist())
