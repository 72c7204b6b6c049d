"""The cases that a calibration is fitted on: the `val` and `outside` splits, which trained no network."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from covidapp.core.arrays import MaskLike
from covidapp.core.labels import ETIOLOGIES, LESIONS, LUNGS, Modality
from covidapp.core.sampling import subsample_evenly
from covidapp.core.threads import map_slices
from covidapp.errors import ScanError
from covidapp.models.classifier import Classifier
from covidapp.models.input_classifier import INPUT_CLASSIFIER_NAME, InputClassifier
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.classify import extract_features
from covidapp.pipeline.prepare import prepare_scan
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.pipeline.verdict import CalibrationFeatures
from train.data import images
from train.data.dataset import DatasetRecord, group_by_scan

CALIBRATION_SPLITS = ("val", "outside")
# For each source and label of `val`. More images would take longer, and not change a fit of so few coefficients.
MAX_VALIDATION_IMAGES = 120


@dataclass(frozen=True)
class CalibrationSample:
    """One image or one volume. `record` is its first record."""

    record: DatasetRecord
    features: CalibrationFeatures
    is_volume: bool = False

    @property
    def is_external(self) -> bool:
        return self.record.split == "outside"

    @property
    def has_annotated_opacity(self) -> bool:
        """Whether an opacity is known: from an image's annotation, or from a volume's label of pneumonia."""
        record = self.record
        if self.is_volume:
            return record.label in ETIOLOGIES
        is_annotated = record.lesion_path or record.boxes or record.rale_range or record.involvement_pct
        return record.label != "normal" and bool(is_annotated)


def collect_samples(
    records: Sequence[DatasetRecord], weights: ModelRegistry, model: Classifier, lungs: str, segmenter: str | None
) -> list[CalibrationSample]:
    """Run the pipeline's segmenters and `model` on each labelled image that may show its class, and on each volume.

    `lungs` and `segmenter` name the methods. Without a segmenter, the features are the classifier's alone.
    """
    modality = Modality(model.spec.modality or "")
    labelled = [
        record
        for record in records
        if record.modality is modality and record.label and record.split in CALIBRATION_SPLITS
    ]
    groups = defaultdict(list)
    for record in filter(images.has_visible_finding, labelled):
        groups[record.split, record.source, record.label].append(record)
    scans = [
        [record]
        for (split, _, _), group in groups.items()
        for record in (subsample_evenly(group, MAX_VALIDATION_IMAGES) if split == "val" else group)
    ]
    scans += [scan for scan in group_by_scan(labelled) if len(scan) > 1]
    input_classifier = weights.get_model(InputClassifier, INPUT_CLASSIFIER_NAME)

    def analyze_scan(scan: list[DatasetRecord]) -> CalibrationSample | None:
        try:
            # Without a modality, a volume's slices that have no lung are rejected.
            prepared = prepare_scan(images.load_scan(scan), input_classifier, None if scan[0].scan else modality)
        except ScanError:
            return None
        runner = SegmentationRunner(prepared, weights)
        if prepared.modality is not modality or not (lung_mask := runner.segment_lungs(lungs)).mask.any():
            return None
        masks: dict[str, MaskLike] = {LUNGS: lung_mask.mask}
        if segmenter:
            masks[LESIONS] = runner.segment_findings(segmenter, lung_mask)[LESIONS]
        features = extract_features(model, prepared.images, masks, runner.get_opacity_logit(segmenter))
        return CalibrationSample(scan[0], features, len(scan) > 1)

    return [sample for sample in map_slices(analyze_scan, scans) if sample]
