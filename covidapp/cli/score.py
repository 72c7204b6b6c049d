"""covidapp score"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from covidapp.api import score
from covidapp.cli.arguments import ExitStatus
from covidapp.core.case_directory import REPORT_FILE_NAME
from covidapp.errors import OptionError
from covidapp.export.table import write_rows
from covidapp.render.palette import LEGENDS

if TYPE_CHECKING:
    from covidapp.validation.study import Validation

HELP = "validate results against reference masks, classes and severity grades"
REFERENCE_HELP = "a reference mask, or a directory of them named as the cases"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "predicted",
        type=Path,
        metavar="PREDICTED",
        help="a directory that analyze wrote, a mask, or a directory of masks",
    )
    add("reference", type=Path, metavar="REFERENCE", nargs="?", help=REFERENCE_HELP)
    add_validation_arguments(parser)
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="write a report with tables and figures (default: print the scores as CSV)",
    )


def add_validation_arguments(parser: ArgumentParser) -> None:
    """Add the options that `score` and `benchmark` share."""
    add = parser.add_argument
    add(
        "--labels",
        type=Path,
        metavar="CSV",
        help="a table with a row for each case: its name (input), and any of its class (label), patient and grade",
    )
    add("--mask", choices=list(LEGENDS), help="what the reference masks show (default: by their names or content)")
    add("--group-by", metavar="COLUMN", help="also report subgroups, by a column of the label table or of results.csv")


def run_command(parsed: Namespace) -> ExitStatus:
    """Print the scores, or write the report. The status is `REJECTED` if a case or a mask could not be scored."""
    if parsed.group_by and not parsed.out:
        raise OptionError("--group-by needs --out, since only the report has subgroups.")
    validation = score(
        parsed.predicted,
        parsed.reference,
        labels=parsed.labels,
        mask=parsed.mask,
        group_by=parsed.group_by,
        out=parsed.out,
    )
    if not parsed.out:
        _print_tables(validation)
    return print_outcome(validation, parsed.out)


def print_outcome(validation: "Validation", output_directory: Path | None) -> ExitStatus:
    """Print the warnings, and the path of any report. Without a report, the printed table has the masks' errors."""
    mask_errors = validation.list_mask_errors() if output_directory else []
    for message in (*validation.warnings, *mask_errors, *validation.notes):
        print(f"covidapp: {message}", file=sys.stderr)
    if output_directory:
        print(f"Wrote {output_directory / REPORT_FILE_NAME}, with its tables and figures as separate files.")
    return ExitStatus.SUCCESS if validation.is_complete else ExitStatus.REJECTED


def _print_tables(validation: "Validation") -> None:
    from covidapp.validation import mask_scores
    from covidapp.validation.rows import format_csv_cell

    tables = []
    if validation.scored_pairs:
        tables.append((validation.list_mask_rows(), mask_scores.COLUMNS))
    if any(case.ground_truth for case in validation.cases):
        from covidapp.validation import class_scores  # Slow to import.

        tables.append((class_scores.build_rows(validation.labelled_results), class_scores.COLUMNS))
    if not tables:
        raise OptionError("The label table has only grades, which are scored in the report. Add --out DIR.")
    for index, (rows, columns) in enumerate(tables):
        print(end="\n" if index else "")
        cells = ({name: format_csv_cell(value) for name, value in row.items()} for row in rows)
        write_rows(cells, columns, sys.stdout, "\n")
