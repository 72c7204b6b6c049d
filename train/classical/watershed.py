"""Fitting of the watershed: regressions and the shape prior on `train`, thresholds on `val`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from sklearn.linear_model import Ridge

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.resample import get_image_size, resize_image
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.methods import lung_prior, pleura, watershed
from covidapp.methods.features import compute_distance_to, compute_logits
from covidapp.methods.parameters import (
    Coefficients,
    CtWatershedParameters,
    FittedParameters,
    PriorRegistration,
    RadiographWatershedParameters,
)
from train.classical.regression import PixelTargets, fit_coefficients, round_matrix
from train.classical.samples import Sample, resize_mask

# The marker candidates are multiples of the step of the app's sliders.
CT_MARKER_CANDIDATES = tuple(product((0.45, 0.55, 0.65), (0.85, 0.9, 0.95)))
DENSE_LUNG_PASS_COUNT = 2
DENSE_LUNG_THRESHOLD_CANDIDATES = (0.0, -0.5, -1.0, -1.5, -2.0, -2.5, -3.0)
# The threshold maximizes the lesion recall among those whose lung Dice is within this tolerance of the best.
LUNG_DICE_TOLERANCE = 0.001
# Slices whose aerated lungs have a lower Dice are marker failures, which the regression cannot correct.
MIN_AERATED_DICE = 0.4
# Distances from the aerated lungs, in feature pixels, within which pixels are sampled densely and at all.
NEAR_DISTANCE_PX, MAX_DISTANCE_PX = 5, 25

REGISTRATION_PASS_COUNT = 4
POSE_REGULARIZATION = 10.0
# Lung and background logits. They are at least 1.5 apart, so that the flooding decides the boundary.
RADIOGRAPH_MARKER_CANDIDATES = tuple(product((0.5, 1.0, 1.5), (-1.0, -1.5)))


def fit_ct_watershed(
    train: Sequence[Sample], val: Sequence[Sample], initial: FittedParameters
) -> CtWatershedParameters:
    """Fit the CT marker thresholds, the dense-lung regressions and their threshold.

    Parameters
    ----------
    train, val
        CT slices.
    initial
        Needed to run the watershed. The steps that are read here do not depend on it.

    Returns
    -------
    The fitted parameters.
    """

    def segment(sample: Sample, markers: tuple[float, float]) -> watershed.WatershedResult:
        thresholds = watershed.MarkerThresholds(*markers)
        return watershed.segment_lungs(sample.image, is_radiograph=False, thresholds=thresholds, parameters=initial)

    val_lungs = [resize_mask(sample.lungs, watershed.WORKING_SIZE) for sample in val]
    val_lesions = [resize_mask(sample.lesions, watershed.WORKING_SIZE) for sample in val]
    markers = max(
        CT_MARKER_CANDIDATES,
        key=lambda markers: _compute_pooled_dice([segment(sample, markers).filled for sample in val], val_lungs),
    )
    train_results = [segment(sample, markers) for sample in train]
    passes: list[Coefficients] = []
    for _ in range(DENSE_LUNG_PASS_COUNT):
        passes.append(fit_coefficients(_generate_dense_lung_targets(train, train_results, passes)))

    val_results = [segment(sample, markers) for sample in val]
    val_logits = [pleura.compute_dense_lung_logits(result.filled, result.density, passes) for result in val_results]
    dice_by_threshold = {}
    for threshold in DENSE_LUNG_THRESHOLD_CANDIDATES:
        predicted = [
            pleura.add_dense_lung(result.filled, logits, threshold)
            for result, logits in zip(val_results, val_logits, strict=True)
        ]
        dice_by_threshold[threshold] = _compute_pooled_dice(predicted, val_lungs)
        recall = np.stack(predicted)[np.stack(val_lesions)].mean()
        print(f"CT watershed, threshold {threshold}: lung Dice {dice_by_threshold[threshold]:.4f}, recall {recall:.3f}")
    min_dice = max(dice_by_threshold.values()) - LUNG_DICE_TOLERANCE
    return CtWatershedParameters(
        lung_marker_threshold=markers[0],
        background_marker_threshold=markers[1],
        dense_lung_coefficients=passes,
        dense_lung_threshold=min(threshold for threshold, dice in dice_by_threshold.items() if dice >= min_dice),
    )


def fit_radiograph_watershed(
    train: Sequence[Sample], val: Sequence[Sample], initial: FittedParameters
) -> RadiographWatershedParameters:
    """Fit the shape prior, its registration passes and the marker logits.

    Parameters
    ----------
    train, val
        Radiographs. Every second `train` image is randomly reframed, since other hospitals frame theirs differently.
    initial
        Needed to run the watershed. Its radiograph parameters are replaced.

    Returns
    -------
    The fitted parameters.
    """
    generator = np.random.default_rng(0)
    pairs = [
        _augment_framing(sample, generator) if index % 2 else (sample.image, sample.lungs)
        for index, sample in enumerate(train)
    ]
    appearances = [
        lung_prior.compute_appearance_features(cv2.equalizeHist(resize_image(image, watershed.WORKING_SIZE)))
        for image, _ in pairs
    ]
    targets = [resize_mask(lungs, lung_prior.FEATURE_SIZE) for _, lungs in pairs]
    true_poses = np.stack(
        [lung_prior.compute_poses(lungs, initial.radiograph_watershed.mean_poses) for lungs in targets]
    )
    mean_poses = round_matrix(true_poses.mean(axis=0))
    prior = round_matrix(np.mean(list(map(_normalize_lungs, targets, true_poses)), axis=0), decimals=2)

    passes = []
    predicted = [np.zeros_like(lungs) for lungs in targets]
    for _ in range(REGISTRATION_PASS_COUNT):
        observed_poses = np.stack([lung_prior.compute_poses(lungs, mean_poses) for lungs in predicted])
        ridge = Ridge(POSE_REGULARIZATION).fit(
            observed_poses.reshape(len(pairs), -1), true_poses.reshape(len(pairs), -1)
        )
        pose_regression = round_matrix(np.column_stack([ridge.coef_, ridge.intercept_]))
        features = [
            lung_prior.add_prior_features(
                appearance, lung_prior.warp_prior(prior, lung_prior.regress_poses(poses, pose_regression)), lungs
            )
            for appearance, poses, lungs in zip(appearances, observed_poses, predicted, strict=True)
        ]
        coefficients = fit_coefficients(PixelTargets(*pair, 0.08) for pair in zip(features, targets, strict=True))
        predicted = [lung_prior.threshold_logits(compute_logits(maps, coefficients)) for maps in features]
        passes.append(PriorRegistration(pose_regression=pose_regression, coefficients=coefficients))

    def compute_val_dice(candidate: RadiographWatershedParameters) -> float:
        parameters = replace(initial, radiograph_watershed=candidate)
        results = (watershed.segment_lungs(sample.image, is_radiograph=True, parameters=parameters) for sample in val)
        dice = np.mean([compute_dice(result.lungs, sample.lungs) for result, sample in zip(results, val, strict=True)])
        markers = candidate.lung_marker_logit, candidate.background_marker_logit
        print(f"Radiograph watershed, marker logits {markers}: lung Dice {dice:.4f}")
        return float(dice)

    candidates = [
        RadiographWatershedParameters(
            lung_prior=prior,
            mean_poses=mean_poses,
            passes=passes,
            lung_marker_logit=lung_logit,
            background_marker_logit=background_logit,
        )
        for lung_logit, background_logit in RADIOGRAPH_MARKER_CANDIDATES
    ]
    return max(candidates, key=compute_val_dice)


def _compute_pooled_dice(predicted: Sequence[Mask], reference: Sequence[Mask]) -> float:
    return compute_dice(np.stack(predicted), np.stack(reference))


def _generate_dense_lung_targets(
    samples: Sequence[Sample], results: Sequence[watershed.WatershedResult], passes: Sequence[Coefficients]
) -> Iterator[PixelTargets]:
    """Lesions outside the aerated lungs are positive, non-lung is negative, and other missed lung is ignored."""
    for sample, result in zip(samples, results, strict=True):
        aerated, lungs, lesions = (
            resize_mask(mask, pleura.FEATURE_SIZE) for mask in (result.filled, sample.lungs, sample.lesions)
        )
        if not aerated.any() or compute_dice(aerated, lungs) < MIN_AERATED_DICE:
            continue
        distance = compute_distance_to(aerated)
        is_candidate = ~aerated & (distance < MAX_DISTANCE_PX) & (lesions | ~lungs)
        probability = np.where(lesions | (distance < NEAR_DISTANCE_PX), 0.2, 0.04) * is_candidate
        features = pleura.compute_dense_lung_features(result.filled, result.density, passes)
        yield PixelTargets(features, lesions, probability)


def _augment_framing(sample: Sample, generator: np.random.Generator) -> tuple[Image, Mask]:
    size = get_image_size(sample.image)
    transform = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), generator.normal(0, 3), generator.uniform(0.8, 1.1))
    transform[:, 2] = transform[:, 2] + generator.normal(0, 0.03, 2) * size
    border_mode = int(generator.choice([cv2.BORDER_CONSTANT, cv2.BORDER_REPLICATE]))
    image = cv2.warpAffine(sample.image, transform, size, borderMode=border_mode)
    return image, cv2.warpAffine(sample.lungs.astype(np.float32), transform, size) > 0.5


def _normalize_lungs(lungs: Mask, poses: FloatArray) -> FloatArray:
    """Return each lung resampled to its grid in the prior, side by side."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.hstack(
        [
            cv2.warpAffine(
                lung.astype(np.float32), lung_prior.build_pose_transform(pose), lung_prior.LUNG_GRID_SIZE, flags=flags
            )
            for lung, pose in zip(lung_prior.split_lungs(lungs), poses, strict=True)
        ]
    )
