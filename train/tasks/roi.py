"""The base of the tasks whose network sees a region of interest around the lungs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Mask
from covidapp.core.labels import Modality
from covidapp.core.threads import map_slices
from covidapp.models import context
from covidapp.models.preprocessing import Preprocessing, Roi, RoiType
from train.data import images
from train.data.augment import ImageWithRange
from train.data.dataset import DatasetRecord, group_by_scan
from train.tasks.base import Task

# What the U-Nets and their teachers see.
LUNG_BOX = {
    Modality.CT: Preprocessing((288, 224), RoiType.LUNG_BOX, 2, 60, clip_range=(-0.1, 1.2), margin=0.06),
    Modality.XRAY: Preprocessing((256, 256), RoiType.LUNG_BOX, clip_range=(-0.1, 1.0), margin=0.08),
}
# Lung area over slice area, below which a slice of a volume is not also trained on as a single image.
MIN_SINGLE_SLICE_LUNG_FRACTION = 0.04
WATERSHED_PROBABILITY = 0.45


@dataclass
class RoiTask(Task):
    @property
    def modality(self) -> Modality:
        return Modality(self.spec.modality or "")

    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        scans = group_by_scan(records)
        self.rois = {
            record: rois
            for scan, scan_rois in zip(scans, map_slices(self.compute_rois, scans), strict=True)
            for record, rois in zip(scan, scan_rois, strict=True)
        }

    def compute_rois(self, scan: Sequence[DatasetRecord]) -> list[list[Roi]]:
        """Return each slice's ROIs, as in the pipeline: that of its volume, and its own as a single image."""
        preprocessing = self.spec.preprocessing
        volume, lungs = images.load_volume(scan), np.stack([images.load_lung_mask(record) for record in scan])
        shared = [preprocessing.compute_roi(volume, lungs)] if len(scan) > 1 else []
        return [
            shared
            if shared and mask.mean() < MIN_SINGLE_SLICE_LUNG_FRACTION
            else [*shared, preprocessing.compute_roi(image[None], mask[None])]
            for image, mask in zip(volume, lungs, strict=True)
        ]

    def select_roi(self, record: DatasetRecord, rng: Generator | None) -> Roi:
        rois = self.rois[record]
        return rois[rng.integers(len(rois)) if rng else 0]

    def select_input_lungs(self, record: DatasetRecord, rng: Generator | None) -> Mask:
        """Return the lungs that the network is given. A published network gets the U-Net's or the watershed's."""
        if record.watershed_path and self.modality is Modality.CT and rng and rng.random() < WATERSHED_PROBABILITY:
            lungs = images.load_mask(record, record.watershed_path) > 0
            if lungs.any():
                return lungs
        return images.load_lung_mask(record)

    def create_teacher_input(self, sample: ImageWithRange) -> dict[str, FloatArray]:
        """Return the sample's `teacher_image` entry, or nothing if the run has no teacher."""
        if not self.is_distilled:
            return {}
        image = LUNG_BOX[self.modality].normalize_intensity(sample.image, sample.lower, sample.upper)
        return {
            "teacher_image": context.stack_context_channels(image, []) if self.modality is Modality.CT else image[None]
        }
