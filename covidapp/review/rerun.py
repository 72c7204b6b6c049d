"""Carrying decisions over to a rerun of `analyze`, in which other options or weights give a scan a new case id."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from covidapp.core.scan import Scan
from covidapp.errors import DataError
from covidapp.export import table
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.export.record_types import Record, ReviewRecord, ReviewStatus
from covidapp.export.results_directory import read_results
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.prepare import rotate_masks
from covidapp.review.cases import find_changed_slices, open_stored_case, read_stored_masks, replace_masks
from covidapp.review.decisions import finish_pending_decision, write_decision


def carry_over_decision(
    case_directory: Path, record: Record, input_cell: str, read_scan: Callable[[], Scan], weights: ModelRegistry
) -> Record:
    """Apply the latest decision on the same scan from another case in the results directory, with its masks.

    Masks that the user passed to this run take precedence: a decision on other masks is not carried over to them,
    unless it is an exclusion.

    Parameters
    ----------
    case_directory, record
        A complete case of this run, and its result.json.
    input_cell
        Its `input` in results.csv.
    read_scan, weights
        Used only if there is a decision to carry over.

    Returns
    -------
    The case's result.json, which is `record` if nothing was carried over.
    """
    decisions = _find_decisions(case_directory.parent, record, input_cell)
    latest = max(decisions, key=lambda decision: (decision[0], decision[1]["time"]), default=None)
    if latest is None or (record["review"] and record["review"]["time"] >= latest[1]["time"]):
        return record
    _, review, reviewed_directory = latest
    scan, is_excluded = read_scan(), review["status"] == ReviewStatus.EXCLUDED
    analysis = open_stored_case(case_directory, scan, weights).original
    masks = read_stored_masks(reviewed_directory, scan)
    if record["mask_agreement"]:
        if not is_excluded and find_changed_slices(analysis.masks, masks):
            return record
    elif not is_excluded or read_record(reviewed_directory)["edited_slices"]:
        analysis = replace_masks(analysis, rotate_masks(masks, -analysis.prepared.orientation.rotation_count), weights)
    return write_decision(case_directory, analysis, review)


def _find_decisions(directory: Path, record: Record, input_cell: str) -> Iterator[tuple[bool, ReviewRecord, Path]]:
    """Yield, for each decision on the scan of `record`: whether its `input` is the same, the decision and its case."""
    paths = sorted(directory.glob(table.FILE_NAME.replace(".", "*.")))
    reviewed_cases = _index_reviewed_cases(tuple((path, path.stat().st_mtime_ns) for path in paths))
    for other_input, case_id in reviewed_cases.get(Path(input_cell).name, ()):
        with suppress(FileNotFoundError, *MALFORMED_RECORD_ERRORS):
            finish_pending_decision(directory / case_id)
            other, has_same_input = read_record(directory / case_id), other_input == input_cell
            # Records before 0.5.0 have no fingerprint.
            fingerprints = (record["scan"]["fingerprint"], *([""] if has_same_input else []))
            is_same_scan = other["scan"]["fingerprint"] in fingerprints and other["slices"] == record["slices"]
            if other["review"] and is_same_scan:
                yield has_same_input, other["review"], directory / case_id


@lru_cache(1)
def _index_reviewed_cases(tables: tuple[tuple[Path, int], ...]) -> dict[str, set[tuple[str, str]]]:
    """Map each input's file name to the (input, case) of its reviewed rows. `tables` has (path, mtime) pairs."""
    reviewed_cases = defaultdict(set)
    for path, _ in tables:
        with suppress(DataError):
            for cells in read_results(path.parent, path.name):
                if cells["review_status"]:
                    reviewed_cases[Path(cells["input"]).name].add((cells["input"], Path(cells["case"]).name))
    return reviewed_cases
