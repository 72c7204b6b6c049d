"""result.json: an analysis without its pixels. It holds no file name and no patient field."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from covidapp.core.case_directory import RECORD_FILE_NAME
from covidapp.core.files import write_atomically
from covidapp.core.flags import Flag
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.core.text import DISCLAIMER
from covidapp.export.record_types import MaskAgreementRecord, MeasurementsRecord, OptionsRecord, UncertaintyRecord
from covidapp.export.record_types import Record as Record
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.user_masks import USER_SEGMENTER_NAME, UserMaskAgreement

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT_VERSION = 1
DECIMALS = 4
MALFORMED_RECORD_ERRORS = (ValueError, KeyError, TypeError)

Value = TypeVar("Value")


def build_record(analysis: Analysis, case: str, extra_flags: Sequence[Flag] = ()) -> Record:
    """Return the record of `analysis` under the id `case`. `extra_flags` arose while writing the case's files."""
    scan, flags = analysis.scan, (*analysis.flags, *extra_flags)
    uncertainty, agreement = analysis.uncertainty, analysis.user_mask_agreement
    record: Record = {
        "format": FORMAT_VERSION,
        "case": case,
        "status": analysis.status,
        "notice": DISCLAIMER,
        "modality": analysis.modality,
        "slices": analysis.slices,
        "verdict": analysis.verdict,
        "title": analysis.title,
        "wording": analysis.wording,
        "p_normal": analysis.p_normal,
        "p_pneumonia": analysis.p_pneumonia,
        "p_covid": analysis.p_covid,
        "involvement_pct": analysis.involvement_pct,
        "lung_ml": analysis.lung_ml,
        "lesion_ml": analysis.lesion_ml,
        "caveats": [flag.sentence for flag in flags],
        "flags": [{"code": flag.code, "sentence": flag.sentence, "review": flag.review} for flag in flags],
        "edited_slices": analysis.edited_slices,
        "measurements": cast(MeasurementsRecord, asdict(analysis.measurements)),
        "scan": {
            "shape": scan.pixels.shape,
            "units": scan.units,
            "pixel_mm": scan.pixel_mm,
            "slice_mm": scan.slice_mm,
            "series_number": scan.series_number,
            "kernel": scan.kernel,
            "fingerprint": scan.compute_fingerprint(),
        },
        "legend": {
            name: {label.value: label.key for label in type(labels[0])} for name, labels in analysis.label_sets.items()
        },
        "options": cast(OptionsRecord, asdict(analysis.options)),
        "masks_by": analysis.provenance.segmenter_names,
        "version": analysis.provenance.version,
        "weights": analysis.provenance.checksums,
        "weights_id": analysis.provenance.weights_id,
        "classifier_verdict": analysis.classification.verdict,
        "uncertainty": cast(UncertaintyRecord, uncertainty._asdict()) if uncertainty else None,
        "mask_agreement": cast(MaskAgreementRecord, agreement._asdict()) if agreement else None,
        "review": None,
    }
    return round_floats(record)


def write_record(record: Record, directory: Path) -> None:
    """Write `record` to result.json in `directory`, atomically. A NaN raises a `ValueError`."""
    with write_atomically(directory / RECORD_FILE_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_record(directory: Path) -> Record:
    """Read the result.json of any release from `directory`, with empty values for keys that were added later.

    Raises
    ------
    FileNotFoundError
        If there is no result.json.
    ValueError, KeyError, TypeError
        `MALFORMED_RECORD_ERRORS`, if it does not match `Record`.
    """
    stored = json.loads((directory / RECORD_FILE_NAME).read_bytes())
    added_measurements: dict[str, Any] = {"regions": {}, "findings_ml": {}, "severity_25": None, "largest_lesions": []}
    stored["measurements"] = added_measurements | stored["measurements"]
    stored["scan"] = {"series_number": None, "kernel": "", "fingerprint": ""} | stored["scan"]
    stored["options"] = {"sampled": False} | stored["options"]
    stored.setdefault("masks_by", {LUNGS: stored["options"]["lungs"], LESIONS: stored["options"]["segmenter"]})
    user_map_names = [name for name, segmenter in stored["masks_by"].items() if segmenter == USER_SEGMENTER_NAME]
    added_values = {
        "title": "",
        "flags": [],
        "weights_id": "",
        "classifier_verdict": stored["verdict"],
        "uncertainty": None,
        "mask_agreement": UserMaskAgreement(user_map_names, 1, 0, 0)._asdict() if user_map_names else None,
        "review": None,
        "lesions": [],
        "files": [],
    }
    return _get_validator().validate_python(added_values | stored)


def round_floats(value: Value) -> Value:
    """Round each float in nested dicts and sequences to `DECIMALS`. Tuples become lists, as in JSON."""
    if isinstance(value, dict):
        return cast(Value, {key: round_floats(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(Value, [round_floats(item) for item in value])
    return cast(Value, round(value, DECIMALS)) if isinstance(value, float) else value


@cache
def _get_validator() -> "TypeAdapter[Record]":
    from pydantic import TypeAdapter  # Slow to import.

    return TypeAdapter(Record)
