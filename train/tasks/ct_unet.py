"""The task of the CT U-Net: lungs, lesions, their type and pleural effusion, from a slice and its neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from covidapp.core.arrays import FloatArray
from covidapp.core.morphology import dilate_mask, open_mask
from covidapp.models import context
from covidapp.models.preprocessing import Roi
from train.data import ct_synthesis, images, slabs
from train.data.ct_synthesis import Slab
from train.data.dataset import DatasetRecord, estimate_slice_spacing_mm, group_by_scan
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample
from train.tasks.sampling import CtSupervision, compute_ct_segmentation_weights, get_ct_supervision
from train.tasks.unet import (
    CONSOLIDATION,
    EFFUSION,
    LESION,
    LUNG,
    UNCONSTRAINED,
    UNKNOWN_PRESENCE,
    UNetTask,
    compute_lung_weight,
)

# Visual estimates of involvement exceed the lesions' area, most of all for small lesions. The area is bounded by
# these multiples of the estimate, with the tolerance subtracted from the lower bound.
MIN_AREA_RATIO, MAX_AREA_RATIO, AREA_TOLERANCE = 0.72, 0.92, 0.025
EFFUSION_POS_WEIGHT = 6.0
SINGLE_SLICE_PROBABILITY = 0.5
MAX_THIN_SLICE_MM = 3.5
# Loss weights of a model-labelled lesion mask, inside and outside it. The labelling model misses small lesions.
MODEL_LESION_WEIGHT, MODEL_BACKGROUND_WEIGHT = 0.35, 0.04


@dataclass
class CtUNetTask(UNetTask):
    metric_name = "mean of lung, lesion and effusion Dice, sensitivity and specificity"
    channel_count = context.CHANNEL_COUNT

    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        super().prepare_records(records)
        self._scans: dict[DatasetRecord, tuple[list[DatasetRecord], int, float]] = {}
        for scan in group_by_scan(records):
            spacing_mm = estimate_slice_spacing_mm(
                scan, sum(bool(images.load_lung_mask(record).any()) for record in scan)
            )
            self._scans |= {record: (scan, index, spacing_mm) for index, record in enumerate(scan)}
        self._lesion_patches = slabs.collect_lesion_patches(self.rois)
        self._copy_paste_sources = [
            record
            for record in records
            if record.split == "train"
            and record.has_lesion_ground_truth
            and (images.load_mask(record, record.lesion_path) > 0).mean() > 0.004
        ]

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        return compute_ct_segmentation_weights(records, is_distilled=self.is_distilled)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        roi = self.select_roi(record, rng)
        slab = self._load_slab(record, roi, rng, is_single=bool(rng and rng.random() < SINGLE_SLICE_PROBABILITY))
        weights = _compute_loss_weights(record, slab)
        if rng:
            self._add_synthetic_findings(slab, record, rng)
        center, *neighbors = (
            self.spec.preprocessing.normalize_intensity(sample.image, sample.lower, sample.upper)
            for sample in slabs.render_slab(slab, roi, rng)
        )
        has_type = slab.ground_glass + slab.consolidation
        targets = [slab.lungs[0], slab.lesions, slab.consolidation / np.maximum(has_type, 1e-3), slab.effusion]
        lung_weight, lesion_weight, effusion_weight = (np.maximum(weight, slab.synthetic_mask) for weight in weights)
        has_exact_mask = record.has_lesion_ground_truth or (record.scan and slab.synthetic_mask.any())
        return {
            "image": context.stack_context_channels(center, neighbors),
            "target": self.downsample_targets(targets),
            "weight": self.downsample_targets([lung_weight, lesion_weight, has_type, effusion_weight]),
            "has_opacity": np.array(_get_presence_label(record, slab), np.float32),
            "has_exact_mask": np.array(bool(has_exact_mask and slab.lesions.any()), np.float32),
            "size_bounds": np.array(_get_size_bounds(record), np.float32),
        }

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits, target, weight = outputs[0], batch["target"], batch["weight"]
        lung, lesion = (losses.compute_mask_loss(logits[:, k], target[:, k], weight[:, k]) for k in (LUNG, LESION))
        image_dice = losses.compute_image_dice_loss(logits[:, LESION], target[:, LESION], weight[:, LESION])
        image_dice = (image_dice * batch["has_exact_mask"]).sum() / batch["has_exact_mask"].sum().clamp(min=1)
        effusion = losses.compute_mask_loss(
            logits[:, EFFUSION], target[:, EFFUSION], weight[:, EFFUSION], pos_weight=EFFUSION_POS_WEIGHT
        )
        lesion_type = _compute_type_loss(logits, target[:, CONSOLIDATION], weight[:, CONSOLIDATION])
        presence = losses.compute_presence_loss(self.pool_opacity_logit(logits, target[:, LUNG]), batch["has_opacity"])
        size = losses.compute_size_constraint_loss(logits[:, LESION], target[:, LUNG], batch["size_bounds"])
        return 1.5 * lung + lesion + 0.8 * image_dice + 0.5 * effusion + 0.2 * lesion_type + 0.08 * presence + size

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        logits, probabilities = outputs[0], teacher_logits.sigmoid()
        effusion = losses.compute_soft_mask_loss(logits[:, EFFUSION], teacher_logits[:, EFFUSION])
        lesion_type = _compute_type_loss(logits, probabilities[:, CONSOLIDATION], probabilities[:, LESION])
        return super().compute_distillation_loss(outputs, teacher_logits, batch) + 0.5 * effusion + 0.2 * lesion_type

    def _load_slab(self, record: DatasetRecord, roi: Roi, rng: Generator | None, *, is_single: bool) -> Slab:
        scan, index, spacing_mm = self._scans[record]
        distance_mm = self.spec.preprocessing.context_mm * (rng.uniform(0.5, 1.9) if rng else 1)
        neighbors = (
            [] if is_single else context.find_adjacent_slices(index, np.full(len(scan), spacing_mm), distance_mm)
        )
        return slabs.load_slab([scan[k] for k in (index, *neighbors)], roi, self.create_transform(roi, rng), rng)

    def _add_synthetic_findings(self, slab: Slab, record: DatasetRecord, rng: Generator) -> None:
        def is_drawn(probability: float, min_lung_fraction: float) -> bool:
            return bool(rng.random() < probability and (slab.lungs[0] > 0.5).mean() > min_lung_fraction)

        is_clear = slabs.is_clear(slab, record)
        if len(slab.density) > 1 and self._scans[record][2] < MAX_THIN_SLICE_MM and is_drawn(0.2, 0):
            ct_synthesis.thicken_slice(slab, rng)
        if get_ct_supervision(record) is CtSupervision.PATIENT_LABEL or record.involvement_pct:
            # The true lesions are unknown, and an added one would invalidate the size bounds.
            if is_drawn(0.06, slabs.MIN_LUNG_FRACTION):
                ct_synthesis.add_shallow_breath(slab, rng)
            return
        if is_drawn(0.1, 0.1):
            ct_synthesis.add_organ(slab, rng)
        if is_clear and self._copy_paste_sources and is_drawn(0.1, 0.08):
            source = self._copy_paste_sources[rng.integers(len(self._copy_paste_sources))]
            source_slab = self._load_slab(source, self.select_roi(source, rng), rng, is_single=len(slab.density) == 1)
            if len(source_slab.density) == len(slab.density):
                ct_synthesis.paste_slab_lesions(slab, source_slab)
        elif is_drawn(0.05, 0.1):
            ct_synthesis.add_opacity(slab, rng)
        slabs.add_mild_findings(slab, record, self._lesion_patches, rng)
        if not slab.effusion.any() and is_drawn(0.2 if is_clear else 0.1, 0.02):
            ct_synthesis.add_airless_lobe(slab, rng)
        elif not slab.effusion.any() and is_drawn(0.14 if is_clear else 0.08, 0.1):
            ct_synthesis.add_effusion(slab, rng)
        if slab.lungs[0].mean() < 0.12 and rng.random() < 0.35:
            ct_synthesis.add_bowel_gas(slab, rng)


def _compute_loss_weights(record: DatasetRecord, slab: Slab) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the per-pixel loss weights of the lung, lesion and effusion masks."""
    lungs, ones = slab.lungs[0] > 0.5, np.ones_like(slab.lesions)
    if record.has_lesion_ground_truth:
        lesion = ones
    elif get_ct_supervision(record) is CtSupervision.VOLUME_WITHOUT_PNEUMONIA:
        lesion = 0.8 - 0.5 * slab.lesions
    else:
        background = np.where(lungs, np.float32(MODEL_BACKGROUND_WEIGHT), np.float32(MODEL_LESION_WEIGHT))
        lesion = np.maximum(background, MODEL_LESION_WEIGHT * slab.lesions)
    lung = compute_lung_weight(record, lungs, slab.lesions)
    is_solid = open_mask(slab.density[0] > 0.8, 7)
    if record.is_lung_model_labelled and not record.has_lesion_ground_truth:
        # The labelling model may have missed a tumor, or a consolidated lobe opposite the other lung.
        may_be_missed = is_solid & dilate_mask(lungs | lungs[:, ::-1], 15) & (slab.lesions < 0.5)
        lung, lesion = lung * np.where(may_be_missed, np.float32(0.05), 1), lesion * ~may_be_missed
    if record.effusion_path or record.label == "normal":
        return np.maximum(lung, slab.effusion), np.maximum(lesion, slab.effusion), ones
    if record.label == "covid" or record.has_lesion_ground_truth or not record.is_lung_model_labelled:
        # Effusions are rare in COVID-19, and in the studies that have lung masks.
        return lung, lesion, np.where(lungs, np.float32(0.9), np.float32(0.3))
    # In other disease, solid tissue near the lung may be fluid, whatever its model label.
    is_not_fluid = ~(is_solid & dilate_mask(lungs, 45))
    return lung * is_not_fluid, lesion * is_not_fluid, np.float32(0.3) * is_not_fluid


def _get_presence_label(record: DatasetRecord, slab: Slab) -> float:
    if record.involvement_pct:
        return 1
    certain_area = (slab.lesions if record.has_lesion_ground_truth else slab.lesions * slab.synthetic_mask).sum()
    if certain_area > 30:
        return 1
    return 0 if slabs.is_clear(slab, record) else UNKNOWN_PRESENCE


def _get_size_bounds(record: DatasetRecord) -> tuple[float, float]:
    if not record.involvement_pct:
        return UNCONSTRAINED
    estimate = record.involvement_pct / 100
    return max(MIN_AREA_RATIO * estimate - AREA_TOLERANCE, 0), MAX_AREA_RATIO * estimate


def _compute_type_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    total = functional.binary_cross_entropy_with_logits(logits[:, CONSOLIDATION], target, weight, reduction="sum")
    return total / (weight.sum() + 500)
