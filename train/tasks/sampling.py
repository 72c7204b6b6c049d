"""How often each training record is drawn."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import TypeVar

import numpy as np

from covidapp.core.arrays import FloatArray
from covidapp.core.labels import NON_COVID
from train.data import images
from train.data.dataset import DatasetRecord

Group = TypeVar("Group", bound=Hashable)


class CtSupervision(Enum):
    """What a CT record's annotations provide."""

    VOLUME_LESION_MASK = auto()
    SLICE_LESION_MASK = auto()
    VOLUME_WITHOUT_PNEUMONIA = auto()
    INVOLVEMENT_ESTIMATE = auto()
    HEALTHY = auto()
    PATIENT_LABEL = auto()


# The fraction of the samples without a teacher, and with one, which labels every image.
CT_SAMPLE_FRACTIONS = {
    CtSupervision.VOLUME_LESION_MASK: (0.29, 0.21),
    CtSupervision.SLICE_LESION_MASK: (0.08, 0.05),
    CtSupervision.VOLUME_WITHOUT_PNEUMONIA: (0.23, 0.22),
    CtSupervision.INVOLVEMENT_ESTIMATE: (0.2, 0.22),
    CtSupervision.HEALTHY: (0.14, 0.13),
    CtSupervision.PATIENT_LABEL: (0.06, 0.17),
}


def compute_balanced_weights(
    records: Sequence[DatasetRecord], key: Callable[[DatasetRecord], Hashable], power: float = 1.0
) -> FloatArray:
    """Weight each record by the size of its `key` group to the `-power`: 1 equalizes the groups, 0 changes nothing."""
    counts = Counter(map(key, records))
    return np.array([counts[key(record)] ** -power for record in records])


def normalize_group_weights(weights: FloatArray, groups: Sequence[Group], totals: Mapping[Group, float]) -> FloatArray:
    """Scale the weights so that those of each group sum to its entry in `totals`."""
    scaled = weights.copy()
    for group in set(groups):
        is_member = np.array([candidate == group for candidate in groups])
        scaled[is_member] *= totals[group] / max(weights[is_member].sum(), 1e-12)
    return scaled


def get_ct_supervision(record: DatasetRecord) -> CtSupervision:
    if record.involvement_pct is not None:
        return CtSupervision.INVOLVEMENT_ESTIMATE
    if record.label == "normal":
        return CtSupervision.HEALTHY
    if record.has_lesion_ground_truth:
        return CtSupervision.VOLUME_LESION_MASK if record.scan else CtSupervision.SLICE_LESION_MASK
    if record.scan and record.label == NON_COVID:
        return CtSupervision.VOLUME_WITHOUT_PNEUMONIA
    return CtSupervision.PATIENT_LABEL


def compute_ct_segmentation_weights(records: Sequence[DatasetRecord], *, is_distilled: bool) -> FloatArray:
    """Partly equalize sources and patients, and favor slices with lung and with a finding."""
    weights = compute_balanced_weights(records, lambda record: record.source, 0.6)
    weights *= compute_balanced_weights(records, lambda record: record.group_id, 0.3)
    for index, record in enumerate(records):
        has_finding = any(images.load_mask(record, path).any() for path in (record.lesion_path, record.effusion_path))
        weights[index] *= (1 if has_finding else 0.7) * (1 if images.load_lung_mask(record).any() else 0.6)
    totals = {supervision: fractions[is_distilled] for supervision, fractions in CT_SAMPLE_FRACTIONS.items()}
    return normalize_group_weights(weights, list(map(get_ct_supervision, records)), totals)
