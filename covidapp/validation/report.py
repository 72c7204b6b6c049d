"""The content of the validation report of one method."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from covidapp.core.text import join_words
from covidapp.evaluation.estimators import has_reference
from covidapp.evaluation.targets import COVID_TARGET
from covidapp.export.record_types import Record
from covidapp.models.evaluation_results import CALIBRATION_SPLIT
from covidapp.models.weights import ModelRegistry
from covidapp.validation import methods_paragraph, plots, tables, worst_cases
from covidapp.validation.document import Document, write_document
from covidapp.validation.endpoints import AGREEMENT, CLASSIFICATION, SEGMENTATION, list_targets
from covidapp.validation.plots import Panel, Plot
from covidapp.validation.study import ALL_CASES, BY_PATIENT, Validation
from covidapp.validation.tables import Table

ROC_NOTE = "A dot marks the operating point of the verdict, with uncertain counted as negative."


def write_report(validation: Validation, directory: Path, weights: ModelRegistry) -> None:
    """Write report.html with its tables and figures. `weights` are cited if their checksums match the results'."""
    records = methods_paragraph.read_records(validation)
    sections: dict[str, list[Table | Plot]] = {
        "Cohort": list_cohort_tables(validation),
        "Classification": list(_list_classification_items(validation)),
        "Segmentation": list(_list_segmentation_items(validation)),
        "Agreement": list(_list_agreement_items(validation)),
        "Subgroups": [tables.build_subgroup_table(validation)],
    }
    methods = [
        f"{methods_paragraph.describe_cohort(validation)} {methods_paragraph.describe_software(records, weights)}",
        methods_paragraph.describe_statistics(validation),
    ]
    data_tables = {
        "metrics": validation.list_metric_rows(),
        "cases": validation.list_case_rows(),
        "masks": validation.list_mask_rows(),
    }
    notes = list(list_notes(validation, records, weights))
    references = methods_paragraph.list_references(validation, records)
    write_document(Document("Validation report", notes, sections, methods, references, data_tables), directory)


def list_cohort_tables(validation: Validation) -> list[Table | Plot]:
    characteristics = [tables.build_characteristics_table(validation.cases)] if validation.cases else []
    return [tables.build_flow_table(validation), *characteristics]


def list_notes(validation: Validation, records: Sequence[Record], weights: ModelRegistry) -> Iterator[str]:
    """Yield what limits the metrics: unused inputs, training data among the cases, and untestable conditions."""
    yield from validation.warnings
    yield from validation.list_mask_errors()
    yield from validation.notes
    models = methods_paragraph.find_used_models(records, weights) or []
    training_sources = {source.casefold() for model in models for source in model.training.sources}
    calibration_sources = {
        source.casefold()
        for measurement in (weights.manifest.evaluation_results.measurements if models else [])
        if measurement.splits == (CALIBRATION_SPLIT,)
        for source in measurement.sources
    }
    cohort_sources = {case.cells.get("source", "").casefold() for case in validation.cases}
    for verb, sources in (("trained", training_sources), ("calibrated", calibration_sources - training_sources)):
        if names := sorted(sources & cohort_sources):
            yield f"The models were {verb} on data from {join_words(names)}, so those cases are not external."
    cases = validation.case_results
    if any(map(COVID_TARGET.is_positive, cases)) and COVID_TARGET.is_confounded(cases):
        yield (
            "All cases without COVID-19 are normal, so this cohort cannot show whether COVID-19 is told from other "
            "pneumonia. The report has no AUC or predictive values for COVID-19."
        )


def _list_classification_items(validation: Validation) -> Iterator[Table | Plot]:
    cohort, targets = validation.cohorts[ALL_CASES], list_targets(validation.case_results)
    yield tables.build_metric_table(
        "classification",
        "Diagnostic accuracy by case",
        "Any pneumonia is detected by the verdicts abnormal, COVID-19 and other pneumonia, and COVID-19 only by the "
        "verdict COVID-19. Predictive values depend on this cohort's prevalence.",
        validation.select_results(CLASSIFICATION),
    )
    yield tables.build_metric_table(
        "classification-by-patient",
        "Diagnostic accuracy by patient",
        "The cases that share a patient and a reference class count as one, which is positive if any of them is.",
        validation.select_results(CLASSIFICATION, BY_PATIENT),
    )
    yield tables.build_verdict_table(cohort.cases)
    curves = {
        title: validation.cohorts[name]
        for name, title in ((ALL_CASES, "By case"), (BY_PATIENT, "By patient"))
        if name in validation.cohorts
    }
    yield Plot("roc", "ROC curves", ROC_NOTE, list(plots.list_roc_panels(targets, curves)), 3)
    yield Plot(
        "calibration",
        "Calibration by case",
        "The classes are weighted to the prevalence that the probabilities assume. Numbers count "
        "the cases in each bin.",
        list(plots.list_calibration_panels(targets, cohort)),
        3,
    )


def _list_segmentation_items(validation: Validation) -> Iterator[Table | Plot]:
    cases = validation.case_results
    yield tables.build_metric_table(
        "segmentation",
        "Segmentation accuracy",
        "Values by case are of the cases with a non-empty reference. Precision and distances also need a non-empty "
        "prediction. masks.csv has each case and each label.",
        validation.select_results(SEGMENTATION),
    )
    names = list(dict.fromkeys(name for case in cases for name in case.overlaps if has_reference(case, name)))
    panels: list[Panel] = [partial(plots.draw_dice_histogram, name=name, cases=cases) for name in names]
    if any(case.reference_involvement_pct for case in cases):
        panels.append(partial(plots.draw_dice_by_involvement, cases=cases))
    yield Plot("dice", "Dice by case", "Cases with an empty reference are omitted.", panels)
    for name in names:
        worst_panels = list(worst_cases.list_worst_case_panels(validation, name))
        yield Plot(f"worst-{name}", f"Lowest Dice of the {name}", worst_cases.NOTE, worst_panels, 3, (2.3, 2.6))


def _list_agreement_items(validation: Validation) -> Iterator[Table | Plot]:
    cohort, results = validation.cohorts[ALL_CASES], validation.select_results(AGREEMENT)
    yield tables.build_metric_table(
        "agreement",
        "Agreement of involvement and severity",
        "Bias, limits and errors are in percentage points of involvement, predicted minus reference. Correlations are "
        "with the predicted involvement, and kappa is of the predicted grade. Refused cases are omitted.",
        results,
    )
    percent_targets = [result.endpoint.target for result in results if result.endpoint.metric == "bias"]
    yield Plot(
        "bland-altman",
        "Bland-Altman plot of involvement",
        "Lines mark the bias and the 95% limits of agreement, and grey bands their 95% CIs.",
        [partial(plots.draw_bland_altman, target=target, cohort=cohort) for target in percent_targets],
    )
    scales = dict.fromkeys(result.endpoint.target for result in results if result.endpoint.metric != "absolute_error")
    yield Plot(
        "grades",
        "Predicted involvement by reference grade",
        "Boxes show the median and the quartiles.",
        [
            partial(plots.draw_involvement_by_grade, scale=scale, cases=cohort.cases)
            for scale in scales
            if scale not in percent_targets
        ],
    )
    yield from tables.build_grade_tables(cohort.cases)
