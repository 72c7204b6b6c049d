"""Running the records of a dataset through the product's pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import EFFUSION, LESIONS, LUNGS, NON_COVID, Modality
from covidapp.core.scan import Scan
from covidapp.core.threads import map_slices
from covidapp.errors import ScanError
from covidapp.evaluation.cases import CaseResult, Reference, compare_with_reference
from covidapp.evaluation.evaluator import is_external_source
from covidapp.models.evaluation_results import Unit
from covidapp.models.manifest import ModelType
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.options import Options
from covidapp.pipeline.run import analyze_scan
from covidapp.pipeline.verdict import ClassificationResult
from train.data import images
from train.data.dataset import DatasetRecord, group_by_scan

# A stack with at most this many slices and no slice spacing is a sample of its study.
MAX_SAMPLED_SLICE_COUNT = 12
MASK_ATTRIBUTES = {LUNGS: "lung_path", LESIONS: "lesion_path", EFFUSION: "effusion_path"}


@dataclass(frozen=True)
class EvaluationCase:
    """One image or volume. `classification` is an out-of-fold result, which replaces the pipeline's own."""

    records: Sequence[DatasetRecord]
    reference: Reference
    classification: ClassificationResult | None = None

    @classmethod
    def from_records(cls, records: Sequence[DatasetRecord]) -> "EvaluationCase":
        first, is_volume = records[0], len(records) > 1
        reference = Reference(
            first.source,
            first.split,
            first.group_id,
            first.modality,
            Unit.from_scan(first.modality, is_volume=is_volume),
            label=first.label if first.modality and any(map(images.has_visible_finding, records)) else "",
            is_chest=first.modality is not None,
            is_sampled=is_volume and len(records) <= MAX_SAMPLED_SLICE_COUNT and not first.slice_mm,
            rale_range=first.rale_range,
            involvement_pct=None if is_volume else first.involvement_pct,
        )
        return cls(records, reference)

    def load_masks(self) -> dict[str, LabelMap]:
        """Return the reference masks that exist, by label map."""
        return {
            name: np.stack([images.load_mask(record, getattr(record, attribute)) for record in self.records])
            for name, attribute in MASK_ATTRIBUTES.items()
            if any(getattr(record, attribute) for record in self.records)
        }


def list_cases(records: Iterable[DatasetRecord]) -> list[EvaluationCase]:
    """Return each image and volume, and the single slices of volumes whose expected result is known."""
    cases = [EvaluationCase.from_records(scan) for scan in group_by_scan(records)]
    return cases + [extracted for case in cases if len(case.records) > 1 for extracted in _extract_slices(case)]


def try_analyze(scan: Scan, weights: ModelRegistry, options: Options = Options()) -> Analysis | None:
    """Return the analysis, or None if the scan is rejected."""
    try:
        return analyze_scan(scan, options, weights)
    except ScanError:
        return None


def run_cases(
    cases: Sequence[EvaluationCase],
    weights: ModelRegistry,
    options: Options = Options(),
    *,
    with_distances: bool = False,
) -> list[CaseResult]:
    """Analyse each case once, on all cores.

    Returns
    -------
    One result per case. It is external if its source trained none of the networks that ran on its modality.
    """
    model_keys: dict[Modality | None, set[str]] = {modality: set() for modality in (None, *Modality)}

    def run_case(case: EvaluationCase) -> CaseResult:
        case_options = replace(options, sampled=case.reference.is_sampled)
        analysis = try_analyze(images.load_scan(case.records), weights, case_options)
        if analysis:
            model_keys[analysis.modality].update(analysis.provenance.used_model_keys)
            analysis = replace(analysis, classification=case.classification or analysis.classification)
        result = compare_with_reference(analysis, case.reference, case.load_masks(), with_distances=with_distances)
        progress_bar.update()
        return replace(result, is_cross_validated=case.classification is not None)

    def is_external(reference: Reference) -> bool:
        entries = [weights.manifest.models[key] for key in model_keys[reference.modality]]
        networks = [entry for entry in entries if entry.spec.model_type is not ModelType.LOBES]
        # The sources of non-chest images are not recorded, so those images are never external.
        return bool(networks) and is_external_source(reference.source, networks)

    with tqdm(total=len(cases), desc="analysing", mininterval=2, leave=False) as progress_bar:
        results = map_slices(run_case, cases)
    return [replace(result, is_external=is_external(result.reference)) for result in results]


def _extract_slices(case: EvaluationCase) -> Iterator[EvaluationCase]:
    """Yield the slices without lung, which should be rejected, and those whose patient's label holds for each slice."""
    for record in case.records:
        reference = replace(case.reference, unit=Unit.SLICE, is_sampled=False, is_chest=None)
        if record.lung_path and not images.load_lung_mask(record).any():
            reference = replace(reference, label="", is_chest=False)
        elif record.label not in ("normal", NON_COVID):
            continue
        yield EvaluationCase([replace(record, lung_path=None, lesion_path=None, effusion_path=None)], reference)
