"""The data tables of a validation, as rows: their numeric columns, their CSV form and their pandas form."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import isnan
from typing import TYPE_CHECKING

from covidapp.errors import OptionError
from covidapp.export.table import CsvRow, escape_text_cell

if TYPE_CHECKING:
    from pandas import DataFrame

DECIMALS = 6
# Without leading zeros, and short enough for a float, so that an id stays text.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e-\d+)?")
_ID_COLUMNS = ("input", "case", "patient_id", "weights_id")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def list_columns(rows: Sequence[CsvRow]) -> list[str]:
    """Return the keys of all `rows`, in the order of the row that has the most."""
    return list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))


def convert_numeric_columns(rows: Sequence[CsvRow]) -> list[CsvRow]:
    """Return `rows` with the same keys, None for empty cells, and numbers in each column whose text is all numeric."""
    columns = {}
    for name in list_columns(rows):
        cells = [None if row.get(name) == "" else row.get(name) for row in rows]
        if name not in _ID_COLUMNS and all(is_number(cell) for cell in cells if isinstance(cell, str)):
            cells = [_parse_number(cell) if isinstance(cell, str) else cell for cell in cells]
        columns[name] = cells
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def format_csv_cell(value: object) -> object:
    """Round a float, turn NaN into an empty cell, and escape text that a spreadsheet would evaluate."""
    if isinstance(value, float):
        return None if isnan(value) else round(value, DECIMALS)
    return escape_text_cell(value) if isinstance(value, str) and not is_number(value) else value


def select_data_frame(builders: Mapping[str, Callable[[], list[CsvRow]]], name: str) -> "DataFrame":
    """Return the rows that `builders[name]` gives. Raises `OptionError` for an unknown `name`."""
    from pandas import DataFrame  # Slow to import.

    if name not in builders:
        raise OptionError(f"There is no table '{name}'. Choose from: {', '.join(builders)}.")
    return DataFrame(builders[name]())


def _parse_number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)
