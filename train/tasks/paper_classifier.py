"""The published classifiers under their papers' own protocols."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor, nn

from covidapp.core.arrays import FloatArray
from covidapp.core.box import Box
from covidapp.models.preprocessing import Roi, RoiType
from train.data import augment, images
from train.data.dataset import DatasetRecord
from train.networks.papers import build_paper_network
from train.tasks import losses
from train.tasks.base import Batch, Outputs, Sample
from train.tasks.roi import RoiTask
from train.tasks.sampling import compute_balanced_weights


@dataclass
class PaperClassifierTask(RoiTask):
    """A paper's network and augmentation, on the sources that have all its classes."""

    max_degrees: float = 15
    metric_name = "balanced accuracy"

    @property
    def needs_watershed(self) -> bool:
        return self.spec.preprocessing.region is RoiType.WATERSHED_XRAY

    def build_network(self, *, pretrained: bool) -> nn.Module:
        return build_paper_network(self.spec)

    def accepts_record(self, record: DatasetRecord) -> bool:
        return record.modality is self.spec.modality and record.label in self.spec.classes

    def select_records(self, records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
        accepted = super().select_records(records)
        complete_sources = set.intersection(
            *({record.source for record in accepted if record.label == label} for label in self.spec.classes)
        )
        return [record for record in accepted if record.source in complete_sources] or accepted

    def compute_rois(self, scan: Sequence[DatasetRecord]) -> list[list[Roi]]:
        def compute_roi(record: DatasetRecord) -> Roi:
            crop = Box.from_mask(images.load_mask(record, record.watershed_path)) if self.needs_watershed else None
            return self.spec.preprocessing.compute_roi(images.load_image(record.image_path)[None], None, crop)

        return [[compute_roi(record)] for record in scan]

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        return compute_balanced_weights(records, lambda record: record.label)

    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        preprocessing = self.spec.preprocessing
        image = preprocessing.apply(images.load_image(record.image_path), self.select_roi(record, rng))
        if rng:
            transform = augment.AffineTransform.from_box(
                Box.from_shape(image.shape),
                preprocessing.size,
                rng,
                max_shrink=0.05,
                max_expand=0.05,
                max_degrees=self.max_degrees,
            )
            image = np.asarray(transform.warp_image(image), image.dtype)
        return {"image": image[None], "label": np.array(self.spec.classes.index(record.label))}

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return losses.compute_class_loss(outputs[0], batch["label"])

    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        return losses.count_recall_terms(outputs[0].argmax(1), batch["label"], len(self.spec.classes))
