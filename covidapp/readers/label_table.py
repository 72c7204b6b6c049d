"""The user's table of cases: true classes, patients and any other columns, in the common names and spellings."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from covidapp.core.labels import NON_COVID
from covidapp.readers.csv_table import read_csv_table

PATIENT_COLUMNS = ("patient", "patient_id", "patientid", "subject", "subject_id")
NAME_COLUMNS = (
    "file", "filename", "file_name", "path", "image", "scan", "study", "name", "case", "case_id", "id", *PATIENT_COLUMNS
)  # fmt: skip
LABEL_COLUMNS = (
    "label", "class", "true_class", "diagnosis", "truth", "ground_truth", "finding", "covid", "covid_19", "covid19"
)  # fmt: skip
# Lower case, with the separators between words removed.
_SPELLINGS = {
    "normal": ("normal", "healthy", "control", "nofinding", "nofindings"),
    "pneumonia": ("pneumonia", "otherpneumonia", "cap", "bacterialpneumonia", "viralpneumonia", "noncovidpneumonia"),
    "covid": ("covid", "covid19", "sarscov2", "covidpneumonia", "covid19pneumonia", "covid+", "covid19+"),
    NON_COVID: ("noncovid", "noncovid19", "notcovid", "notcovid19", "nocovid", "covid-", "covid19-"),
    "abnormal": ("abnormal", "ill", "opacity"),
}
_CLASS_BY_SPELLING = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_YES, _NO = ("1", "yes", "y", "true", "positive", "pos"), ("0", "no", "n", "false", "negative", "neg")
_MISSING_VALUES = ("", "-", "#n/a", "n/a", "na", "nan", "none", "null", "unknown")


class LabelRow(NamedTuple):
    """One row. `label` and `patient` are empty if it does not give them, and `cells` has its named columns."""

    name: str
    label: str
    patient: str
    cells: dict[str, str]


def read_label_table(path: Path) -> list[LabelRow]:
    """Read a row for each case. Raises `DataError` for a missing column of names, an empty name or an unknown class."""
    return read_csv_table(path, {"input": NAME_COLUMNS}, _parse_row, min_column_count=2)


def is_missing(text: str) -> bool:
    """Return whether a cell is empty, or holds a placeholder such as NA."""
    return text.casefold() in _MISSING_VALUES


def _parse_row(cells: dict[str, str], _directory: Path) -> LabelRow:
    if not cells["input"]:
        raise ValueError("the case has no name")
    patient = next((cells[name] for name in PATIENT_COLUMNS if not is_missing(cells.get(name, ""))), "")
    label_column = next((name for name in LABEL_COLUMNS if name in cells), "")
    label = _parse_label(cells, cells[label_column]) if label_column else ""
    other_cells = {name: text for name, text in cells.items() if name not in ("", "input")}
    return LabelRow(cells["input"], label, patient.casefold(), other_cells)


def _parse_label(cells: dict[str, str], text: str) -> str:
    if is_missing(text):
        return ""
    # Only separators between words are removed, because a sign is significant: "covid-", "-1".
    spelling = re.sub(r"(?<=\w)[\s/_–-]+(?=\w)|\s|[.,]0+$", "", unicodedata.normalize("NFKC", text).casefold())
    if spelling in _CLASS_BY_SPELLING:
        return _CLASS_BY_SPELLING[spelling]
    if spelling in (*_YES, *_NO) and any(value == text for name, value in cells.items() if name.startswith("covid")):
        return "covid" if spelling in _YES else NON_COVID
    hint = ". For yes and no, or 1 and 0, name the column covid" if spelling in (*_YES, *_NO) else ""
    raise ValueError(f"the class '{text}' is none of {', '.join(_SPELLINGS)}{hint}")
