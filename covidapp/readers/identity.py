"""Patient and study identifiers. They are read only on request, so that a `Scan` holds no patient field."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from covidapp.core.scan import Scan
from covidapp.errors import ScanError, translate_unexpected_errors

# Values that anonymisers substitute for an id or a name.
_PLACEHOLDERS = ("", "ANON", "ANONYMOUS", "ANONYMIZED", "ANONYMISED", "UNKNOWN", "0")


class PatientAttributes(NamedTuple):
    """Upper-case DICOM patient attributes. Those that are missing or placeholders are empty."""

    id: str = ""
    name: str = ""
    birth_date: str = ""
    sex: str = ""


@dataclass(frozen=True, repr=False)
class Identity:
    """The patient and study of a scan. `acquired_at` is StudyDate, with StudyTime if the file has it."""

    patient: PatientAttributes = field(default_factory=PatientAttributes)
    patient_id: str = ""
    acquired_at: datetime | None = None
    study_uid: str = ""
    series_uid: str = ""

    def is_different_patient(self, other: "Identity") -> bool:
        """Whether any patient attribute is present in both identities and differs."""
        return any(a and b and a != b for a, b in zip(self.patient, other.patient, strict=True))


def discard_placeholder(text: str) -> str:
    """Return `text`, or "" if it is an anonymiser's placeholder."""
    return "" if text.upper() in _PLACEHOLDERS else text


def read_scan_identity(scan: Scan) -> Identity:
    """Read the identity from the scan's first DICOM file. It is empty if there is none, or the file has changed."""
    return (
        read_file_identity(scan.dicom_frames[0][0])
        if scan.dicom_frames and not scan.has_stale_source_files
        else Identity()
    )


def read_file_identity(dicom_file: Path) -> Identity:
    """Read the identity from a DICOM header. It is empty if the file cannot be read."""
    import pydicom  # Slow to import.

    from covidapp.readers.dicom.header import disable_dicom_validation

    with suppress(ScanError), translate_unexpected_errors(), disable_dicom_validation():
        dataset = pydicom.dcmread(dicom_file, stop_before_pixels=True, force=True)

        def get_text(keyword: str) -> str:
            return str(dataset.get(keyword) or "").strip("^ ")

        attributes = (
            discard_placeholder(get_text(keyword)).upper()
            for keyword in ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
        )
        return Identity(
            PatientAttributes(*attributes),
            get_text("PatientID"),
            _parse_datetime(get_text("StudyDate"), get_text("StudyTime")),
            get_text("StudyInstanceUID"),
            get_text("SeriesInstanceUID"),
        )
    return Identity()


def _parse_datetime(date: str, time: str) -> datetime | None:
    from pydicom.valuerep import DA, TM

    timestamp = None
    # Anonymisers can leave invalid dates and times.
    with suppress(ValueError, TypeError):
        timestamp = datetime.combine(DA(date), datetime.min.time())
        timestamp = datetime.combine(timestamp, TM(time.replace(":", "")))
    return timestamp
