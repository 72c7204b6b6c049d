"""The content of a benchmark's report, which compares the methods and links to the validation report of each."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from covidapp.core.case_directory import REPORT_FILE_NAME
from covidapp.pipeline.provenance import compute_weights_id
from covidapp.render.glossary import get_method_term
from covidapp.validation import methods_paragraph, plots, tables
from covidapp.validation.benchmark import Benchmark
from covidapp.validation.document import Document, write_document
from covidapp.validation.endpoints import (
    AGREEMENT,
    CLASSIFICATION,
    PROPORTION_METRICS,
    SEGMENTATION,
    EndpointResult,
    list_targets,
)
from covidapp.validation.plots import Plot
from covidapp.validation.report import ROC_NOTE, list_cohort_tables, list_notes, write_report
from covidapp.validation.study import ALL_CASES, BY_PATIENT, Validation
from covidapp.validation.tables import Table

_COMPARISON_SENTENCE = (
    "All methods were run on the same cases. Differences from the method default are paired: both methods are "
    "evaluated on each resample. The intervals are not adjusted for multiple comparisons."
)


def write_benchmark_report(benchmark: Benchmark, directory: Path) -> None:
    """Write the comparison into `directory`, and each method's validation report into its subdirectory."""
    baseline, weights = benchmark.baseline, benchmark.methods[0].weights
    references = []
    for method in benchmark.methods:
        validation = benchmark.validations[method.name]
        write_report(validation, directory / method.name, method.weights)
        references += methods_paragraph.list_references(validation, methods_paragraph.read_records(validation))
    cohorts = {
        name: validation.cohorts[ALL_CASES]
        for name, validation in _select_validations(benchmark, CLASSIFICATION).items()
    }
    roc_panels = list(plots.list_roc_panels(list_targets(baseline.case_results), cohorts))
    sections: dict[str, list[Table | Plot]] = {
        "Cohort": [*list_cohort_tables(baseline), _build_method_table(benchmark)],
        "Classification": [
            *_compare_methods(benchmark, CLASSIFICATION, "Diagnostic accuracy"),
            Plot("roc", "ROC curves", ROC_NOTE, roc_panels, 3),
            *_compare_methods(benchmark, CLASSIFICATION, "Diagnostic accuracy by patient", BY_PATIENT),
        ],
        "Segmentation": list(_compare_methods(benchmark, SEGMENTATION, "Segmentation accuracy")),
        "Agreement": list(_compare_methods(benchmark, AGREEMENT, "Agreement of involvement and severity")),
    }
    records = methods_paragraph.read_records(baseline)
    document = Document(
        "Benchmark report",
        list(list_notes(baseline, records, weights)),
        sections,
        [
            f"{methods_paragraph.describe_cohort(baseline)} {methods_paragraph.describe_software(records, weights)}",
            f"{methods_paragraph.describe_statistics(baseline)} {_COMPARISON_SENTENCE}",
        ],
        list(dict.fromkeys(references)),
        {"metrics": benchmark.list_metric_rows(), "cases": benchmark.list_case_rows()},
        {f"Report of {name}": f"{name}/{REPORT_FILE_NAME}" for name in benchmark.validations},
    )
    write_document(document, directory)


def _build_method_table(benchmark: Benchmark) -> Table:
    rows = [
        (
            name,
            *(get_method_term(step).title for step in (options.lungs, options.segmenter, options.classifier)),
            compute_weights_id(weights),
            str(sum(not case.is_accepted for case in benchmark.validations[name].cases)),
        )
        for name, options, weights in benchmark.methods
    ]
    columns = ("Method", "Lungs", "Lesions", "Classifier", "Weights", "Refused cases")
    return Table("methods", "Methods compared", "", columns, rows)


def _select_validations(benchmark: Benchmark, section: str) -> dict[str, Validation]:
    """Return those of the baseline, and of the methods that differ from it in a step that `section` measures."""
    baseline = benchmark.methods[0]
    roles = ["classifier"] if section == CLASSIFICATION else ["lungs", "segmenter"]
    return {
        name: benchmark.validations[name]
        for name, options, _ in benchmark.methods
        if options == baseline.options
        or any(getattr(options, role) != getattr(baseline.options, role) for role in roles)
    }


def _compare_methods(benchmark: Benchmark, section: str, title: str, cohort: str = ALL_CASES) -> Iterator[Table | Plot]:
    """Yield the table and the forest plot of the main endpoints of `section`."""
    results_by_endpoint: dict[tuple[str, str], dict[str, EndpointResult]] = defaultdict(dict)
    validations = _select_validations(benchmark, section)
    for method, validation in validations.items():
        for result in validation.select_results(section, cohort):
            if result.endpoint.metric in tables.MAIN_METRICS:
                results_by_endpoint[result.endpoint.key][method] = result
    rows, panels = [], []
    for (target, metric), results in results_by_endpoint.items():
        target_title, metric_title = tables.format_endpoint(next(iter(results.values())))
        for method, result in results.items():
            difference = tables.format_estimate(benchmark.differences.get((method, cohort, target, metric)), metric)
            value = tables.format_estimate(result.estimate, metric)
            rows.append((target_title, metric_title, method, *value, *difference, str(len(result.case_indices))))
        scale = 100 if metric in PROPORTION_METRICS else 1
        panels.append(
            partial(plots.draw_intervals, results=results, title=target_title, axis_label=metric_title, scale=scale)
        )
    name = section if cohort == ALL_CASES else f"{section}-by-patient"
    columns = ("Task", "Metric", "Method", "Value", "95% CI", "Difference", "95% CI of difference", "Cases")
    note = (
        "The difference is the method minus default, on the cases that both have. Methods that change only other "
        "steps are omitted. metrics.csv has all methods and metrics."
    )
    yield Table(name, title, note, columns, rows, 3)
    panel_inches = 2.8, 0.8 + 0.17 * len(validations)
    yield Plot(
        name, title, "Values with their 95% CIs. The dotted line marks the first method.", panels, 3, panel_inches
    )
