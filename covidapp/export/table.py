"""results.csv: a row for each case."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, TextIO, TypedDict, cast

from covidapp.core.files import write_atomically
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.export.record_types import Record
from covidapp.measure.severity import Severity
from covidapp.readers.identity import Identity

FILE_NAME = "results.csv"
IDENTITY_COLUMNS = ("patient_id", "study_date", "study_uid", "series_uid")
# They locate the scan. No file in a case's directory holds them.
SOURCE_COLUMNS = ("input", "working_directory")
_FORMULA_PREFIXES = ("=", "+", "-", "@")

# A row of any CSV table, by column name.
CsvRow = dict[str, Any]


class ResultRow(TypedDict, total=False):
    """The columns of results.csv, in order. Append new ones, so that indices stay valid.

    A rejected case has only `SOURCE_COLUMNS`, `case`, `status` and `message`.
    """

    input: str
    case: str
    status: str
    message: str
    modality: str
    slices: int
    verdict: str
    p_normal: float | None
    p_pneumonia: float | None
    p_covid: float | None
    involvement_pct: float | None
    lung_ml: float | None
    lesion_ml: float | None
    right_involvement_pct: float | None
    right_lung_ml: float | None
    right_lesion_ml: float | None
    left_involvement_pct: float | None
    left_lung_ml: float | None
    left_lesion_ml: float | None
    ground_glass_pct: float | None
    consolidation_pct: float | None
    ground_glass_ml: float | None
    consolidation_ml: float | None
    mean_hu: float | None
    lesion_count: int
    largest_lesion_ml: float | None
    severity: str | None
    edited: str
    flags: str
    review: str
    severity_25: int | None
    rul_involvement_pct: float | None
    rul_lung_ml: float | None
    rul_lesion_ml: float | None
    rml_involvement_pct: float | None
    rml_lung_ml: float | None
    rml_lesion_ml: float | None
    rll_involvement_pct: float | None
    rll_lung_ml: float | None
    rll_lesion_ml: float | None
    lul_involvement_pct: float | None
    lul_lung_ml: float | None
    lul_lesion_ml: float | None
    lll_involvement_pct: float | None
    lll_lung_ml: float | None
    lll_lesion_ml: float | None
    effusion_ml: float | None
    series_number: int | None
    kernel: str
    slice_mm: float | None
    pixel_mm: float | None
    segmenter: str
    classifier: str
    lung_segmenter: str
    patient_id: str
    study_date: str
    study_uid: str
    series_uid: str
    severity_score: int | None
    weights_id: str
    review_status: str
    reviewer: str
    working_directory: str


def list_columns(*, identify: bool = False) -> list[str]:
    """Return the columns of `ResultRow`, with `IDENTITY_COLUMNS` only if `identify`."""
    return [name for name in ResultRow.__annotations__ if identify or name not in IDENTITY_COLUMNS]


def build_row(record: Record) -> ResultRow:
    """Return the row of an analysed case, without `SOURCE_COLUMNS`."""
    measurements, scan, review = record["measurements"], record["scan"], record["review"]
    both, severity = measurements["both"], measurements["severity"]
    row = ResultRow(
        case=record["case"],
        status=record["status"],
        message=" ".join(record["caveats"]),
        modality=record["modality"],
        slices=record["slices"],
        verdict=record["verdict"],
        p_normal=record["p_normal"],
        p_pneumonia=record["p_pneumonia"],
        p_covid=record["p_covid"],
        involvement_pct=record["involvement_pct"],
        lung_ml=record["lung_ml"],
        lesion_ml=record["lesion_ml"],
        ground_glass_pct=both["ground_glass_pct"],
        consolidation_pct=both["consolidation_pct"],
        ground_glass_ml=both["ground_glass_ml"],
        consolidation_ml=both["consolidation_ml"],
        mean_hu=both["mean_hu"],
        lesion_count=measurements["lesion_count"],
        largest_lesion_ml=measurements["largest_lesion_ml"],
        severity=str(Severity(**severity)) if severity else None,
        edited="yes" if record["edited_slices"] else "no",
        flags=";".join(flag["code"] for flag in record["flags"]),
        review="yes" if any(flag["review"] for flag in record["flags"]) else "",
        severity_25=measurements["severity_25"],
        series_number=scan["series_number"],
        kernel=escape_text_cell(scan["kernel"]),
        slice_mm=median(scan["slice_mm"]) if scan["slice_mm"] else None,
        pixel_mm=max(scan["pixel_mm"]) if scan["pixel_mm"] else None,
        segmenter=record["masks_by"][LESIONS],
        classifier=record["options"]["classifier"],
        lung_segmenter=record["masks_by"][LUNGS],
        severity_score=severity["score"] if severity else None,
        weights_id=record["weights_id"],
        review_status=str(review["status"]) if review else "",
        reviewer=escape_text_cell(review["reviewer"]) if review else "",
    )
    # These columns are named after the labels of the label maps.
    cells = {f"{name}_ml": volume for name, volume in measurements["findings_ml"].items()}
    for key, region in {
        "right": measurements["right"],
        "left": measurements["left"],
        **measurements["regions"],
    }.items():
        cells[f"{key}_involvement_pct"] = region["involvement_pct"]
        cells[f"{key}_lung_ml"], cells[f"{key}_lesion_ml"] = region["lung_ml"], region["lesion_ml"]
    return row | cast(ResultRow, cells)


def build_source_cells(input_path: Path, results_directory: Path) -> ResultRow:
    """Return `SOURCE_COLUMNS`. A relative `input_path` needs the working directory, as seen from the results."""
    working_directory = "" if input_path.is_absolute() else str(Path.cwd())
    # Raised for an empty path, and on Windows for one on another drive.
    with suppress(ValueError):
        working_directory = os.path.relpath(working_directory, results_directory)
    return {"input": escape_path_cell(input_path), "working_directory": escape_path_cell(working_directory)}


def build_rejected_row(case: str, message: str) -> ResultRow:
    """Return the row of a rejected case, without `SOURCE_COLUMNS`. `message` gives the reason."""
    return {"case": case, "status": "refused", "message": message}


def escape_path_cell(path: Path | str) -> str:
    """Prefix "./" to a `path` that a spreadsheet would evaluate as a formula. It still names the same file."""
    text = str(path)
    return f"./{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def escape_text_cell(text: str) -> str:
    """Prefix an apostrophe to `text` that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def build_identity_cells(identity: Identity) -> ResultRow:
    """Return the `IDENTITY_COLUMNS` of a row."""
    date = identity.acquired_at.date().isoformat() if identity.acquired_at else ""
    return ResultRow(
        patient_id=escape_text_cell(identity.patient_id),
        study_date=date,
        study_uid=escape_text_cell(identity.study_uid),
        series_uid=escape_text_cell(identity.series_uid),
    )


def write_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str], path: Path) -> None:
    """Write `rows` to `path` atomically, as `write_rows` does."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        write_rows(rows, columns, file)


def write_rows(
    rows: Iterable[Mapping[str, object]], columns: Sequence[str], file: TextIO, line_end: str = "\r\n"
) -> None:
    """Write a header and `rows` to `file`. Text is always quoted, so that no other delimiter can split it."""
    file.write(",".join(columns) + line_end)
    csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end).writerows(rows)
