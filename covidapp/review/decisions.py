"""Writing a decision into a case's directory, as one transaction."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from covidapp.core.case_directory import RECORD_FILE_NAME, SEG_FILE_NAME
from covidapp.core.files import back_up_file
from covidapp.core.flags import FlagCode
from covidapp.export.case_output import write_case
from covidapp.export.masks import MASK_FILE_NAMES
from covidapp.export.record import read_record, write_record
from covidapp.export.record_types import Record, ReviewRecord, ReviewStatus
from covidapp.pipeline.analysis import Analysis
from covidapp.review.cases import (
    ORIGINAL_DIRECTORY_NAME,
    find_added_corrections,
    find_changed_slices,
    find_edited_slices,
    get_original_directory,
    read_stored_masks,
)

# The files of a committed decision wait here until they are moved into the case's directory.
PENDING_DIRECTORY_NAME = ".pending"
# Mask files that the user added are moved here once a decision includes them, since they would override it.
IMPORTED_DIRECTORY_NAME = "imported"


def write_decision(case_directory: Path, analysis: Analysis, review: ReviewRecord) -> Record:
    """Replace a case's masks, report and result.json with those of `analysis`, and keep the original masks.

    Parameters
    ----------
    case_directory
        A complete case.
    analysis
        Its analysis, with any corrections.
    review
        The decision. Unless its status is `excluded`, the masks determine whether it is `accepted` or `corrected`.

    Returns
    -------
    The new content of result.json.
    """
    finish_pending_decision(case_directory)
    # Raises now if the added files are ambiguous, and not after the decision is committed.
    find_added_corrections(case_directory)
    previous, original_directory = read_record(case_directory), get_original_directory(case_directory)
    changed_slices = find_changed_slices(read_stored_masks(original_directory, analysis.scan), analysis.masks)
    changed_slices |= find_edited_slices(analysis, read_record(original_directory))
    if changed_slices != set(analysis.edited_slices):
        analysis = replace(analysis, edited_slices=tuple(sorted(changed_slices)))
    if review["status"] != ReviewStatus.EXCLUDED:
        review = review | {"status": ReviewStatus.CORRECTED if analysis.edited_slices else ReviewStatus.ACCEPTED}
    if original_directory == case_directory:
        with _write_directory_atomically(case_directory / ORIGINAL_DIRECTORY_NAME) as directory:
            for name in (RECORD_FILE_NAME, *MASK_FILE_NAMES):
                if (case_directory / name).exists():
                    shutil.copyfile(case_directory / name, directory / name)
    has_seg = SEG_FILE_NAME in previous["files"] or any(flag["code"] == FlagCode.NO_SEG for flag in previous["flags"])
    with _write_directory_atomically(case_directory / PENDING_DIRECTORY_NAME) as directory:
        record = write_case(analysis, directory, case=previous["case"], seg=has_seg, in_cohort=True, review=review)
        # The stages and the probability map do not depend on the masks, and stay.
        unchanged_names = [name for name in previous["files"] if name not in (*MASK_FILE_NAMES, SEG_FILE_NAME)]
        record["files"] = list(dict.fromkeys([*record["files"], *unchanged_names]))
        write_record(record, directory)
    finish_pending_decision(case_directory)
    return record


def finish_pending_decision(case_directory: Path) -> None:
    """Move the files of a committed decision into `case_directory`. After an interruption it can be called again."""
    pending_directory = case_directory / PENDING_DIRECTORY_NAME
    if not pending_directory.is_dir():
        return
    if (pending_directory / RECORD_FILE_NAME).exists():
        for name in {*MASK_FILE_NAMES, SEG_FILE_NAME}.difference(read_record(pending_directory)["files"]):
            (case_directory / name).unlink(missing_ok=True)
        for path in find_added_corrections(case_directory).values():
            target = case_directory / IMPORTED_DIRECTORY_NAME / path.name
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                back_up_file(target)
            path.replace(target)
    for path in sorted(pending_directory.iterdir(), key=lambda path: path.name == RECORD_FILE_NAME):
        path.replace(case_directory / path.name)
    pending_directory.rmdir()


@contextmanager
def _write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory, which is flushed to disk and renamed to `path` on success."""
    temporary_path = path.with_name(f".{path.name}.part")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir()
    try:
        yield temporary_path
        for file_path in temporary_path.iterdir():
            with file_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.rename(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
