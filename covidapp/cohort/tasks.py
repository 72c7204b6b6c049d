"""Analysing a cohort into one output directory. An interrupted run can be resumed."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from covidapp.core.files import compute_sha256, write_atomically
from covidapp.core.temporary import TemporaryDirectory
from covidapp.core.threads import map_slices
from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.export import table
from covidapp.export.case_output import write_case
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.export.record_types import Record, ReviewRecord
from covidapp.models.manifest import MANIFEST_FILE_NAME
from covidapp.models.weights import load_weights
from covidapp.pipeline.options import Options
from covidapp.pipeline.run import analyze_scan
from covidapp.pipeline.user_masks import read_user_masks
from covidapp.readers import limits
from covidapp.readers.case import Case, translate_file_errors
from covidapp.readers.identity import read_file_identity
from covidapp.readers.pairing import list_structure_files
from covidapp.readers.size_estimate import estimate_voxel_count
from covidapp.review.cases import ORIGINAL_DIRECTORY_NAME, open_stored_case
from covidapp.review.decisions import finish_pending_decision, write_decision
from covidapp.review.rerun import carry_over_decision
from covidapp.version import VERSION

CASE_ID_LENGTH = 16
MAX_HASHED_BYTES = 2**30
# The peak of an analysis, with a margin for float voxels and the published chain; and what each mask file adds.
BYTES_PER_VOXEL, BYTES_PER_MASK_VOXEL = 6, 2
CRASH_MESSAGE = "The decoder crashed or ran out of memory on this case. A file is probably damaged."
DAMAGED_REVIEW_MESSAGE = (
    "The case was reviewed, but its result.json is missing or damaged. To analyse it again, move its directory away."
)


class CaseTask(NamedTuple):
    """A case, and the paths of its user-supplied masks by label map name."""

    case: Case
    mask_paths: dict[str, Path]

    def estimate_memory_bytes(self) -> int:
        return (BYTES_PER_VOXEL + BYTES_PER_MASK_VOXEL * len(self.mask_paths)) * estimate_voxel_count(self.case)


@dataclass(frozen=True)
class CohortJob:
    """The settings of a run. Calling it with a task analyses that case, and returns its row of results.csv."""

    output_directory: Path
    weights_directory: Path
    options: Options = Options()
    series_number: int | None = None
    write_seg: bool = False
    write_stages: bool = False
    include_identity: bool = False
    write_probabilities: bool = False

    def __call__(self, task: CaseTask) -> table.ResultRow:
        case, case_id = task.case, self.compute_case_id(task)
        try:
            with translate_file_errors():
                files = [] if case.problem else [*case.files, *_list_mask_files(task)]
                case_id = self.compute_case_id(task, _compute_content_checksums(files))
            directory = self.output_directory / case_id
            record = self._load_or_analyze_case(task, directory)
            with translate_unexpected_errors():
                read_scan, weights = partial(case.read, self.series_number), load_weights(self.weights_directory)
                record = carry_over_decision(directory, record, table.escape_path_cell(case.input), read_scan, weights)
            row = table.build_row(record)
        except ScanError as error:
            row = table.build_rejected_row(case_id, str(error))
        return self._add_identity_columns(case, row)

    def build_crash_row(self, task: CaseTask) -> table.ResultRow:
        return self._add_identity_columns(
            task.case, table.build_rejected_row(self.compute_case_id(task), CRASH_MESSAGE)
        )

    def compute_case_id(self, task: CaseTask, checksums: Sequence[str] = ()) -> str:
        """Hash everything that affects the result, so that no case directory is overwritten or wrongly reused."""
        settings = (
            VERSION,
            self.options,
            self.series_number,
            self.write_seg,
            self.write_stages,
            compute_sha256(self.weights_directory / MANIFEST_FILE_NAME),
            *(["sampled"] if self.options.sampled else []),
            *(["probabilities"] if self.write_probabilities else []),
        )
        case = task.case
        identity = os.path.realpath(case.input), checksums, list(task.mask_paths), case.flags, case.problem, settings
        return hashlib.sha256(ascii(identity).encode()).hexdigest()[:CASE_ID_LENGTH]

    def _add_identity_columns(self, case: Case, row: table.ResultRow) -> table.ResultRow:
        """Read the identity from the input on every run, since case directories do not store it."""
        if self.include_identity and case.study:
            selected_series = [series for series in case.study if series.number == row.get("series_number")]
            row |= table.build_identity_cells(read_file_identity((selected_series or case.study)[0].headers[0].path))
        return table.build_source_cells(case.input, self.output_directory) | row

    def _load_or_analyze_case(self, task: CaseTask, directory: Path) -> Record:
        """A case is complete if it has result.json. Then only its missing files are rewritten, which keeps edits."""
        try:
            finish_pending_decision(directory)
            record = read_record(directory)
        except (FileNotFoundError, *MALFORMED_RECORD_ERRORS):
            if (directory / ORIGINAL_DIRECTORY_NAME).exists():
                raise ScanError(DAMAGED_REVIEW_MESSAGE) from None
            return self._analyze_case(task, directory, directory.name)
        if missing_names := [name for name in record["files"] if not _has_content(directory / name)]:
            if record["review"] and record["edited_slices"]:
                return self._restore_corrected_case(task, directory, record["review"])
            temporary_directory = TemporaryDirectory()
            self._analyze_case(task, temporary_directory.path, directory.name, record["review"])
            for name in (name for name in missing_names if (temporary_directory.path / name).is_file()):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(directory / name) as temporary_path:
                    shutil.copyfile(temporary_directory.path / name, temporary_path)
        return record

    def _restore_corrected_case(self, task: CaseTask, directory: Path, review: ReviewRecord) -> Record:
        """Rewrite a case from its stored masks, since the models' masks would contradict its measurements."""
        with translate_unexpected_errors():
            scan = task.case.read(self.series_number)
            analysis = open_stored_case(directory, scan, load_weights(self.weights_directory)).current
        return write_decision(directory, analysis, review)

    def _analyze_case(
        self, task: CaseTask, directory: Path, case_id: str, review: ReviewRecord | None = None
    ) -> Record:
        with translate_unexpected_errors():
            scan = task.case.read(self.series_number)
            user_masks = read_user_masks(scan, task.mask_paths)
            analysis = analyze_scan(
                scan,
                self.options,
                load_weights(self.weights_directory),
                user_masks=user_masks,
                probabilities=self.write_probabilities,
            )
        return write_case(
            analysis,
            directory,
            case=case_id,
            seg=self.write_seg,
            stages=self.write_stages,
            in_cohort=True,
            review=review,
        )


def _list_mask_files(task: CaseTask) -> list[Path]:
    paths = task.mask_paths.values()
    return [file for path in paths for file in (list_structure_files(path).values() if path.is_dir() else [path])]


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _compute_content_checksums(files: Sequence[Path]) -> list[str]:
    """Use size and modification time for very large cases, so that one over the limits is rejected unread."""
    is_hashable = len(files) <= limits.MAX_SLICES and sum(file.stat().st_size for file in files) < MAX_HASHED_BYTES
    return map_slices(
        compute_sha256 if is_hashable else lambda file: f"{file.stat().st_size} {file.stat().st_mtime_ns}", files
    )
