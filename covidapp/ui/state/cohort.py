"""A results directory under review, in the role of a session's upload."""

from functools import partial
from pathlib import Path

from covidapp.errors import CovidappError, ScanError
from covidapp.export.table import ResultRow
from covidapp.readers.case import Case
from covidapp.review.cases import OpenedCase
from covidapp.review.directory import ReviewDirectory
from covidapp.ui.state.upload import DiscoveredCases, Upload, UploadedCase


class ReviewedCohort(Upload):
    """`rows` has the rows of results.csv by the ids of `cases`. A decision does not change their order."""

    is_stored = True

    def __init__(self, directory: ReviewDirectory) -> None:
        super().__init__()
        self.directory, self.path = directory, directory.directory
        self.rows: dict[str, ResultRow] = {}
        for row in directory.list_cases():
            case = UploadedCase(
                Case(Path(row["input"]), problem="" if row["status"] == "ok" else row["message"]), row["input"]
            )
            if not case.case.problem:
                case.open_stored = partial(self._open_case, row["case"])
            self.cases[(case.id,)], self.rows[case.id] = case, row
        self._all_cases = DiscoveredCases(list(self.cases.values()), {})

    def discover_cases(self, stack: bool) -> DiscoveredCases:
        return self._all_cases

    def reload_rows(self) -> None:
        """Read the decisions again, including those of other reviewers."""
        rows_by_case = {row["case"]: row for row in self.directory.list_cases() if row["status"] == "ok"}
        self.rows = {case_id: rows_by_case.get(row["case"], row) for case_id, row in self.rows.items()}

    def list_undecided_ids(self) -> list[str]:
        return [case_id for case_id, row in self.rows.items() if row["status"] == "ok" and not row.get("review_status")]

    def _open_case(self, stored_id: str) -> OpenedCase:
        try:
            return self.directory.open_case(stored_id)
        except CovidappError as error:
            # As an error of this case, it leaves the others available.
            raise ScanError(str(error)) from error
