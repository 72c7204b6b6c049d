"""The schema of result.json, which docs/formats.md describes. pydantic validates it, and is imported only for that."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NotRequired

# pydantic rejects typing.TypedDict before Python 3.12.
from typing_extensions import TypedDict


class ReviewStatus(StrEnum):
    ACCEPTED = "accepted"
    CORRECTED = "corrected"
    EXCLUDED = "excluded"


class ReviewRecord(TypedDict):
    """A reviewer's decision. `time` is in ISO 8601 and UTC, so it sorts as text."""

    status: ReviewStatus
    reviewer: str
    time: str


class FlagRecord(TypedDict):
    code: str
    sentence: str
    review: bool


class ScanRecord(TypedDict):
    shape: Sequence[int]
    units: str
    pixel_mm: Sequence[float] | None
    slice_mm: Sequence[float] | None
    series_number: int | None
    kernel: str
    fingerprint: str


class RegionRecord(TypedDict):
    """The fields of `RegionMeasurements`."""

    lung_ml: float | None
    lesion_ml: float | None
    involvement_pct: float | None
    ground_glass_ml: float | None
    ground_glass_pct: float | None
    consolidation_ml: float | None
    consolidation_pct: float | None
    mean_hu: float | None
    lesion_mean_hu: float | None
    thirds_pct: dict[str, float | None] | None
    density_pct: dict[str, float | None] | None


class LesionComponentRecord(TypedDict):
    ml: float | None
    pct: float | None
    voxel: Sequence[int]


class SeverityRecord(TypedDict):
    scale: str
    score: int


class MeasurementsRecord(TypedDict):
    """The fields of `Measurements`."""

    both: RegionRecord
    right: RegionRecord
    left: RegionRecord
    regions: dict[str, RegionRecord]
    findings_ml: dict[str, float | None]
    lesion_count: int
    largest_lesion_ml: float | None
    largest_lesion_pct: float | None
    largest_lesions: list[LesionComponentRecord]
    severity: SeverityRecord | None
    severity_25: int | None
    lung_pixels: list[list[int]]
    lesion_pixels: list[list[int]]


class OptionsRecord(TypedDict):
    """The fields of `Options`."""

    modality: str | None
    segmenter: str
    classifier: str
    lungs: str
    sampled: bool


class UncertaintyRecord(TypedDict):
    """The fields of `SegmentationUncertainty`."""

    expected_dice: float
    expected_error_pct: float


class MaskAgreementRecord(TypedDict):
    """The fields of `UserMaskAgreement`."""

    map_names: Sequence[str]
    lung_iou: float
    outside_fraction: float
    predicted_involvement_pct: float
    is_orientation_assumed: bool
    lobe_iou: float


class LesionRecord(TypedDict):
    """A row of lesions.csv, without `input` and `case`."""

    lesion: int
    side: str | None
    lobe: str | None
    type: str
    ml: float | None
    pct: float | None
    mean_hu: float | None
    x_mm: float | None
    y_mm: float | None
    z_mm: float | None
    i: int
    j: int
    k: int


class Record(TypedDict):
    """Only `write_case` adds `lesions` and `files`."""

    format: int
    case: str
    status: str
    notice: str
    modality: str
    slices: int
    verdict: str
    title: str
    wording: str
    p_normal: float | None
    p_pneumonia: float | None
    p_covid: float | None
    involvement_pct: float | None
    lung_ml: float | None
    lesion_ml: float | None
    caveats: list[str]
    flags: list[FlagRecord]
    edited_slices: Sequence[int]
    measurements: MeasurementsRecord
    scan: ScanRecord
    legend: dict[str, dict[int, str]]
    options: OptionsRecord
    masks_by: Mapping[str, str]
    version: str
    weights: Mapping[str, str]
    weights_id: str
    classifier_verdict: str
    uncertainty: UncertaintyRecord | None
    mask_agreement: MaskAgreementRecord | None
    review: ReviewRecord | None
    lesions: NotRequired[list[LesionRecord]]
    files: NotRequired[list[str]]
