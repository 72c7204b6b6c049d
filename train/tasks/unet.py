"""What the tasks of the CT and the X-ray U-Net share."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from covidapp.core.arrays import FloatArray, Mask
from covidapp.core.resample import resize_image
from covidapp.models.preprocessing import Roi
from covidapp.models.unet import MIN_LESION_FRACTION
from train.data.augment import AffineTransform
from train.data.dataset import DatasetRecord
from train.networks.default import CtUNet, UNet
from train.networks.encoders import Backbone
from train.networks.teacher import TEACHER_BACKBONES, TeacherUNet
from train.tasks import losses
from train.tasks.base import Batch, Outputs
from train.tasks.roi import RoiTask

# Indices of the output channels.
LUNG, LESION, CONSOLIDATION, EFFUSION = range(4)
MODEL_LABELLED_WEIGHT = 0.5
UNKNOWN_PRESENCE = -1.0
UNCONSTRAINED = (0.0, 1.0)


@dataclass
class UNetTask(RoiTask):
    """Samples have `target` and `weight` maps for each class, `has_opacity` and `size_bounds`."""

    backbone: Backbone = Backbone.EFFICIENTNET

    @property
    def is_teacher(self) -> bool:
        return self.backbone in TEACHER_BACKBONES

    def build_network(self, *, pretrained: bool) -> nn.Module:
        class_count = len(self.spec.classes)
        if self.is_teacher:
            return TeacherUNet(self.channel_count, class_count, self.backbone, pretrained=pretrained)
        if class_count > EFFUSION:
            return CtUNet(self.channel_count, self.backbone, pretrained=pretrained)
        return UNet(class_count, self.backbone, pretrained=pretrained)

    def accepts_record(self, record: DatasetRecord) -> bool:
        has_lungs = record.lung_path and not record.is_lung_model_labelled
        has_lesions = record.lesion_path and record.has_lesion_ground_truth
        # A class label alone still says whether there is a lesion.
        is_supervised = has_lungs or has_lesions or record.effusion_path or record.label
        return record.modality is self.spec.modality and bool(is_supervised)

    def create_transform(self, roi: Roi, rng: Generator | None) -> AffineTransform:
        size = self.spec.preprocessing.size
        return AffineTransform.from_box(roi.box, size, rng, max_shrink=0.07, max_expand=0.1, max_degrees=20)

    def downsample_targets(self, maps: list[FloatArray]) -> FloatArray:
        """Stack maps of the input's size at the size of the logits."""
        width, height = self.spec.preprocessing.size
        resized = [resize_image(values.astype(np.float32, copy=False), (width // 2, height // 2)) for values in maps]
        return np.stack(resized).clip(0, 1)

    def pool_opacity_logit(self, logits: Tensor, lungs: Tensor) -> Tensor:
        return losses.pool_opacity_logit(logits[:, LESION], lungs, MIN_LESION_FRACTION[self.modality])

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        logits, lungs = outputs[0], teacher_logits[:, LUNG].sigmoid()
        lung, lesion = (losses.compute_soft_mask_loss(logits[:, k], teacher_logits[:, k]) for k in (LUNG, LESION))
        presence = losses.compute_presence_loss(
            self.pool_opacity_logit(logits, lungs), self.pool_opacity_logit(teacher_logits, lungs).sigmoid()
        )
        return lung + lesion + 0.1 * presence

    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits, target, is_annotated = outputs[0], batch["target"], batch["weight"] >= 1
        dice_terms = [
            losses.count_dice_terms(logits[:, k], target[:, k], is_annotated[:, k])
            for k in range(logits.shape[1])
            if k != CONSOLIDATION
        ]
        is_positive = self.pool_opacity_logit(logits, target[:, LUNG]) > 0
        return torch.cat([*dice_terms, losses.count_recall_terms(is_positive, batch["has_opacity"], 2)])


def compute_lung_weight(record: DatasetRecord, lungs: Mask, lesions: FloatArray) -> FloatArray:
    """Return the loss weight of a lung mask.

    A model-labelled mask counts little at its edge, and also further out if it may have omitted consolidated lung.
    """
    if not record.is_lung_model_labelled:
        return np.ones_like(lesions)
    mask = lungs.astype(np.uint8)
    kernel_size, edge_weight = (5, 0.1) if record.has_lesion_ground_truth else (31, 0.03)
    dilated = cv2.dilate(mask, np.ones((kernel_size, kernel_size), np.uint8))
    is_edge = dilated > cv2.erode(mask, np.ones((5, 5), np.uint8))
    lesion_weight = lesions if record.has_lesion_ground_truth else lesions * MODEL_LABELLED_WEIGHT
    return np.maximum(np.where(is_edge, np.float32(edge_weight), np.float32(MODEL_LABELLED_WEIGHT)), lesion_weight)
