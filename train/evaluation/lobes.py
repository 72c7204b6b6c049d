"""Evaluating the estimated lobes, and the 25-point severity score that depends on them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LOBES, Lobe, Lung, Modality
from covidapp.evaluation.bootstrap import estimate_mean
from covidapp.evaluation.evaluator import build_measurement, is_external_source
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.measure.severity import compute_severity_25
from covidapp.models.evaluation_results import DEFAULT_METHOD, Cohort, EvaluationResults, Metric, Unit
from covidapp.models.lobes import LobeModel
from covidapp.models.manifest import ModelType
from covidapp.models.weights import ModelRegistry
from train.lobes import LobeVolume

TRIALS_PER_VOLUME = 20
TRIAL_VOXEL_STRIDE = 3
# Synthetic lesions are blurred noise, thresholded to cover a random fraction of the lungs.
LESION_SIGMA_MM, LESION_FRACTION_RANGE = 15, (0.01, 0.6)
ALL_LOBES = "all"


def evaluate_lobes(volumes: Sequence[LobeVolume], weights: ModelRegistry) -> EvaluationResults:
    """Measure the lobe model within the reference lungs. Without volumes or a model, the results are empty."""
    if not volumes or LOBES not in weights.list_model_names(ModelType.LOBES):
        return EvaluationResults()
    model, rng = weights.get_model(LobeModel, LOBES, Modality.CT), np.random.default_rng(0)
    dice_scores, agreements = [], []
    for volume in volumes:
        predicted = model.segment_lobes(volume.lungs, list(Lung), volume.slice_mm, volume.pixel_mm)
        dice_scores.append([compute_dice(predicted == lobe, volume.lobes == lobe) for lobe in Lobe])
        errors = [_simulate_score_error(volume, predicted, rng) for _ in range(TRIALS_PER_VOLUME)]
        agreements.append(np.mean(np.abs(errors) <= 1))
    sources = tuple(sorted({volume.source for volume in volumes}))
    cohort = Cohort(
        method=DEFAULT_METHOD,
        modality=Modality.CT,
        unit=Unit.STUDY,
        sources=sources,
        splits=("test",),
        case_count=len(volumes),
        patient_count=len(volumes),
        is_external=all(is_external_source(source, [model.entry]) for source in sources),
        is_pooled=True,
    )
    series = [
        *((Metric.LOBE_DICE, lobe.name, values) for lobe, values in zip(Lobe, np.transpose(dice_scores), strict=True)),
        (Metric.LOBE_DICE, ALL_LOBES, np.mean(dice_scores, axis=1)),
        (Metric.SEVERITY_WITHIN_ONE, ALL_LOBES, agreements),
    ]
    return EvaluationResults(
        [
            build_measurement(cohort, metric, estimate_mean(values, range(len(volumes))), subset)
            for metric, subset, values in series
        ]
    )


def _simulate_score_error(volume: LobeVolume, predicted: LabelMap, rng: np.random.Generator) -> int:
    """Return the score with the predicted lobes minus that with the reference lobes, for one set of lesions."""
    stride = (slice(None, None, TRIAL_VOXEL_STRIDE),) * 3
    reference, predicted = volume.lobes[stride], predicted[stride]
    sigmas = LESION_SIGMA_MM / TRIAL_VOXEL_STRIDE / np.array([volume.slice_mm[0], *volume.pixel_mm])
    noise = ndimage.gaussian_filter(rng.standard_normal(reference.shape, np.float32), sigmas)
    lesions = noise < np.quantile(noise[reference > 0], rng.uniform(*LESION_FRACTION_RANGE))
    predicted_score, reference_score = (
        compute_severity_25(100 * lesions[lobes == lobe].mean() for lobe in Lobe) for lobes in (predicted, reference)
    )
    return predicted_score - reference_score
