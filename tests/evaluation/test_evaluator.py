from dataclasses import replace

import numpy as np
import pytest

from covidapp.core.labels import LESIONS, Modality, PredictedLabel
from covidapp.evaluation.cases import CaseResult, Reference, compare_with_reference
from covidapp.evaluation.evaluator import evaluate_cases, is_external_source
from covidapp.evaluation.mask_metrics import Overlap
from covidapp.evaluation.metrics import DEFAULT_METRICS, is_within_rale_band
from covidapp.models.evaluation_results import EvaluationResults, Metric, Unit
from covidapp.models.manifest import Manifest, TrainingMetadata
from covidapp.models.weights import load_weights
from covidapp.render.evidence import describe_classifier_results, describe_segmenter_validation
from covidapp.render.evidence_tables import build_result_tables


def create_case(label, verdict, source="external-site", unit=Unit.SLICE, patient="patient", **fields):
    """A `verdict` of None is a rejection."""
    reference = Reference(source, "test", patient, Modality.CT, unit, label, rale_range=fields.pop("rale_range", None))
    if verdict is None:
        return CaseResult(reference, source == "external-site", **fields)
    p_normal, verdict = 0.9 if verdict == "normal" else 0.1, PredictedLabel(verdict)
    probabilities = {"normal": p_normal, "pneumonia": 0, "covid": 1 - p_normal}
    fields = {"verdict": verdict, "model_verdict": verdict, "probabilities": probabilities} | fields
    return CaseResult(reference, source == "external-site", modality=Modality.CT, **fields)


def evaluate(*cases):
    return evaluate_cases(cases, DEFAULT_METRICS, "default")


def get_pooled(results, metric, **attributes):
    (measurement,) = results.select(metric, is_pooled=True, **attributes)
    return measurement


def test_source_is_external_only_if_it_trained_none_of_the_models():
    entry = load_weights().manifest.models["scout"]
    first, second, unrecorded = (replace(entry, training=TrainingMetadata(sources=names)) for names in ("a", "B", ""))
    assert is_external_source("b", [first])
    assert not is_external_source("b", [first, second])
    assert not is_external_source("b", [first, unrecorded])


def test_external_and_internal_sources_are_never_pooled():
    results = evaluate(create_case("normal", "normal", "internal-site"), create_case("normal", "abnormal"))
    assert get_pooled(results, Metric.HEALTHY_CALLED_NORMAL, is_external=True).value == 0
    assert get_pooled(results, Metric.HEALTHY_CALLED_NORMAL, is_external=False).value == 1


def test_verdict_metrics_match_hand_computed_values():
    results = evaluate(
        *(create_case("covid", verdict) for verdict in ("covid", "pneumonia", "normal", "abnormal")),
        create_case("pneumonia", "covid"),
        create_case("normal", "normal"),
        create_case("normal", None),
        create_case("", "normal"),
    )
    expected = {
        Metric.ILL_CALLED_NORMAL: 1 / 5,
        Metric.HEALTHY_CALLED_NORMAL: 1 / 2,
        Metric.WRONG_TYPE: 2 / 5,
        Metric.COVID_NAMED_COVID: 1 / 4,
        Metric.PNEUMONIA_NAMED_COVID: 1,
        Metric.OTHERS_NAMED_COVID: 1 / 2,
        Metric.ILL_AUC: 8.5 / 10,
        Metric.CHEST_ACCEPTED: 7 / 8,
    }
    assert {metric: get_pooled(results, metric).value for metric in expected} == pytest.approx(expected)


def test_pooled_dice_weights_pixels_and_mean_dice_weights_cases():
    overlaps = (Overlap(90, 90, 90), Overlap(0, 20, 0), Overlap(40, 0, 0))
    results = evaluate(*(create_case("covid", "abnormal", overlaps={LESIONS: overlap}) for overlap in overlaps))
    assert get_pooled(results, Metric.LESION_DICE_POOLED).value == 0.75
    assert get_pooled(results, Metric.LESION_DICE_MEAN).value == 0.5


def test_rejected_case_counts_as_empty_mask():
    case = compare_with_reference(None, create_case("covid", None).reference, {LESIONS: np.ones((1, 4, 4), np.uint8)})
    results = evaluate(case)
    assert get_pooled(results, Metric.LESION_DICE_POOLED).value == 0
    assert get_pooled(results, Metric.LESION_RECALL).value == 0


def test_partial_mask_gets_the_two_path_metrics(covid_slice):
    reference_mask = (covid_slice.lungs > 0) | (covid_slice.lesions > 0)
    fraction = np.count_nonzero(covid_slice.lesions) / reference_mask.sum()
    reference = create_case("covid", None).reference
    results = evaluate(compare_with_reference(covid_slice, reference, {LESIONS: reference_mask}, with_distances=True))
    expected = {
        Metric.PRECISION: 1,
        Metric.RECALL: fraction,
        Metric.LESION_DICE_MEAN: 2 * fraction / (1 + fraction),
        Metric.VOE: 1 - fraction,
        Metric.RVD: fraction - 1,
    }
    assert {metric: get_pooled(results, metric).value for metric in expected} == pytest.approx(expected, abs=1e-3)
    asd, rmsd, msd = (get_pooled(results, metric).value for metric in (Metric.ASD, Metric.RMSD, Metric.MSD))
    assert 0 < asd < rmsd < msd


