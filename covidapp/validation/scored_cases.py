"""The cases of a directory that `analyze` wrote, joined with the rows of the user's label table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from covidapp.core.labels import CLASSES
from covidapp.core.text import pluralize
from covidapp.errors import DataError
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.export.record_types import ReviewStatus
from covidapp.export.results_directory import is_results_directory, read_results
from covidapp.export.table import build_row
from covidapp.readers.identity import discard_placeholder
from covidapp.readers.label_table import LabelRow, is_missing, read_label_table
from covidapp.readers.pairing import match_names, normalize_path
from covidapp.review.cases import get_original_directory

MAX_LISTED_NAMES = 3
_SCIENTIFIC_NOTATION = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)


class ScoredCase(NamedTuple):
    """`row` is from results.csv, and `cells` from the label table. Without a known patient, the case is one."""

    row: dict[str, str]
    patient: str
    ground_truth: str = ""
    cells: Mapping[str, str] = {}

    @property
    def is_accepted(self) -> bool:
        return self.row["status"] == "ok"

    @property
    def is_excluded(self) -> bool:
        return self.row.get("review_status") == ReviewStatus.EXCLUDED

    @property
    def probabilities(self) -> dict[str, float]:
        values = {name: self.get_number(f"p_{name}") for name in CLASSES}
        return {name: value for name, value in values.items() if value is not None}

    def get_number(self, column: str) -> float | None:
        """Parse a cell of results.csv, which a spreadsheet may have saved with decimal commas, or R with NA."""
        text = self.row.get(column, "")
        try:
            return None if is_missing(text) else float(text.replace(",", "."))
        except ValueError:
            raise DataError(f"In results.csv, {column} of the case {self.row['case']} is not a number.") from None


def load_scored_cases(directory: Path, labels_path: Path | None) -> tuple[list[ScoredCase], list[str]]:
    """Read the cases in `directory`, as they were before any review, and join them with the CSV file `labels_path`.

    Returns
    -------
    The cases, which are none unless `analyze` wrote `directory`, and warnings on unmatched cases and labels.

    Raises
    ------
    DataError
        If the labels are inconsistent or match no case, or if there are labels but no results.csv.
    """
    if not is_results_directory(directory):
        if labels_path:
            raise DataError("With --labels, PREDICTED must be a directory that analyze wrote, with its results.csv.")
        return [], []
    rows = [_undo_correction(directory, row) for row in read_results(directory)]
    labels = _deduplicate_labels(_restore_leading_zeros(read_label_table(labels_path), rows)) if labels_path else []
    matches = _match_labels(rows, labels)
    cases = []
    for index, row in enumerate(rows):
        _, label, patient, cells = matches.get(index, LabelRow("", "", "", {}))
        cases.append(
            ScoredCase(row, patient or discard_placeholder(row.get("patient_id", "")) or row["case"], label, cells)
        )
    if not labels_path:
        return cases, []
    if not matches:
        raise DataError(
            f"No name in {labels_path} matches exactly one input, case or patient_id in results.csv. "
            f"The table has {format_name_list([entry.name for entry in labels]) or 'no rows'}."
        )
    return cases, list(_describe_unmatched(cases, labels, {entry.name for entry in matches.values()}))


def copy_exclusions(cases: Sequence[ScoredCase], reviewed_directory: Path) -> list[ScoredCase]:
    """Return `cases`, with those marked as excluded whose input the review of another run excluded."""
    inputs = {row["input"] for row in read_results(reviewed_directory) if ScoredCase(row, "").is_excluded}
    exclusion: dict[str, str] = {"review_status": ReviewStatus.EXCLUDED}
    return [case._replace(row=case.row | exclusion) if case.row["input"] in inputs else case for case in cases]


def format_name_list(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (" and more" if len(names) > MAX_LISTED_NAMES else "")


def _undo_correction(directory: Path, row: dict[str, str]) -> dict[str, str]:
    """Return `row` with the models' own results, since a reviewer's correction is no prediction."""
    if row.get("review_status") != ReviewStatus.CORRECTED:
        return row
    try:
        original = build_row(read_record(get_original_directory(directory / row["case"])))
    except (OSError, *MALFORMED_RECORD_ERRORS):
        raise DataError(
            f"The original result.json of the corrected case {row['case']} is missing or damaged."
        ) from None
    cells = {name: "" if value is None else str(value) for name, value in original.items()}
    return row | cells | {name: row[name] for name in ("review_status", "reviewer")}


def _describe_unmatched(cases: Sequence[ScoredCase], labels: list[LabelRow], matched_names: set[str]) -> Iterator[str]:
    has_classes = any(entry.label for entry in labels)
    unlabelled = [
        case for case in cases if not (case.ground_truth if has_classes else case.cells) and not case.is_excluded
    ]
    if unlabelled:
        yield (
            f"The label table has no {'class' if has_classes else 'row'} for {pluralize(len(unlabelled), 'case')}: "
            f"{format_name_list([case.row['case'] for case in unlabelled])}."
        )
    if names := [
        entry.name for entry in labels if (entry.label or not has_classes) and entry.name not in matched_names
    ]:
        yield f"{pluralize(len(names), 'row')} of the label table matched no single case: {format_name_list(names)}."


def _restore_leading_zeros(labels: list[LabelRow], rows: list[dict[str, str]]) -> list[LabelRow]:
    """A spreadsheet saves the id 007 as 7, and a long id as 1.23E+15. Only the former can be restored."""
    ids_by_number = defaultdict(set)
    for row in rows:
        for part in (*normalize_path(row["input"]), row.get("patient_id", ""), row["case"]):
            if match := re.fullmatch(r"(\d+)([-_. ](ct|image|img))?", part):
                ids_by_number[match[1].lstrip("0")].add(match[1])
    names, restored = {entry.name for entry in labels}, []
    advice = "Format the column as text, and enter the ids again."
    for entry in labels:
        if _SCIENTIFIC_NOTATION.fullmatch(entry.name):
            raise DataError(f"The id {entry.name} in the label table was rounded by a spreadsheet. {advice}")
        is_number = entry.name.isdecimal()
        candidates = ids_by_number[entry.name.lstrip("0")] - (names - {entry.name}) if is_number else set()
        if len(candidates) > 1 and not entry.name.startswith("0"):
            raise DataError(
                f"The id {entry.name} in the label table may have lost its leading zeros in a spreadsheet: it could be "
                f"{' or '.join(sorted(candidates))}. {advice}"
            )
        restored.append(entry._replace(name=candidates.pop()) if len(candidates) == 1 else entry)
    return restored


def _deduplicate_labels(labels: list[LabelRow]) -> list[LabelRow]:
    by_path: dict[tuple[str, ...], LabelRow] = {}
    for entry in labels:
        if by_path.setdefault(normalize_path(entry.name), entry).label != entry.label:
            raise DataError(f"The label table gives {entry.name} two different classes.")
    return list(by_path.values())


def _match_labels(rows: list[dict[str, str]], labels: list[LabelRow]) -> dict[int, LabelRow]:
    """Return the labels by row index. They match by path, by case id, or by patient id for all that patient's scans."""
    paired, _ = match_names(
        [normalize_path(row["input"]) for row in rows],
        (normalize_path(entry.name) for entry in labels),
        allow_shared=True,
    )
    # A name that matches several cases identifies a patient if it is a parent directory, but not if a file name.
    match_counts = Counter(paired.values())
    matches = {}
    for case_index, label_index in paired.items():
        entry = labels[label_index]
        if match_counts[label_index] == 1:
            matches[case_index] = entry
        elif normalize_path(entry.name)[-1] != normalize_path(rows[case_index]["input"])[-1]:
            matches[case_index] = entry._replace(patient=entry.patient or entry.name.casefold())
    by_name = {entry.name.casefold(): entry for entry in labels}
    for index, row in enumerate(rows):
        patient_match = (
            None if index in matches else by_name.get(discard_placeholder(row.get("patient_id", "")).casefold())
        )
        if match := by_name.get(row["case"]) or patient_match:
            matches[index] = match
    return matches
