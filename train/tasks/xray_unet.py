"""The task of the X-ray U-Net: lungs and lesions, from masks, boxes, severity grades and class labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor

from covidapp.core.arrays import FloatArray, Mask
from covidapp.core.box import Box
from covidapp.core.labels import ETIOLOGIES, Modality
from covidapp.core.morphology import create_ellipse_mask
from train.data import augment, images, xray_synthesis
from train.data.dataset import MAX_RALE_SCORE, DatasetRecord
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample
from train.tasks.sampling import compute_balanced_weights, normalize_group_weights
from train.tasks.unet import LESION, LUNG, UNCONSTRAINED, UNKNOWN_PRESENCE, UNetTask, compute_lung_weight

SAMPLE_FRACTIONS = {"mask": 0.24, "boxes": 0.14, "grade": 0.18, "healthy": 0.4, "label": 0.04}
LOBAR_OPACITY_PROBABILITY, BREAST_SHADOW_PROBABILITY = 0.05, 0.25
# A box is wider than its opacity, and a film may have other opacities without one.
INSIDE_BOX_WEIGHT, OUTSIDE_BOX_WEIGHT, BOX_MARGIN = 0.7, 0.4, 0.12
# Masks above this fraction of the lungs are larger than radiologists' grades allow, so they only bound the size.
OVERSIZED_MASK_FRACTION, OVERSIZED_MASK_WEIGHT, OVERSIZED_MASK_BOUNDS = 0.65, 0.2, (0.55, 0.9)
UNFILLED_RALE_POINTS = 0.25


@dataclass
class XrayUNetTask(UNetTask):
    metric_name = "mean of lung and lesion Dice, sensitivity and specificity"

    def select_records(self, records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
        return remove_uncontrolled_findings(super().select_records(records))

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        """Partly equalize sources and views, since bedside films would otherwise be nearly all ill."""
        supervision = {record: _get_supervision(record) for record in records}
        weights = compute_balanced_weights(
            records, lambda record: (supervision[record], record.source, record.view), 0.5
        )
        # The controls of graded cases balance them within their hospital.
        with_grades = {record.source for record in records if record.rale_range}
        weights *= [2.5 if record.source in with_grades else 1 for record in records]
        return normalize_group_weights(weights, list(supervision.values()), SAMPLE_FRACTIONS)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        roi = self.select_roi(record, rng)
        transform = self.create_transform(roi, rng)
        lungs = transform.warp_mask(images.load_lung_mask(record))
        lesions = transform.warp_mask(images.load_mask(record, record.lesion_path) > 0)
        lung_weight = compute_lung_weight(record, lungs > 0.5, lesions)
        # Outside the lungs there is no lesion on any film.
        lesion_weight = np.ones_like(lungs) if record.has_lesion_ground_truth else 0.2 * (1 - lungs)
        has_opacity, size_bounds = _get_presence_label(record), UNCONSTRAINED
        if record.rale_range and not record.has_lesion_ground_truth:
            size_bounds = get_rale_size_bounds(record.rale_range)
        elif record.boxes is not None and not record.has_lesion_ground_truth:
            ellipses, lesion_weight = (transform.warp_mask(values) for values in _convert_boxes(record))
            lesions = ellipses * lungs
        elif rng and lesions.sum() > OVERSIZED_MASK_FRACTION * lungs.sum():
            lesion_weight -= (1 - OVERSIZED_MASK_WEIGHT) * lesions
            size_bounds = OVERSIZED_MASK_BOUNDS
        image = transform.warp_image(images.load_image(record.image_path), 0 if rng and rng.random() < 0.5 else None)
        is_fully_annotated = record.has_lesion_ground_truth and not record.is_lung_model_labelled
        if rng and is_fully_annotated and rng.random() < LOBAR_OPACITY_PROBABILITY:
            image, opacity = xray_synthesis.add_lobar_opacity(image, lungs, rng)
            lesions, lesion_weight = np.maximum(lesions, opacity), np.maximum(lesion_weight, opacity)
            has_opacity, size_bounds = 1, UNCONSTRAINED
        sample = augment_film(augment.ImageWithRange(image, roi.lower_intensity, roi.upper_intensity), lungs, rng)
        return {
            "image": self.spec.preprocessing.normalize_intensity(sample.image, sample.lower, sample.upper)[None],
            "target": self.downsample_targets([lungs, lesions]),
            "weight": self.downsample_targets([lung_weight, lesion_weight]),
            "has_opacity": np.array(has_opacity, np.float32),
            "size_bounds": np.array(size_bounds, np.float32),
        }

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits, target, weight = outputs[0], batch["target"], batch["weight"]
        lung, lesion = (losses.compute_mask_loss(logits[:, k], target[:, k], weight[:, k]) for k in (LUNG, LESION))
        presence = losses.compute_presence_loss(self.pool_opacity_logit(logits, target[:, LUNG]), batch["has_opacity"])
        size = losses.compute_size_constraint_loss(logits[:, LESION], target[:, LUNG], batch["size_bounds"])
        return 1.5 * lung + lesion + 0.25 * presence + 2.5 * size


def remove_uncontrolled_findings(records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
    """Drop the films of other diseases whose source has no healthy film.

    A network recognizes such a source by its appearance. TBX11K makes it mark healthy apices on similar films.
    """
    with_controls = {record.source for record in records if record.label == "normal"}
    return [record for record in records if not record.finding or record.source in with_controls]


def augment_film(sample: augment.ImageWithRange, lungs: FloatArray, rng: Generator | None) -> augment.ImageWithRange:
    """Vary the soft tissue and the acquisition, on ill and healthy films alike. Without `rng` nothing changes."""
    if rng is None:
        return sample
    if rng.random() < BREAST_SHADOW_PROBABILITY:
        sample = xray_synthesis.add_breast_shadows(sample, lungs, rng)
    return augment.augment_acquisition(sample, Modality.XRAY, rng)


def get_rale_size_bounds(rale_range: tuple[int, int]) -> tuple[float, float]:
    """Return bounds on the lesion fraction of both lungs. Each point is a started eighth.

    The healthy films' loss pulls a mask towards the lower bound, so that bound counts its points as nearly filled.
    """
    lowest, highest = rale_range
    return max(lowest - UNFILLED_RALE_POINTS, 0) / MAX_RALE_SCORE, highest / MAX_RALE_SCORE


def _get_supervision(record: DatasetRecord) -> str:
    if record.label == "normal":
        return "healthy"
    if images.load_mask(record, record.lesion_path).any():
        return "mask"
    return "grade" if record.rale_range else "boxes" if record.boxes else "label"


def _get_presence_label(record: DatasetRecord) -> float:
    if record.has_lesion_ground_truth:
        return float(images.load_mask(record, record.lesion_path).any())
    if record.rale_range:
        return float(record.rale_range[1] > 0)
    return 1 if record.boxes or record.label in ETIOLOGIES else UNKNOWN_PRESENCE


def _convert_boxes(record: DatasetRecord) -> tuple[Mask, FloatArray]:
    """Return the ellipse within each box as a lesion mask, and its loss weights. Corners and margins are unknown."""
    shape = images.load_image(record.image_path).shape
    ellipses, weight = np.zeros(shape, bool), np.full(shape, OUTSIDE_BOX_WEIGHT, np.float32)
    for box in images.get_boxes(record):
        box.expand(BOX_MARGIN, Box.from_shape(shape)).crop(weight)[:] = 0
        box.crop(ellipses)[:] |= create_ellipse_mask(box.crop(ellipses).shape, 0.9)
    return ellipses, np.where(ellipses, np.float32(INSIDE_BOX_WEIGHT), weight)
