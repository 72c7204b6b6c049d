"""The task of the input classifier, whose recipe is `scout`: modality, orientation, polarity and coarse lungs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from covidapp.core.arrays import FloatArray, Image
from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.core.morphology import create_ellipse_mask
from covidapp.core.resample import resize_image
from covidapp.core.threads import map_slices
from train.data import augment, images, negatives
from train.data.augment import AffineTransform
from train.data.dataset import DatasetRecord, group_by_scan
from train.networks.default import InputClassifierNet
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample, Task
from train.tasks.losses import IGNORE_INDEX
from train.tasks.sampling import compute_balanced_weights, normalize_group_weights

OTHER = "other"
# Lung area over slice area. Between the two values a slice counts neither as a chest nor as a negative.
MAX_NEGATIVE_LUNG_FRACTION, MIN_POSITIVE_LUNG_FRACTION = 0.001, 0.012
AUGMENTATION_SIZE = (176, 176)
SAMPLE_FRACTIONS = {Modality.CT: 0.42, Modality.XRAY: 0.26, None: 0.32}


@dataclass
class InputClassifierTask(Task):
    metric_name = "mean of each modality's recall and lung Dice"

    @property
    def needs_lungs(self) -> bool:
        return True

    def build_network(self, *, pretrained: bool) -> nn.Module:
        return InputClassifierNet(pretrained=pretrained)

    def accepts_record(self, record: DatasetRecord) -> bool:
        return True

    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        # This fills the image cache before the data loader's workers are forked.
        map_slices(images.load_lung_mask, records)
        training = [record for record in records if record.split == "train"]
        self._volumes = [scan for scan in group_by_scan(training) if len(scan) > 30]
        self._radiographs = [record for record in training if record.modality is Modality.XRAY and record.lung_path]

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        weights = compute_balanced_weights(records, lambda record: record.modality and record.source, power=0.8)
        return normalize_group_weights(weights, [record.modality for record in records], SAMPLE_FRACTIONS)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        is_chest, image = record.modality is not None, images.load_image(record.image_path)
        if rng and not is_chest and rng.random() < 0.45:
            image = negatives.generate_negative(rng, self._volumes, self._radiographs)
        lungs = (images.load_lung_mask(record) if is_chest else np.zeros_like(image)).astype(np.float32)
        modality_index = self._get_modality_index(record, float(lungs.mean()))
        rotation_count = is_inverted = 0
        if rng:
            image, lungs = _augment_framing(image, lungs, rng, is_chest=is_chest)
            rotation_count = int(rng.integers(1, 4)) if rng.random() < 0.2 else 0
            is_inverted = int(rng.random() < 0.12)
            image = np.ascontiguousarray(np.rot90(255 - image if is_inverted else image, rotation_count))
        preprocessing = self.spec.preprocessing
        roi = preprocessing.compute_roi(image[None])
        target = resize_image(roi.box.crop(lungs), (preprocessing.size[0] // 2, preprocessing.size[1] // 2))
        has_target = is_chest and record.lung_path is not None and not rotation_count and not is_inverted
        return {
            "image": preprocessing.apply(image, roi)[None],
            "lungs": target,
            "weight": np.full_like(target, has_target),
            "modality": np.array(modality_index),
            # A chest study's abdominal slices are included, so that they do not outvote its middle on orientation.
            "rotation_count": np.array(rotation_count if is_chest else IGNORE_INDEX),
            "is_inverted": np.array(is_inverted if is_chest else IGNORE_INDEX),
        }

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        masks, modality, rotation, polarity = outputs
        return (
            losses.compute_mask_loss(masks[:, 0], batch["lungs"], batch["weight"])
            + 0.5 * losses.compute_class_loss(modality, batch["modality"], 0.02)
            + 0.2 * losses.compute_class_loss(rotation, batch["rotation_count"])
            + 0.2 * losses.compute_class_loss(polarity, batch["is_inverted"])
        )

    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        recall = losses.count_recall_terms(outputs[1].argmax(1), batch["modality"], len(self.spec.classes))
        return torch.cat([recall, losses.count_dice_terms(outputs[0][:, 0], batch["lungs"], batch["weight"])])

    def _get_modality_index(self, record: DatasetRecord, lung_fraction: float) -> int:
        if record.modality is None or (record.lung_path and record.scan and lung_fraction < MAX_NEGATIVE_LUNG_FRACTION):
            return self.spec.classes.index(OTHER)
        if record.scan and lung_fraction < MIN_POSITIVE_LUNG_FRACTION:
            return IGNORE_INDEX
        return self.spec.classes.index(record.modality)


def _augment_framing(image: Image, lungs: FloatArray, rng: Generator, *, is_chest: bool) -> tuple[Image, FloatArray]:
    """Crop, pad and export an image and its lung mask in another way."""
    box, choice = Box.from_shape(image.shape), rng.random()
    if lungs.mean() > 0.08 and choice < 0.25:
        box, max_shrink, max_expand, max_degrees = Box.from_mask(lungs > 0.5), 0.02, 0.2, 12
    elif choice > 0.75:
        max_shrink, max_expand, max_degrees = 0, 0.45, 12
    else:
        max_shrink, max_expand, max_degrees = 0.06 if is_chest else 0.18, 0.08, 20
    transform = AffineTransform.from_box(
        box, AUGMENTATION_SIZE, rng, max_shrink=max_shrink, max_expand=max_expand, max_degrees=max_degrees
    )
    lower, upper = np.percentile(image[::4, ::4], [5, 92]).tolist()
    sample = augment.ImageWithRange(
        augment.augment_resolution(transform.warp_image(image), rng, min_scale=0.5), lower, upper
    )
    if rng.random() < 0.4:
        sample = augment.add_quantum_noise(sample, rng, max_sigma=0.06)
    if rng.random() < 0.7:
        sample = augment.augment_window(sample, rng, min_top=0.7, max_log_gamma=0.6)
    pixels = sample.image
    if rng.random() < 0.2:
        # A min-max export of a CT has its padding far below air, and its bones far above soft tissue.
        pixels = augment.convert_to_uint8(pixels * rng.uniform(0.25, 0.6) + rng.uniform(0, 100))
    is_inside = transform.warp_mask(np.ones(image.shape, bool)) > 0.5
    if rng.random() < 0.15:
        is_inside &= create_ellipse_mask(is_inside.shape, rng.uniform(1, 1.2))
    if rng.random() < 0.8:
        pixels = np.where(is_inside, pixels, np.uint8(rng.choice([0, 0, 0, 255, 128])))
    return augment.augment_export(pixels, rng), transform.warp_mask(lungs) * is_inside
