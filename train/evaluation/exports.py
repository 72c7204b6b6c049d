"""Evaluating how much the result for a CT slice depends on how it was exported as an image."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from covidapp.core.arrays import Image, Mask
from covidapp.core.box import Box
from covidapp.core.labels import LESIONS, Modality, PredictedLabel
from covidapp.core.morphology import create_ellipse_mask, dilate_mask
from covidapp.core.resample import resize_image, resize_labels
from covidapp.core.sampling import subsample_evenly
from covidapp.core.scan import LUNG_WINDOW, Scan
from covidapp.core.threads import map_slices
from covidapp.evaluation.bootstrap import estimate_mean, estimate_proportion
from covidapp.evaluation.cases import CaseResult, compare_with_reference
from covidapp.evaluation.evaluator import build_measurement, describe_cohort
from covidapp.models.evaluation_results import DEFAULT_METHOD, EvaluationResults, Measurement, Metric
from covidapp.models.weights import ModelRegistry
from train.data import augment, images
from train.data.dataset import DatasetRecord
from train.evaluation.cases import EvaluationCase, try_analyze

LESION_SLICE_COUNT, HEALTHY_SLICE_COUNT = 60, 20
AIR_HU = -1000
ORIGINAL = "original"

# (image, lesions, lungs) → (image, lesions)
Transform = Callable[[Image, Mask, Mask], tuple[Image, Mask]]


def _create_window_transform(level: float, width: float) -> Transform:
    """The images' own windows vary, so HU are estimated: the darkest lung is air, and white the lung window's top."""

    def apply_window(image: Image, lesions: Mask, lungs: Mask) -> tuple[Image, Mask]:
        air = float(np.percentile(image[lungs], 1))
        hu = AIR_HU + (np.arange(256) - air) * (LUNG_WINDOW[1] - AIR_HU) / (255 - air)
        return cv2.LUT(image, augment.convert_to_uint8(255 * ((hu - level) / width + 0.5))), lesions

    return apply_window


def _create_resize_transform(side: int) -> Transform:
    return lambda image, lesions, _: (resize_image(image, (side, side)), resize_labels(lesions, (side, side)))


def _crop_to_lungs(image: Image, lesions: Mask, lungs: Mask) -> tuple[Image, Mask]:
    box = Box.from_mask(lungs | lesions).expand(0.02, Box.from_shape(image.shape))
    return np.ascontiguousarray(box.crop(image)), box.crop(lesions)


def _pad_image(image: Image, lesions: Mask, _: Mask) -> tuple[Image, Mask]:
    margins = ((len(image) // 8,) * 2, (len(image) // 2, len(image) // 4))
    return np.pad(image, margins), np.pad(lesions, margins)


def _apply_min_max_with_padding(image: Image, lesions: Mask, lungs: Mask) -> tuple[Image, Mask]:
    """Many scanners fill the corners outside their field of view with -3024 HU."""
    field_of_view = create_ellipse_mask(image.shape, 1) | dilate_mask(lungs, 15)
    return _create_window_transform(-500, 5048)(image, lesions, lungs)[0] * field_of_view, lesions


def _add_annotations(image: Image, lesions: Mask, _: Mask) -> tuple[Image, Mask]:
    return augment.draw_annotations(image, np.random.default_rng(int(image.sum()))), lesions


TRANSFORMS: dict[str, Transform] = {
    "Window 1000 wide": _create_window_transform(-600, 1000),
    "Window 1200 wide": _create_window_transform(-600, 1200),
    "Window 2000 wide": _create_window_transform(-500, 2000),
    "Min-max, −1024 to 3071 HU": _create_window_transform(1024, 4096),
    "Min-max, with corners at −3024 HU": _apply_min_max_with_padding,
    "Cropped to the lungs": _crop_to_lungs,
    "Padded": _pad_image,
    "Resized to 256²": _create_resize_transform(256),
    "Resized to 1024²": _create_resize_transform(1024),
    "JPEG at 75": lambda image, lesions, _: (augment.compress_jpeg(image, 75), lesions),
    "Captions and arrows": _add_annotations,
}


def evaluate_exports(records: Sequence[DatasetRecord], weights: ModelRegistry) -> EvaluationResults:
    """Compare each of `TRANSFORMS` with the original, on a sample of the test slices with and without lesions."""
    slices = [record for record in records if record.split == "test" and record.modality is Modality.CT]
    healthy = [record for record in slices if record.label == "normal"]
    with_lesions = [
        record
        for record in slices
        if record.lesion_path and record.label != "normal" and images.has_visible_finding(record)
    ]
    selected = [*subsample_evenly(with_lesions, LESION_SLICE_COUNT), *subsample_evenly(healthy, HEALTHY_SLICE_COUNT)]
    results = [variants for variants in map_slices(lambda record: _run_variants(record, weights), selected) if variants]
    measurements = []
    for name in TRANSFORMS if results else ():
        measurements += _compare_results(name, [(variants[ORIGINAL], variants[name]) for variants in results])
    return EvaluationResults(measurements)


def _run_variants(record: DatasetRecord, weights: ModelRegistry) -> dict[str, CaseResult]:
    """Return the results of the original and of each transform, or nothing if the original is rejected."""
    image, lesions = images.load_image(record.image_path), images.load_mask(record, record.lesion_path) > 0
    if (original := try_analyze(Scan(image[None]), weights)) is None:
        return {}
    reference = EvaluationCase.from_records([record]).reference
    results = {ORIGINAL: compare_with_reference(original, reference, {LESIONS: lesions[None]})}
    for name, transform in TRANSFORMS.items():
        transformed, transformed_lesions = transform(image, lesions, original.lungs[0] > 0)
        analysis = try_analyze(Scan(transformed[None]), weights)
        results[name] = compare_with_reference(analysis, reference, {LESIONS: transformed_lesions[None]})
    return results


def _compare_results(name: str, pairs: list[tuple[CaseResult, CaseResult]]) -> list[Measurement]:
    """`pairs` are (original, transformed)."""
    normal = PredictedLabel.NORMAL
    series: dict[Metric, list[tuple[CaseResult, float]]] = {
        Metric.SAME_VERDICT: [(before, before.verdict is after.verdict) for before, after in pairs],
        Metric.SAME_NORMALITY: [
            (before, after.verdict is not None and (before.verdict is normal) == (after.verdict is normal))
            for before, after in pairs
        ],
        Metric.LESION_DICE_CHANGE: [
            (before, after.overlaps[LESIONS].dice - before.overlaps[LESIONS].dice)
            for before, after in pairs
            if before.overlaps[LESIONS].reference_count
        ],
    }
    measurements = []
    for metric, items in series.items():
        if items:
            cases, values = zip(*items, strict=True)
            estimator = estimate_mean if metric is Metric.LESION_DICE_CHANGE else estimate_proportion
            estimate = estimator(values, [case.reference.patient for case in cases])
            cohort = describe_cohort(cases, DEFAULT_METHOD, is_pooled=True)
            measurements.append(build_measurement(cohort, metric, estimate, name))
    return measurements
