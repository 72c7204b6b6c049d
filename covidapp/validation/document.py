"""Writing a report: one self-contained page, with each table also as CSV and each figure also as PNG and PDF."""

import base64
import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from covidapp.core.case_directory import REPORT_FILE_NAME
from covidapp.core.files import back_up_file, write_atomically
from covidapp.export.table import CsvRow
from covidapp.render.templating import render_template
from covidapp.validation.plots import Plot
from covidapp.validation.rows import format_csv_cell, list_columns
from covidapp.validation.tables import Table

_FILE_LINK = re.compile(r'<a download href="((?:tables/|figures/)?[\w-]+\.(?:csv|png|pdf))">')


class Document(NamedTuple):
    """The content of a report.

    Attributes
    ----------
    sections
        The tables and figures under each heading. Empty ones are omitted.
    data_tables
        Unformatted rows by file stem, which the page only links to.
    links
        The relative addresses of other reports, by their titles.
    """

    title: str
    notes: Sequence[str]
    sections: Mapping[str, Sequence[Table | Plot]]
    methods: Sequence[str]
    references: Sequence[str]
    data_tables: Mapping[str, Sequence[CsvRow]]
    links: Mapping[str, str] = {}


def write_document(document: Document, directory: Path) -> None:
    """Write report.html and its files into `directory`.

    The files of an earlier report there are deleted. Any other file that would be overwritten is backed up first.
    """
    directory.mkdir(parents=True, exist_ok=True)
    _delete_previous_report(directory)
    sections = {
        heading: selected
        for heading, items in document.sections.items()
        if (selected := [item for item in items if (item.rows if isinstance(item, Table) else item.panels)])
    }
    data_tables = {name: rows for name, rows in document.data_tables.items() if rows}
    for name, rows in data_tables.items():
        columns = list_columns(rows)
        _write_table([columns, *([row.get(column) for column in columns] for row in rows)], directory / f"{name}.csv")
    images = {}
    for item in (item for items in sections.values() for item in items):
        if isinstance(item, Table):
            _write_table([item.columns, *item.rows], directory / "tables" / f"{item.name}.csv")
        else:
            paths = [_reserve_path(directory / "figures" / f"{item.name}.{suffix}") for suffix in ("png", "pdf")]
            item.save_figure(paths)
            images[item.name] = base64.b64encode(paths[0].read_bytes()).decode()
    page = render_template(
        "validation/templates/report.html",
        document=document._replace(sections=sections, data_tables=data_tables),
        images=images,
    )
    with write_atomically(_reserve_path(directory / REPORT_FILE_NAME)) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _write_table(rows: Iterable[Iterable[object]], path: Path) -> None:
    with (
        write_atomically(_reserve_path(path)) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(format_csv_cell, row) for row in rows)


def _reserve_path(path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    if path.exists():
        back_up_file(path)
    return path


def _delete_previous_report(directory: Path) -> None:
    report = directory / REPORT_FILE_NAME
    if report.exists() and (names := _FILE_LINK.findall(report.read_text(encoding="utf-8", errors="replace"))):
        for name in (*names, REPORT_FILE_NAME):
            (directory / name).unlink(missing_ok=True)
