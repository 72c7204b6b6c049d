"""A results directory under review. Each case's result.json holds its decision, and the cohort's files follow."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from filelock import FileLock

from covidapp.core.case_directory import RECORD_FILE_NAME
from covidapp.errors import DataError, OptionError, ScanError
from covidapp.export import table
from covidapp.export.cohort_page import sort_for_review
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record, write_record
from covidapp.export.record_types import Record, ReviewRecord, ReviewStatus
from covidapp.export.results_directory import is_results_directory, read_results, write_tables
from covidapp.models.weights import ModelRegistry, WeightsSource, load_weights
from covidapp.pipeline.analysis import Analysis
from covidapp.review.cases import OpenedCase, open_stored_case
from covidapp.review.decisions import finish_pending_decision, write_decision
from covidapp.review.scans import read_case_scan

LOCK_FILE_NAME = ".review.lock"
MISSING_CASE_MESSAGE = "The case's directory is missing or damaged. Run `covidapp analyze` again."


class ReviewDirectory:
    """The cases of a directory that `analyze` wrote. Several threads and processes may use it at once.

    Parameters
    ----------
    directory
        The results directory.
    weights
        The weights that analysed it, as for `covidapp.analyze`.

    Raises
    ------
    DataError
        If `directory` has no results.csv.
    """

    def __init__(self, directory: str | os.PathLike[str], weights: WeightsSource | ModelRegistry = None) -> None:
        self.directory, self.weights = Path(directory).resolve(), load_weights(weights)
        if not is_results_directory(self.directory):
            raise DataError(f"{directory} has no {table.FILE_NAME}. Give a directory that `covidapp analyze` wrote.")
        self._lock = FileLock(self.directory / LOCK_FILE_NAME)
        # By case id: the inode and modification time of result.json, and its row.
        self._row_cache: dict[str, tuple[tuple[int, int], table.ResultRow]] = {}
        with self._lock:
            # A process may have stopped between writing a decision and writing results.csv.
            stored_statuses = [cells["review_status"] for cells in read_results(self.directory)]
            if stored_statuses != [row.get("review_status", "") for row in self._build_rows()]:
                self._write_tables()

    def list_cases(self) -> list[table.ResultRow]:
        """Return the rows of results.csv, those to review first. Only a row with the `status` "ok" can be opened."""
        with self._lock:
            return sort_for_review(self._build_rows())

    def open_case(self, case_id: str) -> OpenedCase:
        """Read a case's scan again, and rebuild its analysis without and with the stored corrections.

        Raises
        ------
        OptionError
            If results.csv has no analysed case `case_id`.
        ScanError
            If its scan or masks are missing or have changed.
        WeightsError
            If it was analysed with other weights.
        DataError
            If the user added a mask file whose name states no label map.
        """
        with self._lock:
            cells, record = self._find_case(case_id)
        scan = read_case_scan(self.directory, cells, record)
        with self._lock:
            return open_stored_case(self.directory / case_id, scan, self.weights)

    def save_decision(
        self, case_id: str, status: str, reviewer: str = "", analysis: Analysis | None = None
    ) -> table.ResultRow:
        """Store a decision, which replaces any earlier one, and update the case's and the cohort's files.

        Parameters
        ----------
        case_id
            The `case` of a row.
        status
            A `ReviewStatus`. Unless it is `excluded`, the masks determine whether `accepted` or `corrected` is stored.
        reviewer
            The reviewer's name.
        analysis
            An analysis from `open_case`, with any corrections. The default is its `current` one. A case whose scan is
            missing can still be excluded.

        Returns
        -------
        The case's new row.

        Raises
        ------
        OptionError
            If `status` or `case_id` is unknown, or `analysis` is of another scan.
        ScanError, WeightsError, DataError
            As for `open_case`.
        OSError
            If a file cannot be written. The case then has either its previous decision or the new one.
        """
        if status not in tuple(ReviewStatus):
            raise OptionError(f"There is no review status '{status}'. Choose from: {', '.join(ReviewStatus)}.")
        try:
            analysis = analysis or self.open_case(case_id).current
        except ScanError:
            if status != ReviewStatus.EXCLUDED:
                raise
        with self._lock:
            _, record = self._find_case(case_id)
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            review = ReviewRecord(status=ReviewStatus(status), reviewer=" ".join(reviewer.split()), time=time)
            if analysis is None:
                write_record(record | {"review": review}, self.directory / case_id)
            elif record["scan"]["fingerprint"] in ("", analysis.scan.compute_fingerprint()):
                write_decision(self.directory / case_id, analysis, review)
            else:
                raise OptionError(f"The analysis is not of the scan of case {case_id}.")
            return next(row for row in self._write_tables() if row["case"] == case_id)

    def _find_case(self, case_id: str) -> tuple[dict[str, str], Record]:
        for cells in read_results(self.directory):
            if cells["status"] == "ok" and cells["case"] == case_id == Path(case_id).name:
                try:
                    finish_pending_decision(self.directory / case_id)
                    return cells, read_record(self.directory / case_id)
                except (FileNotFoundError, *MALFORMED_RECORD_ERRORS) as error:
                    raise ScanError(MISSING_CASE_MESSAGE) from error
        raise OptionError(f"{table.FILE_NAME} has no analysed case with this id.")

    def _write_tables(self) -> list[table.ResultRow]:
        rows = self._build_rows()
        write_tables(rows, self.directory, identify=any(table.IDENTITY_COLUMNS[0] in row for row in rows))
        return rows

    def _build_rows(self) -> list[table.ResultRow]:
        """Take from results.csv only the cells that result.json must not hold."""
        rows = []
        for cells in read_results(self.directory):
            source_cells = {
                name: table.escape_text_cell(cells[name]) for name in table.IDENTITY_COLUMNS if name in cells
            } | {name: table.escape_path_cell(cells[name]) for name in table.SOURCE_COLUMNS}
            if cells["status"] == "ok":
                row = self._load_row(Path(cells["case"]).name)
            else:
                row = table.build_rejected_row(cells["case"], cells["message"])
            rows.append(row | cast(table.ResultRow, source_cells))
        return rows

    def _load_row(self, case_id: str) -> table.ResultRow:
        try:
            finish_pending_decision(self.directory / case_id)
            file_status = (self.directory / case_id / RECORD_FILE_NAME).stat()
            version = file_status.st_ino, file_status.st_mtime_ns
            if case_id not in self._row_cache or self._row_cache[case_id][0] != version:
                self._row_cache[case_id] = version, table.build_row(read_record(self.directory / case_id))
        except (FileNotFoundError, *MALFORMED_RECORD_ERRORS):
            return table.build_rejected_row(case_id, MISSING_CASE_MESSAGE)
        return self._row_cache[case_id][1]
