"""One method's results against the user's references: the object that `score` prints, returns and reports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from covidapp.core.labels import LESIONS, LUNGS
from covidapp.core.text import pluralize
from covidapp.errors import DataError, OptionError
from covidapp.evaluation.cases import CaseResult, Reference
from covidapp.export.results_directory import is_results_directory
from covidapp.export.table import CsvRow
from covidapp.models.evaluation_results import Unit
from covidapp.readers.csv_table import normalize_column_name
from covidapp.render.palette import LEGENDS
from covidapp.validation import mask_scores
from covidapp.validation.case_results import add_mask_scores, build_case_result
from covidapp.validation.grades import parse_reference_grades
from covidapp.validation.mask_pairs import MaskPair, find_mask_pairs, list_reference_masks
from covidapp.validation.mask_scores import ScoredPair
from covidapp.validation.rows import convert_numeric_columns, select_data_frame
from covidapp.validation.scored_cases import ScoredCase, copy_exclusions, format_name_list, load_scored_cases

if TYPE_CHECKING:
    from pandas import DataFrame

    from covidapp.evaluation.estimators import Cases
    from covidapp.validation.endpoints import EndpointResult

ALL_CASES, BY_PATIENT = "all cases", "by patient"
MAX_SUBGROUPS = 20


class CohortResults(NamedTuple):
    """The cases of the whole cohort or of a part of it, and the endpoints that are defined on them."""

    cases: "Cases"
    results: "list[EndpointResult]"


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """The result of `covidapp.score`.

    Attributes
    ----------
    cases
        The cases of results.csv, without those excluded in review. There are none if only masks were scored.
    default_map
        The label map of the references whose names state none.
    warnings
        Cases, rows and columns of the label table that could not be used.
    """

    predicted: Path
    cases: Sequence[ScoredCase]
    excluded_count: int
    scored_pairs: Sequence[ScoredPair]
    default_map: str
    group_column: str | None
    warnings: Sequence[str]

    def __repr__(self) -> str:
        return f"<Validation of {pluralize(len(self.case_results), 'case')}>"

    def to_pandas(self, table_name: str = "metrics") -> "DataFrame":
        """Return the table "metrics", "cases" or "masks", as in the report's CSV files. Raises `OptionError`."""
        builders = {"metrics": self.list_metric_rows, "cases": self.list_case_rows, "masks": self.list_mask_rows}
        return select_data_frame(builders, table_name)

    @property
    def is_complete(self) -> bool:
        """Whether every case, mask and row of the label table was scored."""
        return not self.warnings and not any(pair.error_message for pair in self.scored_pairs)

    @property
    def notes(self) -> list[str]:
        """What a reader of the metrics must know, apart from `warnings`."""
        notes = []
        if self.excluded_count:
            notes.append(f"Left out: {pluralize(self.excluded_count, 'case')} that the review excluded.")
        if any(case.cells for case in self.cases) and not any(case.ground_truth for case in self.cases):
            notes.append("The label table has no classes in a column such as label, so the verdicts were not scored.")
        if self.default_map == LUNGS:
            notes.append("The reference masks cover the lungs, so they were scored as lungs. --mask overrides this.")
        notes += dict.fromkeys(scored.note for scored in self.scored_pairs if scored.note)
        if identical_count := sum(pair.is_identical for pair in self.scored_pairs):
            notes.append(
                f"In {pluralize(identical_count, 'pair')} the two masks are identical. A reference that was copied "
                "from the prediction overstates its accuracy."
            )
        return notes

    def list_mask_errors(self) -> list[str]:
        """Return a sentence for each reason why masks were not scored, or were scored as empty."""
        names_by_message: dict[str, dict[str, None]] = defaultdict(dict)
        for scored in self.scored_pairs:
            if scored.error_message:
                names_by_message[scored.error_message][scored.pair.name] = None
        return [
            f"{message} ({pluralize(len(names), 'case')}: {format_name_list(list(names))})"
            for message, names in names_by_message.items()
        ]

    @cached_property
    def labelled_results(self) -> list[CaseResult]:
        """A result for each of `cases`, with its class and grades but without its masks."""
        return list(map(build_case_result, self.cases, parse_reference_grades(self.cases)[0]))

    @cached_property
    def case_results(self) -> list[CaseResult]:
        """A result for each of `cases`, or for each name of a mask if there are none."""
        pairs_by_case = defaultdict(list)
        for scored in self.scored_pairs:
            pairs_by_case[scored.pair.case.row["case"] if scored.pair.case else scored.pair.name].append(scored)
        if not self.cases:
            return [
                add_mask_scores(CaseResult(Reference("", "", name, None, Unit.IMAGE)), scored_pairs)
                for name, scored_pairs in pairs_by_case.items()
            ]
        return [
            add_mask_scores(result, pairs_by_case[case.row["case"]])
            for case, result in zip(self.cases, self.labelled_results, strict=True)
        ]

    @cached_property
    def subgroups(self) -> dict[str, list[int]]:
        """The indices in `cases` of each subgroup."""
        return _group_cases(self.cases, self.group_column)

    @cached_property
    def cohorts(self) -> dict[str, CohortResults]:
        """The results of `ALL_CASES`, of `BY_PATIENT` if patients have several cases, and of each subgroup."""
        # SciPy's statistics and scikit-learn are slow to import.
        from covidapp.evaluation.targets import aggregate_by_patient
        from covidapp.validation.endpoints import list_endpoints, measure_endpoints

        cohorts = {ALL_CASES: self.case_results}
        patients = aggregate_by_patient(self.case_results)
        if len(patients) < sum(bool(case.ground_truth) for case in self.cases):
            cohorts[BY_PATIENT] = patients
        for name, indices in self.subgroups.items():
            cohorts[name] = [self.case_results[index] for index in indices]
        return {
            name: CohortResults(cases, measure_endpoints(cases, list_endpoints(cases)))
            for name, cases in cohorts.items()
        }

    def select_results(self, section: str, cohort: str = ALL_CASES) -> "list[EndpointResult]":
        """Return the results of one section of the report, which are none if `cohort` does not exist."""
        results = self.cohorts[cohort].results if cohort in self.cohorts else []
        return [result for result in results if result.endpoint.section == section]

    def list_metric_rows(self) -> list[CsvRow]:
        return [
            {"cohort": name, "target": endpoint.target, "metric": endpoint.metric}
            | {"value": estimate.value, "low": estimate.low, "high": estimate.high}
            | {"cases": len(indices), "patients": patient_count}
            for name, cohort in self.cohorts.items()
            for endpoint, estimate, indices, patient_count in cohort.results
        ]

    def list_mask_rows(self) -> list[CsvRow]:
        rows = mask_scores.build_rows(self.scored_pairs)
        return [{name: row.get(name) for name in mask_scores.COLUMNS} for row in rows]

    def list_case_rows(self) -> list[CsvRow]:
        """Join the label table, the mask scores and results.csv. A column name that is taken gets a suffix."""
        rows = []
        for case, result in zip(self.cases, self.case_results, strict=False):
            scores: CsvRow = {"reference_class": case.ground_truth}
            if self.scored_pairs:
                scores["reference_involvement_pct"] = result.reference_involvement_pct
            scores |= {f"{name}_dice": overlap.dice for name, overlap in result.overlaps.items()}
            cells = {
                f"{name}_reference" if name in case.row or name in scores else name: text
                for name, text in case.cells.items()
            }
            rows.append({"input": "", "case": ""} | cells | scores | case.row)
        return convert_numeric_columns(rows)


