"""Converting stored results and scored masks to the `CaseResult` that the evaluator takes."""

from collections.abc import Sequence
from dataclasses import replace

from covidapp.core.labels import LESIONS, LUNGS, Modality, PredictedLabel
from covidapp.errors import DataError
from covidapp.evaluation.cases import Band, CaseResult, Reference
from covidapp.models.evaluation_results import Unit
from covidapp.validation import mask_scores
from covidapp.validation.grades import get_predicted_grades
from covidapp.validation.mask_scores import ALL_LABELS, ScoredPair
from covidapp.validation.scored_cases import ScoredCase


def build_case_result(case: ScoredCase, grades: dict[str, Band]) -> CaseResult:
    """Convert a row of results.csv, with its reference `grades`. Raises `DataError` for an invalid cell."""
    try:
        modality = Modality(case.row["modality"]) if case.is_accepted else None
        verdict = PredictedLabel(case.row["verdict"]) if case.is_accepted else None
    except ValueError as error:
        raise DataError(f"In results.csv, the case {case.row['case']} has an invalid cell: {error}.") from None
    unit = Unit.from_scan(modality, is_volume=(case.get_number("slices") or 0) > 1)
    return CaseResult(
        Reference("", "", case.patient, modality, unit, case.ground_truth, grades=grades),
        modality=modality,
        verdict=verdict,
        probabilities=case.probabilities,
        involvement_pct=case.get_number("involvement_pct") or 0.0,
        grades=get_predicted_grades(case),
    )


def add_mask_scores(result: CaseResult, scored_pairs: Sequence[ScoredPair]) -> CaseResult:
    """Return `result` with the overlaps and scores of its masks, and with the involvement of its reference lesions."""
    pairs = {scored.map_key: scored for scored in scored_pairs if scored.overlap}
    result = replace(
        result,
        overlaps={name: scored.overlap for name, scored in pairs.items() if scored.overlap},
        mask_scores={name: scored.scores[ALL_LABELS] for name, scored in pairs.items()},
    )
    if LESIONS in pairs and (pair := pairs[LESIONS].pair).reference and pair.predicted_lungs:
        lungs = (pairs[LUNGS].pair.reference if LUNGS in pairs else None) or pair.predicted_lungs
        result = replace(result, reference_involvement_pct=mask_scores.measure_involvement(pair.reference, lungs))
    return result
