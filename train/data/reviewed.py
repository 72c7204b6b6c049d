"""A results directory that `covidapp review` has worked on, as a dataset. It is split by patient."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from covidapp.core.flags import FlagCode
from covidapp.core.labels import EFFUSION, LESIONS, LUNGS, Modality
from covidapp.core.scan import Scan
from covidapp.errors import DataError, ScanError
from covidapp.export.masks import get_mask_path
from covidapp.export.record import read_record
from covidapp.export.record_types import Record, ReviewStatus
from covidapp.export.results_directory import read_results
from covidapp.readers.identity import discard_placeholder, read_scan_identity
from covidapp.review.decisions import finish_pending_decision
from covidapp.review.scans import read_case_scan
from train.data import volumes
from train.data.dataset import DatasetRecord

APPROVED_STATUSES = (ReviewStatus.ACCEPTED, ReviewStatus.CORRECTED)
# The weights and their reports name the source, so it is not the directory's name.
SOURCE_NAME = "own reviewed cases"
# The fraction of the patients in `val`, and in `test`.
HELD_OUT_FRACTION = 0.2
MIN_PATIENT_COUNT = 3
# Training takes images as they are stored, so it would learn these lying on their side or inverted.
_UNUSABLE_CODES = {FlagCode.TURNED, FlagCode.NEGATIVE}


def load_reviewed_records(directory: Path, cache_directory: Path) -> list[DatasetRecord]:
    """Return the slices of the accepted and the corrected cases in `directory`, with their reviewed masks.

    A patient is identified by the column `patient` or `patient_id` of results.csv, or else by the DICOM files. A case
    with neither counts as one patient.

    Raises
    ------
    DataError
        If a reviewed case's scan or masks cannot be read, or there are fewer than `MIN_PATIENT_COUNT` patients.
    """
    rows = read_results(directory)
    records: list[DatasetRecord] = []
    for cells in (cells for cells in rows if cells["status"] == "ok"):
        case_directory = directory / Path(cells["case"]).name
        try:
            finish_pending_decision(case_directory)
            result = read_record(case_directory)
            is_approved = result["review"] and result["review"]["status"] in APPROVED_STATUSES
            if is_approved and _UNUSABLE_CODES.isdisjoint(flag["code"] for flag in result["flags"]):
                scan = read_case_scan(directory, cells, result)
                record = _build_record(case_directory, cells, result, scan)
                records += volumes.split_into_slices(record, cache_directory, scan)
        except (ScanError, FileNotFoundError, ValueError) as error:
            raise DataError(f"Case {case_directory.name} of {directory} cannot be used: {error}") from error
    splits = assign_splits(record.patient for record in records)
    print(
        f"Using {len({record.block for record in records})} of {len(rows)} cases, of {len(splits)} patients. "
        "Any others are refused, excluded, not reviewed, rotated or inverted."
    )
    return [replace(record, split=splits[record.patient]) for record in records]


def assign_splits(patients: Iterable[str]) -> dict[str, str]:
    """Give `test` and `val` each `HELD_OUT_FRACTION` of the distinct `patients`, in sorted order, and at least one."""
    ordered = sorted(set(patients))
    if len(ordered) < MIN_PATIENT_COUNT:
        raise DataError(
            f"Training needs accepted or corrected cases of at least {MIN_PATIENT_COUNT} patients, and there are "
            f"{len(ordered)}. Review more with `covidapp review`."
        )
    held_out_count = max(round(HELD_OUT_FRACTION * len(ordered)), 1)
    return {patient: ("test", "val", "train")[min(index // held_out_count, 2)] for index, patient in enumerate(ordered)}


def _build_record(case_directory: Path, cells: dict[str, str], result: Record, scan: Scan) -> DatasetRecord:
    """The patient is hashed, which shuffles the split and keeps ids out of logs."""
    patient = cells["patient"] or discard_placeholder(cells["patient_id"]) or read_scan_identity(scan).patient.id
    paths = {name: get_mask_path(scan, case_directory / name) for name in result["legend"]}
    return DatasetRecord(
        case_directory,
        "train",
        Modality(result["modality"]),
        lung_path=paths[LUNGS],
        lesion_path=paths[LESIONS],
        effusion_path=paths.get(EFFUSION),
        patient=hashlib.sha256((patient.upper() or scan.compute_fingerprint()).encode()).hexdigest()[:16],
        source=SOURCE_NAME,
        block=case_directory.name,
    )
