"""Volumes, involvement percentages and severity scores, computed from label maps."""

from dataclasses import dataclass

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, MaskLike
from covidapp.core.labels import (
    LESIONS,
    LUNGS,
    REGION_MAPS,
    LabelMaps,
    LabelSets,
    Lesion,
    Lobe,
    Lung,
    Modality,
)
from covidapp.core.scan import Scan
from covidapp.measure.counts import MaskCounts, count_masks
from covidapp.measure.lesions import LesionComponent, find_lesion_components
from covidapp.measure.regions import (
    RegionMeasurements,
    VoxelCounts,
    VoxelMetadata,
    compute_percent,
    measure_region,
)
from covidapp.measure.severity import Severity, compute_severity, compute_severity_25
from covidapp.measure.thirds import AreaProfile, compute_thirds_pct


@dataclass(frozen=True)
class Measurements:
    """The measurements of one scan.

    Attributes
    ----------
    regions
        The measurements of each subdivision of the lungs, such as a lobe, by label key.
    findings_ml
        The volume of each finding outside the lungs, by map name.
    largest_lesions
        Sorted by volume, largest first.
    lung_pixels, lesion_pixels
        The [right, left] pixel counts of each slice.
    """

    both: RegionMeasurements
    right: RegionMeasurements
    left: RegionMeasurements
    regions: dict[str, RegionMeasurements]
    findings_ml: dict[str, float | None]
    lesion_count: int
    largest_lesion_ml: float | None
    largest_lesion_pct: float | None
    largest_lesions: list[LesionComponent]
    severity: Severity | None
    severity_25: int | None
    lung_pixels: list[list[int]]
    lesion_pixels: list[list[int]]

    @property
    def has_severity(self) -> bool:
        """Whether any severity score is above 0."""
        return bool((self.severity and self.severity.score) or self.severity_25)

    def find_most_affected_slices(self, count: int) -> list[int]:
        """Split the lung slices into `count` ranges, and return the most affected index of each; [0] without lungs."""
        lung_areas, lesion_areas = np.sum(self.lung_pixels, axis=1), np.sum(self.lesion_pixels, axis=1)
        return [
            int(indices[find_most_affected_index(lesion_areas[indices], lung_areas[indices])])
            for indices in np.array_split(np.flatnonzero(lung_areas), count)
            if len(indices)
        ] or [0]


def find_most_affected_index(lesion_areas: FloatArray, lung_areas: FloatArray) -> int:
    """Return the index of the largest lesion area. Ties go to the largest lung area."""
    return int(np.lexsort([lung_areas, lesion_areas])[-1])


