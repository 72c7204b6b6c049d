"""The tasks of the two-path CNN: densely on whole slices, or patch by patch as in the paper."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from covidapp.core.arrays import FloatArray, Mask
from covidapp.errors import OptionError
from covidapp.models.two_path import GLOBAL_PATCH_SIZE, STRIDE, InputChannels, pad_for_lattice
from train.data import augment, images, slabs
from train.data.dataset import DatasetRecord
from train.networks.two_path import LOCAL_PATCH, DenseTwoPathNet, TwoPathNet
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample
from train.tasks.roi import RoiTask
from train.tasks.sampling import compute_ct_segmentation_weights
from train.tasks.unet import LESION, LUNG

PATCHES_PER_SLICE = 16


@dataclass
class TwoPathTask(RoiTask):
    """Dense training, which only the paper's 25/60 pair of patch sizes allows.

    `enabled_channels` switches the inputs for the paper's ablation. `uses_all_sources` adds slices without a lesion
    mask, synthetic findings, and the watershed's lungs.
    """

    enabled_channels: tuple[bool, ...] = (True, True, True)
    uses_all_sources: bool = False
    metric_name = "lesion Dice"
    channel_count = 3
    is_quantized = True

    @property
    def needs_watershed(self) -> bool:
        return self.uses_all_sources

    def build_network(self, *, pretrained: bool) -> nn.Module:
        return DenseTwoPathNet(enabled_channels=self.enabled_channels)

    def list_stage_prefixes(self, stage_index: int) -> list[str]:
        """A stage is one convolution of each path, with its ReLU."""
        return [f"{path}.{2 * stage_index}." for path in ("local_path", "global_path")]

    def accepts_record(self, record: DatasetRecord) -> bool:
        if record.modality is not self.spec.modality:
            return False
        has_mask = record.lesion_path is not None and record.has_lesion_ground_truth
        is_extra = self.uses_all_sources and record.split == "train" and bool(record.label)
        return has_mask or is_extra

    def select_records(self, records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
        accepted = super().select_records(records)
        return [record for record in accepted if not record.lung_path or images.load_lung_mask(record).any()]

    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        super().prepare_records(records)
        self._lesion_patches = slabs.collect_lesion_patches(self.rois) if self.uses_all_sources else []

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        return compute_ct_segmentation_weights(records, is_distilled=self.is_distilled)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        channels, lungs, lesions, teacher_input = self.load_slice(record, rng)
        lattice = np.s_[STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]
        height, width = (length - STRIDE + GLOBAL_PATCH_SIZE for length in lungs.shape)
        # A model-labelled mask misses small lesions, so it counts only where no teacher replaces it.
        weight = 1.0 if record.has_lesion_ground_truth else 0.0 if self.is_distilled else 0.3
        return {
            "image": pad_for_lattice(channels)[:, :height, :width],
            "target": lesions[lattice],
            "lungs": lungs[lattice].astype(np.float32),
            "weight": lungs[lattice] * np.float32(weight),
            **teacher_input,
        }

    def load_slice(self, record: DatasetRecord, rng: Generator | None) -> tuple[FloatArray, Mask, FloatArray, Sample]:
        """Return the input channels, the lungs, the soft lesion mask and the teacher's input."""
        preprocessing, roi = self.spec.preprocessing, self.select_roi(record, rng)
        transform = augment.AffineTransform.from_box(
            roi.box, preprocessing.size, rng, max_shrink=0.06, max_expand=0.1, max_degrees=20
        )
        slab = slabs.load_slab([record], roi, transform, rng)
        if rng and self.uses_all_sources:
            slabs.add_mild_findings(slab, record, self._lesion_patches, rng)
        (sample,) = slabs.render_slab(slab, roi, rng if rng and rng.random() < 0.75 else None, min_window_top=0.85)
        lungs = transform.warp_mask(self.select_input_lungs(record, rng)) > 0.5
        # LDN codes and cluster indices are categorical, so they are computed after all interpolation.
        channels = InputChannels.from_image(
            preprocessing.normalize_intensity(sample.image, sample.lower, sample.upper), lungs
        ).to_array()
        return channels, lungs, slab.lesions, self.create_teacher_input(sample)

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return losses.compute_mask_loss(_get_lesion_logits(outputs), batch["target"], batch["weight"])

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        # The watershed's lungs include airways and bowel gas, in which nothing is a lesion.
        target = functional.avg_pool2d(torch.minimum(teacher_logits[:, LESION], teacher_logits[:, LUNG]), STRIDE // 2)
        # The U-Nets' Dice term for each image would make so weak a student mark a third of the lesions' area.
        return losses.compute_mask_loss(_get_lesion_logits(outputs), target.sigmoid(), batch["lungs"])

    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        return losses.count_dice_terms(_get_lesion_logits(outputs), batch["target"], batch["weight"])


@dataclass
class PatchTask(TwoPathTask):
    local_size: int = LOCAL_PATCH
    global_size: int = GLOBAL_PATCH_SIZE

    def build_network(self, *, pretrained: bool) -> nn.Module:
        return TwoPathNet(self.local_size, self.global_size, self.enabled_channels)

    def create_dummy_input(self) -> Tensor:
        return torch.zeros(1, self.channel_count, self.global_size, self.global_size)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        channels, lungs, lesions, _ = self.load_slice(record, rng)
        if rng and rng.random() < 0.25:
            top, left = rng.integers(0, lungs.shape)
            channels[:, top : top + rng.integers(4, 16), left : left + rng.integers(4, 16)] = 0
        size, padding = self.global_size, self.global_size // 2
        padded = np.pad(channels, ((0, 0), (padding, padding), (padding, padding)))
        candidates = np.argwhere(lungs if lungs.any() else np.ones_like(lungs))
        # Validation uses the same pixels in every epoch.
        centers = (rng or np.random.default_rng(record.slice_index)).choice(candidates, PATCHES_PER_SLICE)
        rows, columns = centers.T
        return {
            "image": np.concatenate([padded[:, y : y + size, x : x + size] for y, x in centers], axis=1),
            "target": (lesions[rows, columns] > 0.5).astype(np.float32),
            "weight": lungs[rows, columns].astype(np.float32),
        }

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return losses.compute_class_loss(outputs[0], batch["target"].long())

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        return RoiTask.compute_distillation_loss(self, outputs, teacher_logits, batch)

    def prepare_export(self, network: nn.Module, record: DatasetRecord) -> tuple[nn.Module, FloatArray]:
        if (self.local_size, self.global_size) != (LOCAL_PATCH, GLOBAL_PATCH_SIZE):
            raise OptionError("Only the 25/60 pair of patch sizes has a dense form, so no other can be exported.")
        dense_network = DenseTwoPathNet()
        dense_network.load_state_dict(network.state_dict())
        return dense_network, TwoPathTask.load_sample(self, record, None)["image"]


def _get_lesion_logits(outputs: Outputs) -> Tensor:
    return outputs[0][:, 1] - outputs[0][:, 0]