@pytest.mark.parametrize(
    ("involvement_pct", "rale_range", "expected"),
    [
        (0, (1, 2), False),
        (0.1, (1, 2), True),
        (25, (1, 2), True),
        (25.1, (1, 2), False),
        (12.4, (3, 5), False),
        (12.5, (3, 5), True),
    ],
)
def test_rale_band_bounds(involvement_pct, rale_range, expected):
    assert is_within_rale_band(involvement_pct, rale_range) is expected


def test_rale_band_of_zero_is_not_graded():
    grades = {(0, 0): 90, (1, 2): 10, (3, 5): 20, (6, 8): 30}
    results = evaluate(
        *(create_case("", "abnormal", rale_range=band, involvement_pct=pct) for band, pct in grades.items())
    )
    assert get_pooled(results, Metric.WITHIN_RALE_BAND).value == pytest.approx(2 / 3, abs=1e-4)
    assert get_pooled(results, Metric.GRADE_SPEARMAN).value == 1


def test_flag_error_rates_ignore_verdict_overrides_and_internal_cases():
    flags = frozenset(["one_lung"])
    results = evaluate(
        create_case("normal", "normal", flags=flags),
        replace(create_case("normal", "normal", flags=flags), verdict=PredictedLabel.UNCERTAIN),
        create_case("covid", "normal"),
        create_case("covid", "normal", "internal-site", flags=flags),
    )
    assert get_pooled(results, Metric.FLAGGED_ERROR_RATE, subset="one_lung").value == 0
    assert get_pooled(results, Metric.UNFLAGGED_ERROR_RATE, subset="one_lung").value == 1


def test_flag_dice_separates_flagged_masks_and_ignores_rejected_cases():
    reference = np.ones(4, bool)
    quarter, whole, empty = ({LESIONS: Overlap.from_masks(np.arange(4) < count, reference)} for count in (1, 4, 0))
    results = evaluate(
        create_case("covid", "abnormal", flags=frozenset(["unsure_model"]), overlaps=quarter),
        create_case("covid", "abnormal", overlaps=whole),
        create_case("covid", None, overlaps=empty),
    )
    assert get_pooled(results, Metric.FLAGGED_LESION_DICE, subset="unsure_model").value == 0.4
    assert get_pooled(results, Metric.UNFLAGGED_LESION_DICE, subset="unsure_model").value == 1


def test_cross_validation_marks_verdicts_but_not_masks():
    results = evaluate(create_case("covid", "normal", is_cross_validated=True, overlaps={LESIONS: Overlap(1, 1, 1)}))
    rows = {row[1]: row[2:] for row in build_result_tables(results)["headline"].rows}
    assert rows["Pneumonia called normal"] == ["100%† (1 slice)", "–"]
    assert rows["Lesion Dice, pooled"] == ["1.000 (1 slice)", "–"]


def test_calibration_cases_without_cross_validation_are_marked():
    case = create_case("covid", "normal")
    table = build_result_tables(evaluate(replace(case, reference=replace(case.reference, split="outside"))))["headline"]
    assert table.rows[0][2] == "100%‡ (1 slice)"
    assert "‡ Not cross-validated" in table.note


def test_description_quotes_the_metric_of_its_unit():
    results = evaluate(create_case("covid", "normal"), create_case("covid", "abnormal", "internal-site", Unit.STUDY))
    slice_description, study_description = (
        describe_classifier_results(results, Modality.CT, unit) for unit in (Unit.SLICE, Unit.STUDY)
    )
    assert slice_description.startswith("On external data (external-site)")
    assert "100% of 1 slice with pneumonia" in slice_description
    assert "not external, 0% of 1 study with pneumonia" in study_description
    assert "slice" not in study_description


def test_analysis_of_a_slice_quotes_the_dice_of_slices(covid_slice):
    results = evaluate(
        create_case("covid", "abnormal", overlaps={LESIONS: Overlap(2, 2, 1)}),
        create_case("covid", "abnormal", unit=Unit.STUDY, overlaps={LESIONS: Overlap(2, 2, 2)}),
    )
    provenance = replace(covid_slice.provenance, evaluation_results=results.select_summary(Modality.CT))
    assert describe_segmenter_validation(replace(covid_slice, provenance=provenance)).endswith("0.500 on 1 slice.")


def test_results_round_trip_through_manifest(tmp_path):
    results = evaluate(create_case("covid", "covid", patient="a"), create_case("normal", "normal", patient="b"))
    assert results.confusion_matrices[0].counts == [[1, 0], [0, 1]]
    assert results.reliability_curves[0].observed_frequency == [0, 1]
    Manifest(evaluation_results=results).save(tmp_path / "manifest.json")
    assert Manifest.load(tmp_path / "manifest.json").evaluation_results == results


def test_update_replaces_only_the_metrics_that_were_measured_again():
    results = EvaluationResults()
    results.update(evaluate(create_case("normal", "normal"), create_case("covid", "normal")))
    results.update(evaluate(create_case("normal", "abnormal")))
    assert get_pooled(results, Metric.HEALTHY_CALLED_NORMAL).value == 0
    assert get_pooled(results, Metric.ILL_CALLED_NORMAL).value == 1