def score_study(
    predicted: Path,
    reference: Path | None,
    labels: Path | None,
    *,
    requested_map: str | None = None,
    default_map: str | None = None,
    group_column: str | None = None,
) -> Validation:
    """Join results with their references, and score the masks. `covidapp.score` documents the parameters and errors.

    `default_map` is the label map of the references whose names state none. None infers it from their content.
    """
    validate_arguments(reference, labels, requested_map)
    if not predicted.exists():
        raise DataError(f"{predicted} does not exist.")
    all_cases, warnings = load_scored_cases(predicted, labels)
    if reference and is_results_directory(reference):
        all_cases = copy_exclusions(all_cases, reference)
    cases = [case for case in all_cases if not case.is_excluded]
    if all_cases and not cases:
        raise DataError("The review excluded every case.")
    grades, grade_warnings = parse_reference_grades(cases)
    warnings += grade_warnings
    if labels and not reference and not any(grades) and not any(case.ground_truth for case in cases):
        raise DataError(" ".join([f"{labels} has no column of classes or grades, such as label or rale.", *warnings]))
    if group_column is None and len({case.row["modality"] for case in cases if case.is_accepted}) > 1:
        group_column = "modality"
    # An invalid column fails before the masks are read.
    _group_cases(cases, group_column)
    pairs: list[MaskPair] = []
    if reference:
        pairs = find_mask_pairs(predicted, reference, all_cases, requested_map, default_map or LESIONS)
        if not requested_map and not default_map:
            unnamed_paths = {mask.path for mask in list_reference_masks(reference) if not mask.map_name}
            default_map = mask_scores.infer_reference_map([pair for pair in pairs if pair.reference in unnamed_paths])
            if default_map != LESIONS:
                pairs = find_mask_pairs(predicted, reference, all_cases, None, default_map)
    scored_pairs = list(map(mask_scores.score_pair, tqdm(pairs, unit=" masks", leave=False, disable=None, delay=1)))
    excluded_count = len(all_cases) - len(cases)
    return Validation(predicted, cases, excluded_count, scored_pairs, default_map or LESIONS, group_column, warnings)


def validate_arguments(reference: Path | None, labels: Path | None, requested_map: str | None) -> None:
    """Raise `OptionError` without any reference or for an unknown label map, and `DataError` for a missing path."""
    if reference is None and labels is None:
        raise OptionError("There is nothing to compare with. Give reference masks, a label table (--labels), or both.")
    if requested_map not in (None, *LEGENDS):
        raise OptionError(f"There is no mask '{requested_map}'. Choose from: {', '.join(LEGENDS)}.")
    for path in (reference, labels):
        if path and not path.exists():
            raise DataError(f"{path} does not exist.")


def _group_cases(cases: Sequence[ScoredCase], column: str | None) -> dict[str, list[int]]:
    """Return the case indices of each subgroup. The label table's column takes precedence over results.csv's."""
    if column is None:
        return {}
    key = normalize_column_name(column)
    is_in_label_table = any(key in case.cells for case in cases)
    if not is_in_label_table and not any(key in case.row for case in cases):
        raise OptionError(f"Neither the label table nor results.csv has the column '{column}' to group by.")
    groups = defaultdict(list)
    spellings: dict[str, str] = {}
    for index, case in enumerate(cases):
        value = (case.cells if is_in_label_table else case.row).get(key) or "(empty)"
        groups[f"{key}: {spellings.setdefault(value.casefold(), value)}"].append(index)
    if len(groups) > MAX_SUBGROUPS:
        raise OptionError(f"The column '{column}' has {len(groups)} values. The limit for grouping is {MAX_SUBGROUPS}.")
    return dict(sorted(groups.items()))
