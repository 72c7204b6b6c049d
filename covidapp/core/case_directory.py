"""Recognition of a case's output directory, so that a later run does not read its masks as scans."""

import os
from pathlib import Path

RECORD_FILE_NAME = "result.json"
REPORT_FILE_NAME = "report.html"
SEG_FILE_NAME = "seg.dcm"
SCAN_FILE_NAME = "scan.nii.gz"
PROBABILITY_FILE_NAME = "lesion_probability.nii.gz"
# coronal.jpg is written for volumes only.
THUMBNAIL_FILE_NAMES = ("overlay.jpg", "coronal.jpg")


def is_case_directory(directory: Path) -> bool:
    # Path.exists raises if the directory is not readable, or the path is too long.
    return all(os.path.exists(directory / name) for name in (RECORD_FILE_NAME, REPORT_FILE_NAME))  # noqa: PTH110
