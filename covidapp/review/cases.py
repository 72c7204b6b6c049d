"""Reopening a stored case as an `Analysis`, from its masks and result.json. No segmenter or classifier runs."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import (
    CLASSES,
    FINDING_MAPS,
    LESIONS,
    LUNGS,
    REGION_MAPS,
    Label,
    LabelMaps,
    LabelSets,
    Lesion,
    Lung,
    PredictedLabel,
)
from covidapp.core.scan import Scan
from covidapp.errors import ScanError, WeightsError
from covidapp.export.masks import get_mask_path
from covidapp.export.record import read_record
from covidapp.export.record_types import Record
from covidapp.export.results_directory import list_added_masks
from covidapp.models.evaluation_results import EvaluationResults
from covidapp.models.unet import SegmentationUncertainty
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.options import Options
from covidapp.pipeline.prepare import rotate_masks
from covidapp.pipeline.run import apply_corrections, restore_analysis
from covidapp.pipeline.user_masks import TYPED_LESIONS, UserMaskAgreement, merge_user_masks, read_user_masks
from covidapp.pipeline.verdict import ClassificationResult
from covidapp.readers.mask import read_aligned_labels
from covidapp.version import VERSION

# Within a case's directory: its masks and result.json from before the first decision.
ORIGINAL_DIRECTORY_NAME = "original"
_LABEL_TYPES: dict[str, type[Label]] = {LUNGS: Lung, LESIONS: Lesion, **REGION_MAPS, **FINDING_MAPS}


class OpenedCase(NamedTuple):
    """`original` has the masks that `analyze` wrote, and `current` the stored corrections. They may be one object."""

    original: Analysis
    current: Analysis


def get_original_directory(case_directory: Path) -> Path:
    """Return the directory with the masks and the result.json that `analyze` wrote for a case."""
    directory = case_directory / ORIGINAL_DIRECTORY_NAME
    return directory if directory.is_dir() else case_directory


def open_stored_case(case_directory: Path, scan: Scan, weights: ModelRegistry) -> OpenedCase:
    """Rebuild the analysis in `case_directory`. Mask files that the user added there count as corrections.

    Raises
    ------
    ScanError
        If a mask file is missing or invalid.
    WeightsError
        If this version analysed the case with other `weights`.
    """
    original = _restore_stored_analysis(get_original_directory(case_directory), scan, weights)
    rotation_count, masks = -original.prepared.orientation.rotation_count, original.canonical_masks
    if (case_directory / ORIGINAL_DIRECTORY_NAME).is_dir():
        masks = rotate_masks(read_stored_masks(case_directory, scan), rotation_count)
    if added_paths := find_added_corrections(case_directory):
        user_masks = read_user_masks(scan, added_paths).to_canonical(original.prepared)
        masks, _, _ = merge_user_masks(
            user_masks,
            masks,
            original.label_sets,
            original.canonical_scan,
            original.prepared,
        )
    return OpenedCase(original, replace_masks(original, masks, weights))


def find_added_corrections(case_directory: Path) -> dict[str, Path]:
    """Return the files of lungs and of lesions that the user added to a case. Two of one map raise a `ScanError`."""
    paths: dict[str, Path] = {}
    for mask in list_added_masks(case_directory):
        if mask.map_name in (LUNGS, LESIONS) and paths.setdefault(mask.map_name, mask.path) != mask.path:
            raise ScanError(f"The case's directory has several added masks of the {mask.map_name}. Keep only one.")
    return paths


def replace_masks(analysis: Analysis, masks: LabelMaps, weights: ModelRegistry) -> Analysis:
    """Return `analysis` with those of the canonical `masks` that differ from its own. Lobes follow the lungs."""
    changes = {name: find_changed_slices(analysis.canonical_masks, {name: mask}) for name, mask in masks.items()}
    corrected_masks = {name: masks[name] for name, indices in changes.items() if indices}
    if not corrected_masks:
        return analysis
    return apply_corrections(analysis, corrected_masks, set().union(*changes.values()), weights)


def find_changed_slices(first: LabelMaps, second: LabelMaps) -> set[int]:
    """Return the slices in which a map of both differs. `REGION_MAPS` follow the lungs, and are ignored."""
    return {
        index
        for name in (first.keys() & second.keys()) - REGION_MAPS.keys()
        for index in range(len(first[name]))
        if not np.array_equal(first[name][index], second[name][index])
    }


def read_stored_masks(directory: Path, scan: Scan) -> dict[str, LabelMap]:
    """Read the masks that the result.json in `directory` lists, aligned with `scan`, or raise `ScanError`."""
    masks = {}
    for name in read_record(directory)["legend"]:
        try:
            masks[name] = np.ascontiguousarray(read_aligned_labels(scan, get_mask_path(scan, directory / name)))
        except ScanError as error:
            raise ScanError(f"The stored mask of the {name} cannot be used. {error}") from error
        if masks[name].max() > max(_LABEL_TYPES[name]):
            raise ScanError(f"The stored mask of the {name} has values above {max(_LABEL_TYPES[name])}.")
    return masks


def _restore_stored_analysis(directory: Path, scan: Scan, weights: ModelRegistry) -> Analysis:
    record, models = read_record(directory), weights.manifest.models
    has_same_weights = all(key in models and models[key].sha256 == sha256 for key, sha256 in record["weights"].items())
    if not has_same_weights and record["version"] == VERSION:
        raise WeightsError("This case was analysed with other weights. Pass those with --weights.")
    probabilities = zip(CLASSES, (record["p_normal"], record["p_pneumonia"], record["p_covid"]), strict=True)
    uncertainty, agreement = record["uncertainty"], record["mask_agreement"]
    analysis = restore_analysis(
        scan,
        read_stored_masks(directory, scan),
        _get_label_sets(record),
        Options(**record["options"]),
        weights,
        list(agreement["map_names"]) if agreement else [],
        classification=ClassificationResult(
            PredictedLabel(record["classifier_verdict"]),
            {name: probability for name, probability in probabilities if probability is not None},
        ),
        uncertainty=SegmentationUncertainty(**uncertainty) if uncertainty else None,
        user_mask_agreement=UserMaskAgreement(**agreement) if agreement else None,
        edited_slices=tuple(record["edited_slices"]),
    )
    provenance = replace(
        analysis.provenance,
        checksums=dict(record["weights"]),
        weights_id=record["weights_id"],
        version=record["version"],
    )
    if not has_same_weights:
        # The weights of an earlier release are not at hand, so nothing is stated about their training or accuracy.
        provenance = replace(
            provenance,
            used_model_keys=tuple(key for key in provenance.used_model_keys if key in record["weights"]),
            fine_tuned_model_keys=(),
            training_sources=(),
            evaluation_results=EvaluationResults(),
        )
    edited_slices = tuple(sorted(find_edited_slices(analysis, record)))
    if (provenance, edited_slices) == (analysis.provenance, analysis.edited_slices):
        return analysis
    return replace(analysis, provenance=provenance, edited_slices=edited_slices)


def _get_label_sets(record: Record) -> LabelSets:
    label_sets = {name: tuple(_LABEL_TYPES[name]) for name in record["legend"]}
    has_types = record["measurements"]["both"]["ground_glass_pct"] is not None
    return label_sets | {LESIONS: TYPED_LESIONS if has_types else (Lesion.OPACITY,)}


def find_edited_slices(analysis: Analysis, record: Record) -> set[int]:
    """Return the record's edited slices, and those whose pixel counts differ, as after a mask file was overwritten."""
    measured, stored = analysis.measurements, record["measurements"]
    differs = np.not_equal(measured.lung_pixels, stored["lung_pixels"])
    differs |= np.not_equal(measured.lesion_pixels, stored["lesion_pixels"])
    return {*record["edited_slices"], *np.flatnonzero(differs.any(axis=1)).tolist()}
