"""What the tasks of the shipped classifiers share. Each learns from partial labels, on every source."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from covidapp.core.arrays import FloatArray
from covidapp.core.box import Box
from covidapp.core.labels import CLASSES, ETIOLOGIES, NON_COVID
from covidapp.core.resample import Size, get_image_size, resize_image
from covidapp.models.preprocessing import Roi, RoiType
from covidapp.models.unet import MIN_LESION_FRACTION
from train.data import augment, images
from train.data.dataset import DatasetRecord
from train.networks.default import MapClassifier
from train.networks.encoders import Backbone
from train.networks.papers import build_paper_network
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample
from train.tasks.roi import LUNG_BOX, RoiTask
from train.tasks.unet import LESION, LUNG

LABEL_SMOOTHING = 0.06
DISTILLATION_TEMPERATURE = 2.0
# Lesion targets are pooled from this size to that of a published network's auxiliary map.
LESION_TARGET_SIZE = (64, 64)
AUXILIARY_LOSS_WEIGHT = 2.0
# A cell of the auxiliary map is fully positive from this lesion fraction, so that small lesions count.
POSITIVE_CELL_FRACTION = 0.2


class RenderedSample(NamedTuple):
    """An augmented image, its soft masks, and those of `CLASSES` that it may show."""

    image: augment.ImageWithRange
    lungs: FloatArray
    allowed_classes: set[str]
    lesions: FloatArray | None = None


@dataclass
class ClassifierTask(RoiTask):
    """Without a `backbone`, the network is the published one that the spec names.

    `zoom` upsamples the input within the network.
    """

    backbone: Backbone | None = None
    zoom: float = 1.0
    metric_name = "mean recall of the classes, and of pneumonia of either type"

    @property
    def needs_lungs(self) -> bool:
        return True

    @property
    def needs_watershed(self) -> bool:
        return self.backbone is None

    @property
    def augmentation_size(self) -> Size:
        """Samples are augmented at no less than the teacher's resolution, and then resized."""
        size, teacher_size = self.spec.preprocessing.size, LUNG_BOX[self.modality].size
        return size if size[0] >= 0.75 * teacher_size[0] else teacher_size

    def build_network(self, *, pretrained: bool) -> nn.Module:
        if self.backbone is None:
            return build_paper_network(self.spec)
        return MapClassifier(len(self.spec.classes), self.backbone, pretrained=pretrained, zoom=self.zoom)

    def compute_rois(self, scan: Sequence[DatasetRecord]) -> list[list[Roi]]:
        """A classifier sees each slice alone, as in the pipeline."""
        return [[self._compute_roi(record)] for record in scan]

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        preprocessing, roi = self.spec.preprocessing, self.select_roi(record, rng)
        transform = augment.AffineTransform.from_box(
            roi.box, self.augmentation_size, rng, max_shrink=0.05, max_expand=0.05, max_degrees=12
        )
        sample, lungs, allowed, lesions = self.render_sample(record, roi, transform, rng)
        lungs = resize_image(_perturb_mask_edge(lungs, rng) if rng else lungs, preprocessing.size)
        visible_mask = lungs if preprocessing.region is RoiType.LUNGS_ONLY else None
        image = preprocessing.normalize_intensity(
            resize_image(sample.image, preprocessing.size), sample.lower, sample.upper, visible_mask
        )
        if allowed - {"covid"}:
            allowed = allowed | {NON_COVID}
        is_allowed = np.array([name in allowed for name in self.spec.classes], np.float32)
        targets = {"is_allowed": is_allowed}
        if lesions is not None:
            targets["lesions"] = resize_image(lesions, LESION_TARGET_SIZE)
        return {"image": image[None], **targets, **self.create_teacher_input(sample)}

    @abstractmethod
    def render_sample(
        self, record: DatasetRecord, roi: Roi, transform: augment.AffineTransform, rng: Generator | None
    ) -> RenderedSample: ...

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return the negative log likelihood of the allowed classes, smoothed towards the excluded ones."""
        log_probabilities, is_allowed = outputs[0].log_softmax(1), batch["is_allowed"]
        allowed = (log_probabilities + is_allowed.log()).logsumexp(1, keepdim=True)
        smoothed = allowed.where(is_allowed > 0, log_probabilities)
        loss = -(1 - LABEL_SMOOTHING) * allowed.mean() - LABEL_SMOOTHING * smoothed.mean()
        return loss + self._compute_auxiliary_loss(outputs, batch["lesions"]) if "lesions" in batch else loss

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        """A U-Net teaches whether the image shows an opacity. Only the labels teach its type."""
        if self.spec.classes != CLASSES:
            return super().compute_distillation_loss(outputs, teacher_logits, batch)
        lungs, min_fraction = teacher_logits[:, LUNG].sigmoid(), MIN_LESION_FRACTION[self.modality]
        target = losses.pool_opacity_logit(teacher_logits[:, LESION], lungs, min_fraction) / DISTILLATION_TEMPERATURE
        opacity_logit = outputs[0][:, 1:].logsumexp(1) - outputs[0][:, 0]
        loss = functional.binary_cross_entropy_with_logits(opacity_logit, target.sigmoid())
        return loss + self._compute_auxiliary_loss(outputs, teacher_logits[:, LESION].sigmoid() * lungs)

    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        predicted, is_allowed = outputs[0].argmax(1), batch["is_allowed"]
        label = is_allowed.argmax(1).where(is_allowed.sum(1) == 1, losses.IGNORE_INDEX)
        is_ill = is_allowed[:, 0] == 0
        sensitivity = torch.stack([(is_ill & (predicted > 0)).sum(), is_ill.sum()])[None]
        return torch.cat([losses.count_recall_terms(predicted, label, is_allowed.shape[1]), sensitivity])

    def _compute_auxiliary_loss(self, outputs: Outputs, lesions: Tensor) -> Tensor | float:
        """A published network has no pretrained encoder, and converges far faster with lesion maps than without."""
        if self.backbone is not None or len(outputs) == 1:
            return 0.0
        logits = outputs[1][:, 0]
        fractions = functional.adaptive_avg_pool2d(lesions, (logits.shape[1], logits.shape[2]))
        target = (fractions / POSITIVE_CELL_FRACTION).clamp(max=1)
        return AUXILIARY_LOSS_WEIGHT * losses.compute_mask_loss(logits, target, torch.ones_like(target))

    def _compute_roi(self, record: DatasetRecord) -> Roi:
        preprocessing, image = self.spec.preprocessing, images.load_image(record.image_path)[None]
        if record.watershed_path and not preprocessing.needs_lungs:
            return preprocessing.compute_roi(
                image, None, Box.from_mask(images.load_mask(record, record.watershed_path))
            )
        return preprocessing.compute_roi(image, images.load_lung_mask(record)[None])


def get_label_classes(label: str) -> set[str]:
    """Return the classes that a patient's label allows."""
    return {"normal", "pneumonia"} if label == NON_COVID else {label} if label else {"normal", *ETIOLOGIES}


def _perturb_mask_edge(mask: FloatArray, rng: Generator) -> FloatArray:
    """Move the edge of a soft mask at random, since its style differs between sources."""
    blurred = cv2.GaussianBlur(mask, (0, 0), rng.uniform(1, 3))
    offset = rng.normal(0, 0.12) + 0.1 * augment.generate_smooth_noise(get_image_size(mask), 6, rng)
    return np.clip(0.5 + 4 * (blurred - 0.5 - np.clip(offset, -0.35, 0.35)), 0, 1).astype(np.float32)
