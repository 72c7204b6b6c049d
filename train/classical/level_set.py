"""Fitting of the level set's saliency: the atlas and the regression on `train`, the thresholds on `val`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.labels import Modality
from covidapp.core.resample import get_image_size, resize_image
from covidapp.errors import DataError
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.methods import lesion_saliency, levelset
from covidapp.methods.features import blur_map, compute_logits
from covidapp.methods.parameters import Matrix, SaliencyModel
from covidapp.models import saliency
from train.classical.augment import augment_radiographs, augment_slices
from train.classical.regression import PixelTargets, fit_coefficients, round_matrix
from train.classical.samples import Sample, resize_mask
from train.tasks.xray_unet import OVERSIZED_MASK_FRACTION, OVERSIZED_MASK_WEIGHT

# Images whose lungs cover less than this fraction are skipped.
MIN_LUNG_FRACTION = 0.02
ATLAS_SIZE = (16, 14)
PIXEL_SAMPLING_PROBABILITY = {Modality.CT: 0.06, Modality.XRAY: 0.03}
# An image's weight is divided by 1 + this factor × its involvement, so that extensive disease does not dominate.
INVOLVEMENT_DISCOUNT = {Modality.CT: 20, Modality.XRAY: 0}
PRODUCT_COUNT = 20
MODEL_LABELLED_WEIGHT = 0.5
LOGIT_THRESHOLD_CANDIDATES = (0.0, -0.5, -1.0, -1.5)
PEAK_MARGIN_CANDIDATES = (0.0, 0.5, 1.0)
# The objective is the mean of two pooled Dice scores: of the images below this involvement, and of the other ill ones.
MILD_INVOLVEMENT = {Modality.CT: 0.1, Modality.XRAY: 0.3}
# The constraint: the maximum fraction of healthy lung area that is segmented.
MAX_FALSE_POSITIVE_FRACTION = {Modality.CT: 0.02, Modality.XRAY: 0.08}


class _Crop(NamedTuple):
    """A sample as the level set receives it."""

    sample: Sample
    image: Image
    lungs: Mask
    lesions: Mask

    @property
    def involvement(self) -> float:
        return np.count_nonzero(self.lesions & self.lungs) / np.count_nonzero(self.lungs)

    @property
    def is_healthy(self) -> bool:
        return self.sample.record.label == "normal"


def fit_saliency_model(train: Sequence[Sample], val: Sequence[Sample], modality: Modality) -> SaliencyModel:
    """Fit the saliency of one modality.

    Parameters
    ----------
    train, val
        Images of `modality`.
    modality
        Radiographs also get an atlas of healthy lungs.

    Returns
    -------
    The model with the best `val` objective among those that meet the constraint on healthy lungs; if none does, the
    one that exceeds it least.

    Raises
    ------
    DataError
        If `train` or `val` lacks healthy images or images with lesions.
    """
    model = saliency.PARAMETERS[modality].saliency_model
    train_crops, val_crops = _crop_samples(train, model), _crop_samples(val, model)
    for split, crops in (("train", train_crops), ("val", val_crops)):
        if not any(crop.is_healthy for crop in crops) or not any(crop.involvement for crop in crops):
            raise DataError(f"The {split} split needs {modality} images labelled normal, and others with lesions.")
    if modality is Modality.XRAY:
        model = replace(model, healthy_atlas=_fit_healthy_atlas(train_crops))
    augment = augment_radiographs if modality is Modality.XRAY else augment_slices
    train_crops = _crop_samples(list(augment(train)), model)
    coefficients = fit_coefficients(_generate_targets(train_crops, model, modality), PRODUCT_COUNT)
    model = replace(model, coefficients=coefficients)

    val_crops = [crop for crop in val_crops if crop.is_healthy or crop.involvement]
    val_maps = [_compute_maps(crop, model) for crop in val_crops]
    is_healthy = np.array([crop.is_healthy for crop in val_crops])
    is_mild = np.array([crop.involvement < MILD_INVOLVEMENT[modality] for crop in val_crops])
    strata = [stratum for stratum in (is_mild & ~is_healthy, ~is_mild) if stratum.any()]
    lungs, lesions = np.stack([crop.lungs for crop in val_crops]), np.stack([crop.lesions for crop in val_crops])

    def score_candidate(candidate: SaliencyModel) -> tuple[float, float]:
        parameters = levelset.LevelSetParameters(saliency_model=candidate)
        predicted = np.stack(
            [levelset.evolve_contour(*maps, mask, parameters).mask for maps, mask in zip(val_maps, lungs, strict=True)]
        )
        dice_scores = [compute_dice(predicted[stratum], lesions[stratum]) for stratum in strata]
        false_fraction = predicted[is_healthy].sum() / lungs[is_healthy].sum()
        print(
            f"{modality} level set, thresholds {candidate.logit_threshold} and {candidate.peak_logit_threshold}: "
            f"Dice {np.round(dice_scores, 3)}, {false_fraction:.2%} of healthy lung segmented"
        )
        return min(MAX_FALSE_POSITIVE_FRACTION[modality] - false_fraction, 0), float(np.mean(dice_scores))

    candidates = [
        replace(model, logit_threshold=threshold, peak_logit_threshold=threshold + margin)
        for threshold, margin in product(LOGIT_THRESHOLD_CANDIDATES, PEAK_MARGIN_CANDIDATES)
    ]
    return max(candidates, key=score_candidate)


def _crop_samples(samples: Sequence[Sample], model: SaliencyModel) -> list[_Crop]:
    crops = []
    for sample in samples:
        if sample.unet_lungs.mean() >= MIN_LUNG_FRACTION:
            roi = saliency.PREPROCESSING.compute_roi(sample.image[None], sample.unet_lungs[None])
            image, lungs = saliency.crop_to_roi(sample.image, sample.unet_lungs, roi, model)
            crops.append(_Crop(sample, image, lungs, resize_mask(roi.box.crop(sample.lesions), get_image_size(image))))
    return crops


def _fit_healthy_atlas(crops: Sequence[_Crop]) -> Matrix:
    """Return the mean equalized intensity of healthy lung at each position; the overall mean where no lung lies."""
    healthy = [crop for crop in crops if crop.is_healthy]
    masks = np.stack([resize_mask(crop.lungs, lesion_saliency.RADIOGRAPH_FEATURE_SIZE) for crop in healthy])
    intensities = np.stack([lesion_saliency.equalize_radiograph(crop.image) for crop in healthy])
    sums, counts = blur_map((intensities * masks).sum(axis=0), 2), blur_map(masks.sum(axis=0), 2)
    return round_matrix(resize_image((sums + intensities[masks].mean()) / (counts + 1), ATLAS_SIZE), decimals=2)


def _generate_targets(crops: Sequence[_Crop], model: SaliencyModel, modality: Modality) -> Iterator[PixelTargets]:
    for crop in crops:
        inputs = levelset.compute_saliency_inputs(crop.image, crop.lungs, model)
        size = get_image_size(inputs.intensity)
        weight = 1 if crop.sample.record.has_lesion_ground_truth else MODEL_LABELLED_WEIGHT
        if modality is Modality.XRAY and crop.involvement > OVERSIZED_MASK_FRACTION:
            weight *= OVERSIZED_MASK_WEIGHT
        yield PixelTargets(
            inputs.features,
            resize_mask(crop.lesions, size),
            PIXEL_SAMPLING_PROBABILITY[modality] * resize_mask(crop.lungs, size),
            weight / (1 + INVOLVEMENT_DISCOUNT[modality] * crop.involvement),
        )


def _compute_maps(crop: _Crop, model: SaliencyModel) -> tuple[FloatArray, FloatArray]:
    """Return the intensity and the saliency logits on the crop's pixels."""
    inputs, size = levelset.compute_saliency_inputs(crop.image, crop.lungs, model), get_image_size(crop.image)
    return resize_image(inputs.intensity, size), resize_image(compute_logits(inputs.features, model.coefficients), size)
