"""Scoring pairs of masks as a whole and label by label, and the table of those scores with their means."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.core.sampling import subsample_evenly
from covidapp.errors import ScanError
from covidapp.evaluation.bootstrap import estimate_patient_mean
from covidapp.evaluation.cases import compute_involvement_pct
from covidapp.evaluation.mask_metrics import METRIC_NAMES, MaskScores, Overlap, compute_dice, score_masks
from covidapp.evaluation.surface_distance import find_bounding_box
from covidapp.export.table import CsvRow, escape_path_cell
from covidapp.readers.mask import (
    ASSUMED_ORIENTATION_MESSAGE,
    MAX_LABELS,
    LabelVolume,
    is_orientation_assumed,
    read_label_volume,
    resample_to_common_grid,
)
from covidapp.validation.mask_pairs import MaskPair

ALL_LABELS = "all"
COLUMNS = ("name", *(item.name for item in fields(MaskScores)), "message", "row", "mask", "label", "patients")
# References without a name for their label map are lungs if their median Dice with the predicted lungs reaches this.
MIN_LUNG_DICE, MAX_PROBED_PAIRS = 0.75, 7
_DISTANCE_METRICS = ("asd", "rmsd", "msd")


class ScoredPair(NamedTuple):
    """`scores` are by label. `label_counts` are the numbers of labels in the prediction and in the reference."""

    pair: MaskPair
    scores: dict[str, MaskScores]
    label_counts: tuple[int, int] = (0, 0)
    error_message: str = ""
    overlap: Overlap | None = None
    note: str = ""

    @property
    def map_key(self) -> str:
        """The label map's name in the report, also if it is unknown."""
        return self.pair.map_name or "masks"

    @property
    def is_identical(self) -> bool:
        """Whether the masks are equal and not empty."""
        return any(self.label_counts) and self.scores[ALL_LABELS].dice == 1


def build_rows(scored_pairs: Sequence[ScoredPair]) -> list[CsvRow]:
    """Return the rows of each pair, followed by the means over patients if there are several pairs."""
    # Rows by label are omitted where either side never has more than one label.
    max_label_counts: dict[str, tuple[int, ...]] = defaultdict(lambda: (0, 0))
    for pair, _, label_counts, *_ in scored_pairs:
        max_label_counts[pair.map_name] = tuple(map(max, max_label_counts[pair.map_name], label_counts))
    rows: list[CsvRow] = []
    groups = defaultdict(list)
    for pair, scores_by_label, _, error_message, _, note in scored_pairs:
        pair_cells = {"name": escape_path_cell(pair.name), "row": "pair", "mask": pair.map_name}
        if not scores_by_label:
            rows.append(pair_cells | {"label": ALL_LABELS, "message": error_message})
        for label, scores in scores_by_label.items():
            if label == ALL_LABELS or min(max_label_counts[pair.map_name]) > 1:
                rows.append(pair_cells | {"label": label, "message": error_message or note or None} | asdict(scores))
                groups[pair.map_name, label].append((pair.patient, scores))
    if len(scored_pairs) > 1:
        for (name, label), group in groups.items():
            rows += [row | {"mask": name, "label": label} for row in _build_mean_rows(group)]
    return rows


def score_pair(pair: MaskPair) -> ScoredPair:
    """Score the whole masks and each label. A pair that cannot be read gets an `error_message` instead.

    A rejected case is scored as an empty prediction, and keeps its `error_message`.
    """
    is_rejected = pair.case is not None and not pair.case.is_accepted
    if pair.reference is None or (pair.error_message and not is_rejected):
        return ScoredPair(pair, {}, error_message=pair.error_message)
    try:
        volumes = _read_label_volumes(pair.predicted, pair.reference, (pair.map_name,) * 2)
        predicted, reference, spacing = resample_to_common_grid(*volumes)
    except ScanError as error:
        return ScoredPair(pair, {}, error_message=str(error))
    is_assumed = len(reference) > 1 and is_orientation_assumed(*(volume.geometry for volume in volumes))
    note = ASSUMED_ORIENTATION_MESSAGE if is_assumed else ""
    box = find_bounding_box(np.maximum(predicted, reference))
    predicted, reference = np.ascontiguousarray(predicted[box]), np.ascontiguousarray(reference[box])
    overlap = Overlap.from_masks(predicted, reference)
    if is_rejected and not overlap.reference_count:
        return ScoredPair(pair, {}, error_message=pair.error_message)
    label_values = [_find_labels(predicted), _find_labels(reference)]
    scores = {ALL_LABELS: score_masks(predicted, reference, spacing)}
    labels = sorted(label_values[0] | label_values[1])
    if len(labels) > MAX_LABELS:
        return ScoredPair(pair, scores, (0, 0), pair.error_message, overlap, note)
    if len(labels) == 1:
        scores[str(labels[0])] = scores[ALL_LABELS]
    else:
        scores |= {str(label): score_masks(predicted == label, reference == label, spacing) for label in labels}
    return ScoredPair(pair, scores, (len(label_values[0]), len(label_values[1])), pair.error_message, overlap, note)


