"""The cohort-level files of an output directory: writing them, and reading its cases back."""

import csv
from collections.abc import Sequence
from pathlib import Path

from covidapp.core.case_directory import PROBABILITY_FILE_NAME, SCAN_FILE_NAME, THUMBNAIL_FILE_NAMES, is_case_directory
from covidapp.core.files import back_up_file
from covidapp.errors import DataError
from covidapp.export import table
from covidapp.export.cohort_page import write_cohort_page
from covidapp.export.lesion_table import write_lesion_table
from covidapp.export.masks import MASK_FILE_NAMES
from covidapp.export.skipped_files import write_skipped_files
from covidapp.readers.csv_table import read_csv_table
from covidapp.readers.pairing import MaskFile, find_map_name, find_mask_files, normalize_path


def write_results(
    rows: Sequence[table.ResultRow],
    skipped_files: Sequence[tuple[str, str]],
    directory: Path,
    *,
    identify: bool = False,
) -> None:
    """Write results.csv, lesions.csv, index.html and passed-over.csv.

    Parameters
    ----------
    rows, skipped_files
        A row for each case, and (input, reason) for each file that belongs to none.
    directory
        The output directory. A results.csv with cases that `rows` lacks, or with added columns, is backed up first.
    identify
        Include the identity columns.
    """
    write_tables(rows, directory, identify=identify)
    write_skipped_files(skipped_files, directory)


def write_tables(rows: Sequence[table.ResultRow], directory: Path, *, identify: bool = False) -> None:
    """Like `write_results`, but leave passed-over.csv as it is."""
    _back_up_previous_table(directory / table.FILE_NAME, {row["case"] for row in rows if row["status"] == "ok"})
    table.write_csv(rows, table.list_columns(identify=identify), directory / table.FILE_NAME)
    write_lesion_table(rows, directory)
    write_cohort_page(rows, directory)


def is_results_directory(directory: Path) -> bool:
    """Return whether `directory` has a results.csv with covidapp's columns. Other programs use that name too."""
    try:
        read_results(directory)
    except (OSError, DataError):
        return False
    return True


def read_results(directory: Path, file_name: str = table.FILE_NAME) -> list[dict[str, str]]:
    """Return the rows of results.csv as text. A table without covidapp's columns raises a `DataError`."""
    return read_csv_table(directory / file_name, {"input": (), "case": (), "status": ()}, lambda cells, _: cells)


def list_masks(directory: Path) -> list[MaskFile]:
    """Return the mask files in `directory`. In a results directory, each is named after its case's input."""
    if not is_results_directory(directory):
        return find_mask_files(directory)
    return [
        mask._replace(name=normalize_path(row["input"]))
        for row in read_results(directory)
        for mask in list_case_masks(directory, row)
    ]


def list_case_masks(directory: Path, row: dict[str, str]) -> list[MaskFile]:
    """Return the mask files of the case in `row`. One that the user added overrides the generated one.

    Raises
    ------
    DataError
        If the name of an added mask file does not identify its label map.
    """
    case_directory = directory / Path(row["case"]).name
    if not is_case_directory(case_directory):
        return []
    added_masks = list_added_masks(case_directory)
    overridden_names = {mask.map_name for mask in added_masks}
    return added_masks + [
        mask
        for mask in _list_files(case_directory)
        if mask.path.name in MASK_FILE_NAMES and mask.map_name not in overridden_names
    ]


def list_added_masks(case_directory: Path) -> list[MaskFile]:
    """Return the mask files that the user added to a case. Errors are those of `list_case_masks`."""
    added_masks = []
    for mask in _list_files(case_directory):
        if mask.path.name in (*MASK_FILE_NAMES, *THUMBNAIL_FILE_NAMES, PROBABILITY_FILE_NAME, SCAN_FILE_NAME):
            continue
        if name := find_map_name(mask.path.name):
            added_masks.append(mask._replace(map_name=name, has_mask_suffix=True))
        elif mask.path.suffix.lower() not in (".dcm", ".jpg", ".jpeg"):
            raise DataError(f"It cannot be told what {mask.path} is a mask of. Put lesions or lungs in its name.")
    return added_masks


def _list_files(case_directory: Path) -> list[MaskFile]:
    return [mask for mask in find_mask_files(case_directory) if mask.path.parent == case_directory]


def _back_up_previous_table(path: Path, case_ids: set[str]) -> None:
    """Back up the table at `path` if it has analysed cases that are not in `case_ids`, or unknown columns."""
    if not path.exists():
        return
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        reader = csv.DictReader(file)
        is_superseded = set(reader.fieldnames or ()) <= set(table.list_columns(identify=True)) and all(
            row.get("case") in case_ids or row.get("status") == "refused" for row in reader
        )
    if not is_superseded:
        back_up_file(path)
