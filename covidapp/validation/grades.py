"""Severity grades: the radiologists' from the label table, and the predicted ones from results.csv."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from covidapp.evaluation.cases import Band
from covidapp.readers.label_table import is_missing
from covidapp.validation.scored_cases import ScoredCase


class GradeScale(NamedTuple):
    """`columns` are its names in the label table. `max_grade` is the top of the scale that covidapp reports."""

    title: str
    columns: tuple[str, ...]
    max_grade: float


PERCENT_SCALE = "percent"
GRADE_SCALES = {
    "rale": GradeScale("RALE score", ("rale", "rale_score"), 8),
    "ct_grade": GradeScale("CT grade", ("ct_grade", "ct_category"), 4),
    "severity_25": GradeScale("25-point CT severity score", ("severity_25", "ctss", "ct_severity_score"), 25),
    PERCENT_SCALE: GradeScale("Visual estimate of involvement", ("percent", "involvement", "involvement_pct"), 100),
    "grade": GradeScale("Severity grade", ("grade", "severity"), inf),
}
_ORDINAL_WORDS = {"normal": 0, "minimal": 0.5, "mild": 1, "moderate": 2, "severe": 3, "critical": 4}
_NUMBER = r"(\d+(?:[.,]\d+)?(?:e[-+]?\d\d?)?)"
# "3", "3-5", "25%", "CT-2" or "RALE 3/8".
_GRADE = re.compile(rf"(?:ct|rale)?[- ]?{_NUMBER}(?:\s*(?:-|–|to)\s*{_NUMBER})?\s*(?:%|/8|/25)?", re.IGNORECASE)


def parse_reference_grades(cases: Sequence[ScoredCase]) -> tuple[list[dict[str, Band]], list[str]]:
    """Return each case's grades by scale, and a warning for each column that is ignored for an invalid cell."""
    grades: list[dict[str, Band]] = [{} for _ in cases]
    warnings = []
    for name, scale in GRADE_SCALES.items():
        try:
            bands = [_parse_band(case.cells, name, scale) for case in cases]
        except ValueError as error:
            warnings.append(f"The label table's {scale.title} was not scored: {error}.")
            continue
        for case_grades, band in zip(grades, bands, strict=True):
            if band:
                case_grades[name] = band
    return grades, warnings


def get_predicted_grades(case: ScoredCase) -> dict[str, float]:
    """Return the grades that results.csv has for `case`, by scale."""
    grades = {"severity_25": case.get_number("severity_25")}
    if match := _GRADE.fullmatch(case.row.get("severity", "")):
        grades["ct_grade" if match[0].startswith("CT") else "rale"] = float(match[1])
    return {name: grade for name, grade in grades.items() if grade is not None}


def _parse_band(cells: Mapping[str, str], name: str, scale: GradeScale) -> Band | None:
    """A band is in one cell, or in two columns such as rale_min and rale_max."""
    columns = [column for column in scale.columns if column in cells][:1] or [f"{name}_min", f"{name}_max"]
    values: list[float] = []
    for column in columns:
        text = unicodedata.normalize("NFKC", cells.get(column, ""))
        if scale.max_grade == inf and text.casefold() in ("none", *_ORDINAL_WORDS):
            values.append(_ORDINAL_WORDS.get(text.casefold(), 0))
        elif match := _GRADE.fullmatch(text):
            values += [float(number.replace(",", ".")) for number in match.groups() if number]
        elif not is_missing(text):
            raise ValueError(f"'{text}' in the column {column} is not a number or a range")
        if max(values, default=0) > scale.max_grade:
            raise ValueError(
                f"{text} in the column {column} is above {scale.max_grade}. For another scale, name the column grade"
            )
    return (min(values), max(values)) if values else None
