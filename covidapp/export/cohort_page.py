"""index.html: an offline page of a cohort, with the cases that need review first."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covidapp.core.case_directory import REPORT_FILE_NAME, THUMBNAIL_FILE_NAMES
from covidapp.core.files import back_up_file, write_atomically
from covidapp.core.flags import REVIEW_CODES, FlagCode
from covidapp.core.labels import EFFUSION, LESIONS
from covidapp.export.record_types import ReviewStatus
from covidapp.export.table import ResultRow
from covidapp.render.palette import LEGENDS
from covidapp.render.templating import render_template

FILE_NAME = "index.html"
# The number of rows visible at first. The browser skips the layout and the thumbnails of hidden rows.
PAGE_SIZE = 100
HISTOGRAM_BIN_COUNT = 20
# Each column's title and decimals.
METRIC_COLUMNS = {
    "involvement_pct": ("Involved, %", 1),
    "lesion_ml": ("Lesion, mL", 0),
    "lung_ml": ("Lungs, mL", 0),
    "severity_25": ("Lobe score, of 25", 0),
    "p_covid": ("Probability of COVID-19", 2),
    "slice_mm": ("Slice spacing, mm", 1),
}
_LEGEND_COLORS = {
    LEGENDS[name].names[label]: color for name in (LESIONS, EFFUSION) for label, color in LEGENDS[name].colors.items()
}
# The titles of the review flags whose code, with spaces, is not one already.
_FLAG_TITLES: dict[str, str] = {
    FlagCode.IMPLAUSIBLE_VALUES: "Implausible HU",
    FlagCode.PROJECTION: "Intensity projection",
    FlagCode.LUNG_GAP: "Lung missing between slices",
    FlagCode.ONE_LUNG: "Only one lung",
    FlagCode.CHECK_OVERRIDDEN: "May not be a chest",
    FlagCode.NO_POSITIONS: "No slice positions",
    FlagCode.OTHER_ACQUISITION: "Second acquisition left out",
    FlagCode.HU_CORRECTED: "HU offset corrected",
    FlagCode.IMPLAUSIBLE_SIZE: "Implausible spacing",
    FlagCode.SIDES_UNKNOWN: "May be mirrored",
    FlagCode.HEAD_END_CORRECTED: "Slice order reversed",
    FlagCode.TURNED: "Rotated image",
    FlagCode.IMPLAUSIBLE_LUNGS: "Implausible lung volume",
    FlagCode.UNSURE_MODEL: "Uncertain lesion mask",
    FlagCode.MASK_MISFIT: "Own mask does not fit",
}
_INFORMATIONAL_CODES = frozenset(FlagCode) - REVIEW_CODES
_GENERATOR_TAG = b'<meta name="generator" content="covidapp">'


class _MetricSummary(NamedTuple):
    """The distribution of one column. The histogram's bins span 0 to `max_value`."""

    column: str
    title: str
    decimals: int
    bin_counts: list[int]
    max_value: float
    quartiles: list[float]


def write_cohort_page(rows: Sequence[ResultRow], directory: Path) -> None:
    """Write index.html into `directory`. An existing one that covidapp did not generate is backed up first."""
    path = directory / FILE_NAME
    if path.exists() and _GENERATOR_TAG not in path.read_bytes():
        back_up_file(path)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_cohort_page(rows), encoding="utf-8", errors="backslashreplace")


def render_cohort_page(rows: Sequence[ResultRow]) -> str:
    """Return the page for the rows of results.csv, as an HTML document."""
    cases = [(row, _get_verdict(row), _get_review_codes(row)) for row in sort_for_review(rows)]
    included_rows = [row for row in rows if row.get("review_status") != ReviewStatus.EXCLUDED]
    return render_template(
        "export/templates/cohort.html",
        cases=cases,
        verdict_counts=Counter(verdict for _, verdict, _ in cases),
        flag_counts=Counter(code for _, _, codes in cases for code in codes),
        review_count=sum(bool(row.get("review")) and not row.get("review_status") for row in rows),
        decision_counts=Counter(row["review_status"] for row in rows if row.get("review_status")),
        metrics=[metric for column in METRIC_COLUMNS if (metric := _summarize_metric(included_rows, column))],
        list_bars=_list_bars,
        get_flag_title=_get_flag_title,
        legend_colors=_LEGEND_COLORS,
        thumbnails=[(name, Path(name).stem) for name in THUMBNAIL_FILE_NAMES],
        report_name=REPORT_FILE_NAME,
        page_size=PAGE_SIZE,
    )


def sort_for_review(rows: Sequence[ResultRow]) -> list[ResultRow]:
    """Return the cases without a decision first, and among them those with more review flags, then the refused ones."""
    return sorted(
        rows, key=lambda row: (bool(row.get("review_status")), -len(_get_review_codes(row)), row["status"] == "ok")
    )


def _get_flag_title(code: str) -> str:
    return _FLAG_TITLES.get(code) or code.replace("_", " ").capitalize()


def _get_verdict(row: ResultRow) -> str:
    return str(row.get("verdict") or row["status"])


def _get_review_codes(row: ResultRow) -> list[str]:
    """A stored row can have a code that this version does not raise, which then counts as a review flag."""
    codes = dict.fromkeys((row.get("flags") or "").split(";"))
    return [code for code in codes if code and code not in _INFORMATIONAL_CODES]


def _list_bars(counts: Counter[str], get_title: Callable[[str], str] = str) -> list[tuple[str, str, int]]:
    """Return each bar's name, CSS width and count, longest first."""
    return [(get_title(name), f"{count / max(counts.values()):.0%}", count) for name, count in counts.most_common()]


def _summarize_metric(rows: Sequence[Mapping[str, Any]], column: str) -> _MetricSummary | None:
    """Return None if `column` is empty in every row."""
    if not (values := [row[column] for row in rows if row.get(column) is not None]):
        return None
    title, decimals = METRIC_COLUMNS[column]
    counts, edges = np.histogram(values, HISTOGRAM_BIN_COUNT, range=(0, max(*values, 10.0**-decimals)))
    quartiles = np.percentile(values, [25, 50, 75]).tolist()
    return _MetricSummary(column, title, decimals, counts.tolist(), float(edges[-1]), quartiles)
