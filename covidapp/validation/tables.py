"""The formatted tables of a validation report."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from covidapp.core.labels import CLASS_DISPLAY_NAMES, NON_COVID
from covidapp.evaluation.agreement import encode_grades
from covidapp.evaluation.bootstrap import Estimate
from covidapp.evaluation.cases import Band
from covidapp.evaluation.estimators import Cases, list_patients
from covidapp.pipeline.verdict import VERDICT_TITLES
from covidapp.readers.label_table import LABEL_COLUMNS, NAME_COLUMNS, is_missing
from covidapp.validation.endpoints import METRIC_TITLES, PROPORTION_METRICS, EndpointResult
from covidapp.validation.grades import GRADE_SCALES
from covidapp.validation.rows import is_number
from covidapp.validation.scored_cases import ScoredCase
from covidapp.validation.study import ALL_CASES, BY_PATIENT, Validation

LABEL_TITLES = {**CLASS_DISPLAY_NAMES, NON_COVID: "Not COVID-19", "abnormal": "Any pneumonia"}
# The metrics that the tables of subgroups and of methods show. metrics.csv has all.
MAIN_METRICS = ("sensitivity", "specificity", "auc", "dice_pooled", "dice_mean", "absolute_error", "spearman", "kappa")
MAX_CATEGORIES, MAX_NUMERIC_CATEGORIES = 8, 2
_ONE_DECIMAL_METRICS = re.compile(r"bias|.*_limit|absolute_error|[am]sd_.*")


class Table(NamedTuple):
    """`name` is its file's stem. The first `key_count` columns are text, of which the page omits repeated cells.

    If there are several, the page shows the first as subheadings.
    """

    name: str
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    key_count: int = 1


def format_estimate(estimate: Estimate | None, metric: str) -> tuple[str, str]:
    """Return the value and its interval, with proportions as percentages. Constant resamples give no interval."""

    def format_value(value: float) -> str:
        if metric in PROPORTION_METRICS:
            return f"{100 * value:z.1f}"
        return f"{value:z.1f}" if _ONE_DECIMAL_METRICS.fullmatch(metric) else f"{value:z.3f}"

    if estimate is None:
        return "", ""
    interval = (
        f"({format_value(estimate.low)} to {format_value(estimate.high)})" if estimate.low < estimate.high else ""
    )
    return format_value(estimate.value), interval


def format_metric_title(metric: str) -> str:
    return METRIC_TITLES[metric] + (", %" if metric in PROPORTION_METRICS else "")


def format_band(band: Band) -> str:
    return " to ".join(f"{grade:g}" for grade in dict.fromkeys(band))


def build_flow_table(validation: Validation) -> Table:
    """Count the cases and patients at each step from the inputs to the metrics."""
    cases = validation.case_results
    steps = {"In the study": cases}
    if validation.cases:
        steps["Refused as input"] = [case for case in cases if not case.verdict]
        steps["Analysed"] = [case for case in cases if case.verdict]
    optional_steps = {"With a reference class": [case for case in cases if case.reference.label]}
    for name in dict.fromkeys(name for case in cases for name in case.overlaps):
        optional_steps[f"With a scored reference of the {name}"] = [case for case in cases if name in case.overlaps]
    for name, scale in GRADE_SCALES.items():
        optional_steps[f"Graded: {scale.title}"] = [case for case in cases if name in case.reference.grades]
    steps |= {title: subset for title, subset in optional_steps.items() if subset}
    rows = [(title, str(len(subset)), str(len(set(list_patients(subset))))) for title, subset in steps.items()]
    if validation.excluded_count:
        rows.insert(0, ("Excluded in review", str(validation.excluded_count), ""))
    note = "A case whose patient is not known counts as one patient."
    return Table("cohort", "Cases and patients", note, ("", "Cases", "Patients"), rows)


def build_characteristics_table(cases: Sequence[ScoredCase]) -> Table:
    """Summarize the label table's other columns and the predicted involvement, by reference class."""
    groups = {title: [case for case in cases if case.ground_truth == label] for label, title in LABEL_TITLES.items()}
    groups = {title: group for title, group in groups.items() if 0 < len(group) < len(cases)} | {"All": list(cases)}
    rows = [["Size", "Cases", *(str(len(group)) for group in groups.values())]]
    rows.append(["Size", "Patients", *(str(len({case.patient for case in group})) for group in groups.values())])
    for name in dict.fromkeys(name for case in cases for name in case.cells):
        if name not in (*NAME_COLUMNS, *LABEL_COLUMNS) and not name.endswith("_id"):
            columns = [[case.cells.get(name, "") for case in group] for group in groups.values()]
            rows += ([name, *row] for row in _summarize_column(columns))
    involvements = ([case.get_number("involvement_pct") for case in group] for group in groups.values())
    rows.append(["Predicted involvement, %", "median (IQR)", *map(_format_quartiles, involvements)])
    note = "By reference class. Counts and percentages are of cases. IQR: interquartile range."
    return Table("characteristics", "Characteristics of the cohort", note, ("Variable", "", *groups), rows, 2)


