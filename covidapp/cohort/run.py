"""Running a cohort from its inputs to its tables, for `analyze`, `benchmark` and `covidapp.analyze_cohort`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from covidapp.cohort.tasks import CaseTask, CohortJob
from covidapp.cohort.user_masks import MaskFinder
from covidapp.cohort.workers import run_isolated
from covidapp.export import lesion_table, table
from covidapp.export.results_directory import write_results
from covidapp.readers.csv_table import read_csv_table
from covidapp.readers.find import expand_archives, list_cases
from covidapp.validation.rows import convert_numeric_columns, select_data_frame

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class CohortResult:
    """The result of `covidapp.analyze_cohort`. As a path, it is its output `directory`."""

    directory: Path
    analyzed_count: int
    rejected_count: int
    skipped_file_count: int

    def __fspath__(self) -> str:
        return str(self.directory)

    def to_pandas(self, table_name: str = "results") -> "DataFrame":
        """Read the table "results" or "lesions" from `directory`. Raises `OptionError` for another name."""
        file_names = {"results": table.FILE_NAME, "lesions": lesion_table.FILE_NAME}
        return select_data_frame(
            {name: partial(self._read_rows, file) for name, file in file_names.items()}, table_name
        )

    def _read_rows(self, file_name: str) -> list[table.CsvRow]:
        return convert_numeric_columns(read_csv_table(self.directory / file_name, {"case": ()}, lambda cells, _: cells))


def run_cohort(
    job: CohortJob,
    inputs: Sequence[Path],
    mask_sources: Mapping[str, Path],
    *,
    stack: bool,
    worker_count: int | None,
    format_row: Callable[[table.ResultRow], str] | None = None,
    excluded_directory: Path | None = None,
) -> CohortResult:
    """Analyse every case in `inputs`, and write the cohort's tables.

    Parameters
    ----------
    mask_sources
        The file or directory of the user's masks, by label map.
    worker_count
        The number of worker processes. None analyses the cases in this process.
    format_row
        Returns the line to print for a finished case.
    excluded_directory
        It is not searched for cases. The default is the output directory.
    """
    excluded_directory = excluded_directory or job.output_directory
    cases = [case for path in inputs for case in list_cases(path, stack=stack, excluded_directory=excluded_directory)]
    finder = MaskFinder(mask_sources, inputs)
    cases = finder.skip_mask_files(cases)
    finder.pair_cases(cases, stack=stack)
    job.output_directory.mkdir(parents=True, exist_ok=True)
    skipped: list[tuple[str, str]] = []

    def iterate_tasks() -> Iterator[CaseTask]:
        for case in expand_archives(cases, stack=stack):
            if case.passed_over:
                skipped.append((table.escape_path_cell(case.input), case.problem))
            else:
                yield finder.create_task(case)

    rows, tasks = [], iterate_tasks()
    results = (
        run_isolated(job, tasks, worker_count, job.build_crash_row, CaseTask.estimate_memory_bytes)
        if worker_count
        else (job(task) for task in tasks)
    )
    case_count = sum(not case.passed_over for case in cases)
    with tqdm(total=case_count, unit=" cases", leave=False, disable=None) as progress_bar, closing(results):
        for row in results:
            rows.append(row)
            if format_row:
                progress_bar.write(format_row(row))
            # An archive counts as one case until it is unpacked.
            progress_bar.total = max(progress_bar.total, len(rows))
            progress_bar.update()
    write_results(rows, skipped, job.output_directory, identify=job.include_identity)
    rejected_count = sum(row["status"] != "ok" for row in rows)
    return CohortResult(job.output_directory, len(rows) - rejected_count, rejected_count, len(skipped))
