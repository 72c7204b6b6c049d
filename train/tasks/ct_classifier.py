"""The task of the CT classifiers. A label is the patient's, so each slice's masks decide what it can teach."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from covidapp.core.arrays import FloatArray
from covidapp.core.labels import ETIOLOGIES, NON_COVID
from covidapp.models.preprocessing import Roi
from train.data import augment, images, slabs
from train.data.dataset import DatasetRecord, find_sources_with_both_types
from train.tasks.classifier import ClassifierTask, RenderedSample, get_label_classes
from train.tasks.sampling import compute_balanced_weights, normalize_group_weights

# Lung area over slice area. The pipeline does not classify the apex and the base of a volume.
MIN_LUNG_FRACTION = 0.04
# By what a slice shows; "" is a slice of an ill patient that may be clear. A third of the clear ones get lesions.
SAMPLE_WEIGHTS = {"normal": 2.6, "pneumonia": 0.8, "covid": 1.4, NON_COVID: 0.45, "": 0.2}


@dataclass
class CtClassifierTask(ClassifierTask):
    """With `types_from_all_sources`, sources that have only one type of disease also teach the type."""

    types_from_all_sources: bool = False

    def accepts_record(self, record: DatasetRecord) -> bool:
        if record.modality is not self.spec.modality or not record.label:
            return False
        return not (record.scan and record.lung_path) or images.load_lung_mask(record).mean() > MIN_LUNG_FRACTION

    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        super().prepare_records(records)
        self._lesion_patches = slabs.collect_lesion_patches(self.rois)
        self._typed_sources = find_sources_with_both_types(records)
        self._slice_labels = {record: _get_slice_label(record) for record in records}

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        weights = compute_balanced_weights(records, lambda record: (self._slice_labels[record], record.source), 0.55)
        weights *= compute_balanced_weights(records, lambda record: record.group_id, 0.2)
        return normalize_group_weights(weights, [self._slice_labels[record] for record in records], SAMPLE_WEIGHTS)

    def render_sample(
        self, record: DatasetRecord, roi: Roi, transform: augment.AffineTransform, rng: Generator | None
    ) -> RenderedSample:
        slab, allowed = slabs.load_slab([record], roi, transform, rng), self._get_allowed_classes(record)
        if rng:
            slabs.add_mild_findings(slab, record, self._lesion_patches, rng)
        if allowed == {"normal"} and slab.synthetic_mask.any():
            allowed = set(ETIOLOGIES)
        (sample,) = slabs.render_slab(slab, roi, rng, min_window_top=0.55)
        return RenderedSample(sample, transform.warp_mask(self.select_input_lungs(record, rng)), allowed, slab.lesions)

    def _get_allowed_classes(self, record: DatasetRecord) -> set[str]:
        slice_label = self._slice_labels[record]
        if slice_label == "normal":
            return {"normal"}
        is_typed = self.types_from_all_sources or record.source in self._typed_sources
        types = get_label_classes(record.label) - {"normal"} if is_typed else set(ETIOLOGIES)
        return types if slice_label in ETIOLOGIES else types | {"normal"}


def _get_slice_label(record: DatasetRecord) -> str:
    """Return what the slice shows, or "" if that is uncertain."""
    is_empty = record.lesion_path is not None and not images.load_mask(record, record.lesion_path).any()
    if record.involvement_pct == 0 or (is_empty and (record.has_lesion_ground_truth or record.label == NON_COVID)):
        return "normal"
    return record.label if record.label == NON_COVID or images.has_visible_finding(record) else ""