def read_mask_pair(
    predicted: Path | None, reference: Path, map_names: tuple[str, str] = ("", "")
) -> tuple[LabelMap, LabelMap, tuple[float, ...] | None]:
    """Return both masks on one grid, and its spacing. Without `predicted`, that mask is empty. Raises `ScanError`.

    `map_names` are the label maps to read from the two files, or "" where that is unknown.
    """
    return resample_to_common_grid(*_read_label_volumes(predicted, reference, map_names))


def _read_label_volumes(
    predicted: Path | None, reference: Path, map_names: tuple[str, str]
) -> tuple[LabelVolume, LabelVolume]:
    reference_labels = read_label_volume(reference, map_names[1] or None)
    if predicted is None:
        return reference_labels._replace(native=np.zeros_like(reference_labels.native)), reference_labels
    return read_label_volume(predicted, map_names[0] or None), reference_labels


def measure_involvement(lesions: Path, lungs: Path) -> float | None:
    """Return the involvement that two mask files give, or None if they do not share a grid."""
    try:
        return compute_involvement_pct(*read_mask_pair(lesions, lungs, (LESIONS, LUNGS))[:2])
    except ScanError:
        return None


def infer_reference_map(pairs: Sequence[MaskPair]) -> str:
    """Return whether the references of `pairs`, which were paired as lesions, show `LUNGS` or `LESIONS`."""
    probed_pairs = subsample_evenly([pair for pair in pairs if not pair.error_message], MAX_PROBED_PAIRS)

    def compute_median_dice(predicted_paths: Iterable[Path | None]) -> float:
        values = []
        for path, pair in zip(predicted_paths, probed_pairs, strict=True):
            if path and pair.reference:
                with suppress(ScanError):
                    values.append(compute_dice(*read_mask_pair(path, pair.reference)[:2]))
        return median(values or [0])

    lung_dice = compute_median_dice(pair.predicted_lungs for pair in probed_pairs)
    is_lungs = lung_dice >= MIN_LUNG_DICE and lung_dice >= compute_median_dice(pair.predicted for pair in probed_pairs)
    return LUNGS if is_lungs else LESIONS


def _find_labels(mask: LabelMap) -> set[int]:
    counts = cv2.calcHist([mask.reshape(len(mask), -1)], [0], None, [256], [0, 256])
    return set(np.flatnonzero(counts).tolist()) - {0}


def _build_mean_rows(group: Sequence[tuple[str, MaskScores]]) -> Iterator[CsvRow]:
    """Distances are averaged only if all have the same unit."""
    units = {scores.distance_unit for _, scores in group}
    estimates = {}
    for metric in (name.lower() for name in METRIC_NAMES):
        samples = [
            (getattr(scores, metric), patient) for patient, scores in group if getattr(scores, metric) is not None
        ]
        if samples and (metric not in _DISTANCE_METRICS or len(units) == 1):
            estimates[metric] = estimate_patient_mean(*zip(*samples, strict=True))
    group_cells = {
        "patients": len({patient for patient, _ in group}),
        "distance_unit": units.pop() if len(units) == 1 else "",
    }
    for row, attribute in (("mean", "value"), ("low", "low"), ("high", "high")):
        name = row if row == "mean" else f"95% interval, {row}"
        yield (
            {"name": name, "row": row}
            | group_cells
            | {metric: getattr(estimate, attribute) for metric, estimate in estimates.items()}
        )