def build_metric_table(name: str, title: str, note: str, results: Sequence[EndpointResult]) -> Table:
    rows = [(*format_endpoint(result), *_format_result(result)) for result in results]
    return Table(name, title, note, ("Task", "Metric", "Value", "95% CI", "Cases", "Patients"), rows, 2)


def build_subgroup_table(validation: Validation) -> Table:
    """List the main metrics of each subgroup, if there are subgroups."""
    rows_by_endpoint: dict[tuple[str, str], list[tuple[str, ...]]] = {
        result.endpoint.key: [] for result in validation.cohorts[ALL_CASES].results
    }
    for name, cohort in validation.cohorts.items():
        for result in cohort.results:
            if name not in (ALL_CASES, BY_PATIENT) and result.endpoint.metric in MAIN_METRICS:
                row = (*format_endpoint(result), name, *_format_result(result))
                rows_by_endpoint.setdefault(result.endpoint.key, []).append(row)
    columns = ("Task", "Metric", "Subgroup", "Value", "95% CI", "Cases", "Patients")
    rows = [row for group in rows_by_endpoint.values() for row in group]
    return Table("subgroups", "Main metrics by subgroup", "metrics.csv has all their metrics.", columns, rows, 3)


def build_verdict_table(cases: Cases) -> Table:
    counts = Counter((case.reference.label, case.verdict or "") for case in cases)
    verdict_titles = {**VERDICT_TITLES, "": "Refused"}
    rows = [
        (title, *(str(counts[label, verdict]) for verdict in verdict_titles))
        for label, title in LABEL_TITLES.items()
        if any(case.reference.label == label for case in cases)
    ]
    note = "Cases by reference class (rows) and verdict (columns). Abnormal is an opacity whose cause is not named."
    return Table("verdicts", "Confusion matrix of the verdicts", note, ("Reference", *verdict_titles.values()), rows)


def build_grade_tables(cases: Cases) -> Iterator[Table]:
    """Yield the cross table behind the kappa of each scale."""
    for name, scale in GRADE_SCALES.items():
        if graded := [case for case in cases if name in case.grades and name in case.reference.grades]:
            categories, *indices = encode_grades(
                [case.reference.grades[name] for case in graded], [case.grades[name] for case in graded]
            )
            counts, titles = Counter(zip(*indices, strict=True)), list(map(format_band, categories))
            rows = [
                (title, *(str(counts[row, column]) for column in range(len(titles))))
                for row, title in enumerate(titles)
            ]
            note = "Cases by reference grade (rows) and predicted grade (columns)."
            yield Table(f"grades-{name}", f"Confusion matrix of the {scale.title}", note, ("Reference", *titles), rows)


def format_endpoint(result: EndpointResult) -> tuple[str, str]:
    return result.endpoint.target_title, format_metric_title(result.endpoint.metric)


def _format_result(result: EndpointResult) -> tuple[str, ...]:
    metric, count = result.endpoint.metric, len(result.case_indices)
    cases = f"{round(result.estimate.value * count)} of {count}" if metric in PROPORTION_METRICS else str(count)
    return *format_estimate(result.estimate, metric), cases, str(result.patient_count)


def _summarize_column(groups: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Yield the quartiles of a numeric column, or a row for each category. The last of `groups` has all cases."""
    values = {text.casefold(): text for text in reversed(groups[-1]) if not is_missing(text)}
    if len(values) > MAX_NUMERIC_CATEGORIES and all(is_number(text.replace(",", ".")) for text in values):
        numbers = ([float(text.replace(",", ".")) for text in group if not is_missing(text)] for group in groups)
        yield ["median (IQR)", *map(_format_quartiles, numbers)]
    # A column whose values are all different has names or paths.
    elif len(values) <= MAX_CATEGORIES and len(values) < sum(not is_missing(text) for text in groups[-1]):
        for key, title in sorted(values.items()):
            counts = ((sum(text.casefold() == key for text in group), len(group)) for group in groups)
            yield [title, *(f"{count} ({count / total:.0%})" for count, total in counts)]


def _format_quartiles(values: Sequence[float | None]) -> str:
    if not (numbers := [value for value in values if value is not None]):
        return ""
    low, median, high = np.percentile(numbers, [25, 50, 75])
    return f"{median:.1f} ({low:.1f} to {high:.1f})"
