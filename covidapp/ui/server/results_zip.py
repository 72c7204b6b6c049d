"""The results as a zip archive with the layout of the command line's output directory."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from covidapp.core.flags import FlagCode
from covidapp.core.temporary import TemporaryDirectory
from covidapp.errors import ScanError
from covidapp.export import change, table
from covidapp.export.case_output import write_case
from covidapp.export.results_directory import write_results
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.follow_up import FollowUp
from covidapp.ui.state.upload import UploadedCase

ARCHIVE_NAME = "covidapp-results"
CHANGE_DIRECTORY_NAME = "change"


class ResultsZip(NamedTuple):
    """`missing_seg_reasons` say why cases lack a DICOM SEG that was requested."""

    archive: Path
    rows: list[table.ResultRow]
    missing_seg_reasons: list[str]


def write_results_zip(
    cases: Iterable[UploadedCase],
    get_analysis: Callable[[UploadedCase], Analysis],
    skipped_files: dict[str, str],
    output_directory: Path,
    *,
    include_seg: bool = False,
    follow_up: FollowUp | None = None,
) -> ResultsZip:
    """Write the archive into `output_directory`.

    Parameters
    ----------
    cases, get_analysis
        The cases, and a function that returns the analysis of one or raises `ScanError`.
    skipped_files
        The reason for each file that is no scan, by its name.
    include_seg
        Add a DICOM SEG to each case.
    follow_up
        If given, its output as from `covidapp compare` is added in change/.
    """
    rows: list[table.ResultRow] = []
    missing_seg_reasons, directory = set(), TemporaryDirectory()
    for case in cases:
        try:
            record = write_case(get_analysis(case), directory.path / case.id, seg=include_seg, in_cohort=True)
            missing_seg_reasons |= {flag["sentence"] for flag in record["flags"] if flag["code"] == FlagCode.NO_SEG}
            row = table.build_row(record)
        except ScanError as error:
            row = table.build_rejected_row(case.id, str(error))
        rows.append({"input": table.escape_path_cell(case.name), **row})
    write_results(
        rows, [(table.escape_path_cell(name), reason) for name, reason in skipped_files.items()], directory.path
    )
    if follow_up:
        change.write_change(follow_up, directory.path / CHANGE_DIRECTORY_NAME)
    archive = shutil.make_archive(str(output_directory / ARCHIVE_NAME), "zip", directory.path)
    directory.delete()
    return ResultsZip(Path(archive), rows, sorted(missing_seg_reasons))
