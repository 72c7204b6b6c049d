"""Tolerant parsing of CSV files that spreadsheet programs export."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

from charset_normalizer import from_bytes

from covidapp.errors import DataError

Item = TypeVar("Item")

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t|"
# A title, a note or Excel's "sep=" line may precede the header row.
MAX_TITLE_LINES = 20


def read_csv_table(
    path: Path,
    required_columns: Mapping[str, Sequence[str]],
    parse: Callable[[dict[str, str], Path], Item],
    *,
    min_column_count: int = 1,
) -> list[Item]:
    """Parse the non-empty rows of a CSV file, detecting its encoding, separator and header row.

    Parameters
    ----------
    path
        The CSV file.
    required_columns
        Maps the name of each required column to its accepted aliases, in order of preference.
    parse
        Called with a row's cells, keyed by lower-case column name, and the file's directory. A missing column gives "".
    min_column_count
        The number of names that a line needs to be the header row. It tells the header from a one-word title.

    Returns
    -------
    The results of `parse`, in row order.

    Raises
    ------
    DataError
        If the file is not CSV, lacks a required column, or `parse` raises `ValueError` for a row.
    """
    decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise DataError(f"{path} is not text. Save it as CSV UTF-8.")
    text, items = str(decoded), []
    try:
        separator, header_line_number, column_names = _find_header(path, text, required_columns, min_column_count)
        resolved_names = {
            name: next(alias for alias in (name, *aliases) if alias in column_names)
            for name, aliases in required_columns.items()
        }
        for line_number, line in _iterate_lines(text, separator):
            if line_number <= header_line_number or _normalize_column_names(line) == column_names:
                continue
            try:
                if any(line[len(column_names) :]):
                    raise ValueError("there are more cells than columns")
                cells = defaultdict(str, zip_longest(column_names, line[: len(column_names)], fillvalue=""))
                items.append(parse(cells | {name: cells[alias] for name, alias in resolved_names.items()}, path.parent))
            except ValueError as error:
                raise DataError(f"{path}, line {line_number}: {error}.") from None
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file: {error}.") from None
    return items


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.lower())


def _find_header(
    path: Path, text: str, required_columns: Mapping[str, Sequence[str]], min_column_count: int
) -> tuple[str, int, list[str]]:
    """Return the separator, line number and column names of the first line that has the required columns."""
    for separator in _SEPARATORS:
        for _, (line_number, line) in zip(range(MAX_TITLE_LINES), _iterate_lines(text, separator), strict=False):
            column_names = _normalize_column_names(line)
            has_required = all({name, *aliases} & set(column_names) for name, aliases in required_columns.items())
            if has_required and sum(map(bool, column_names)) >= min_column_count:
                if duplicates := [name for name in column_names if name and column_names.count(name) > 1]:
                    raise DataError(f"{path} has the column '{duplicates[0]}' twice.")
                return separator, line_number, column_names
    expected = [f"'{name}'" for name in required_columns]
    if len(expected) < min_column_count:
        expected.append(f"at least {min_column_count - len(expected)} more")
    raise DataError(f"The first line of {path} must name the columns {' and '.join(expected)}.")


def _iterate_lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for line in reader:
        if any(cells := [cell.strip() for cell in line]):
            yield reader.line_num, cells


def _normalize_column_names(line: list[str]) -> list[str]:
    return list(map(normalize_column_name, line))