def measure_masks(
    scan: Scan,
    modality: Modality,
    masks: LabelMaps,
    labels: LabelSets,
    *,
    is_laterality_known: bool = True,
    is_apex_first: bool = True,
    mask_counts: MaskCounts | None = None,
) -> Measurements:
    """Measure the label maps of a scan, region by region.

    Parameters
    ----------
    scan, modality
        The scan in canonical orientation. Volumes need its spacing, and densities need HU.
    masks
        Label maps of the scan's shape, including `lungs` and `lesions`. Lesions count only inside the lungs.
    labels
        The possible values of each map, which determine whether lesion types are measured.
    is_laterality_known
        If False, the measurements of the right and the left lung are None.
    is_apex_first
        Whether the slices of a volume run from head to feet.
    mask_counts
        The result of `count_masks` for `masks`, if it has been computed.

    Returns
    -------
    The measurements, with None for those that cannot be computed.
    """
    metadata = build_voxel_metadata(scan, modality, labels)
    mask_counts = mask_counts or count_masks(masks, labels, scan.pixels if metadata.has_hu else None)
    box, (right_counts, left_counts) = mask_counts.lung_box, mask_counts.regions[LUNGS].values()
    profiles = _build_profiles(scan, modality, masks, [right_counts, left_counts], metadata, is_apex_first)

    def measure_lungs(counts: VoxelCounts, profile_range: slice) -> RegionMeasurements:
        return measure_region(counts, metadata, compute_thirds_pct(profiles[profile_range]) if profiles else None)

    right_lung, left_lung = measure_lungs(right_counts, np.s_[:1]), measure_lungs(left_counts, np.s_[1:])
    regions = {}
    for name in REGION_MAPS.keys() & masks.keys():
        for label, counts in mask_counts.regions[name].items():
            if counts.lung.any():
                regions[label.key] = measure_region(counts, metadata, None)
    total_lung_volume = metadata.integrate_slices(right_counts.lung + left_counts.lung)
    lesion_count, largest = find_lesion_components(masks[LUNGS], masks[LESIONS], box, metadata, total_lung_volume)
    lobes_pct = [regions[lobe.key].involvement_pct for lobe in Lobe if lobe.key in regions]
    can_grade_severity = total_lung_volume > 0 and (scan.is_volume or modality is Modality.XRAY)
    return Measurements(
        both=measure_lungs(right_counts + left_counts, np.s_[:]),
        right=right_lung if is_laterality_known else RegionMeasurements.create_unknown(),
        left=left_lung if is_laterality_known else RegionMeasurements.create_unknown(),
        regions=regions,
        findings_ml={
            name: metadata.to_ml(metadata.integrate_slices(areas)) for name, areas in mask_counts.finding_areas.items()
        },
        lesion_count=lesion_count,
        largest_lesion_ml=largest[0].ml if largest else metadata.to_ml(0.0),
        largest_lesion_pct=largest[0].pct if largest else compute_percent(0, total_lung_volume),
        largest_lesions=largest,
        severity=compute_severity(modality, right_lung.involvement_pct, left_lung.involvement_pct)
        if can_grade_severity
        else None,
        severity_25=compute_severity_25(lobes_pct) if len(lobes_pct) == len(Lobe) else None,
        lung_pixels=np.column_stack([right_counts.lung, left_counts.lung]).astype(int).tolist(),
        lesion_pixels=np.column_stack([right_counts.lesion, left_counts.lesion]).astype(int).tolist(),
    )


def build_voxel_metadata(scan: Scan, modality: Modality, labels: LabelSets) -> VoxelMetadata:
    pixel_ml = None
    if scan.is_volume and scan.pixel_mm and scan.slice_mm:
        row_mm, column_mm = scan.pixel_mm
        pixel_ml = row_mm * column_mm / 1000
    return VoxelMetadata(
        slice_spacing=np.array(scan.slice_mm) if scan.slice_mm else np.ones(scan.slice_count),
        pixel_ml=pixel_ml,
        has_hu=scan.has_hu(modality),
        has_lesion_types=Lesion.GROUND_GLASS in labels[LESIONS],
    )


def _build_profiles(
    scan: Scan,
    modality: Modality,
    masks: LabelMaps,
    lung_counts: list[VoxelCounts],
    metadata: VoxelMetadata,
    is_apex_first: bool,
) -> list[AreaProfile]:
    """Build the right and left lung's profiles: by row on a radiograph, by slice in a volume; none for one CT slice."""
    if modality is Modality.XRAY:
        lung_masks, lesions = [masks[LUNGS][0] == side.value for side in Lung], masks[LESIONS][0] > 0
        return [
            AreaProfile(_count_row_pixels(mask), _count_row_pixels(mask & lesions), np.ones(len(mask)))
            for mask in lung_masks
        ]
    if not scan.is_volume:
        return []
    profiles = [AreaProfile(counts.lung, counts.lesion, metadata.slice_spacing) for counts in lung_counts]
    return profiles if is_apex_first else [profile.flip_order() for profile in profiles]


def _count_row_pixels(mask: MaskLike) -> FloatArray:
    return cv2.reduce(mask.view(np.uint8), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().astype(np.float64)
