"""Volume, involvement and density of one region: a lobe, a lung or both lungs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from covidapp.core.arrays import FloatArray, LabelMap, Volume
from covidapp.core.labels import Label, Lesion
from covidapp.core.threads import map_slices

# The density bands of SlicerLungCTAnalyzer. Each band includes its lower threshold.
DENSITY_THRESHOLDS_HU = (-950, -750, -400, 0)
DENSITY_BANDS = ("emphysema", "inflated", "infiltrated", "collapsed", "vessels")


@dataclass(frozen=True)
class RegionMeasurements:
    """`*_pct` fields are percentages of the region's volume. None means that a value cannot be computed."""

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

    @classmethod
    def create_unknown(cls) -> "RegionMeasurements":
        return cls(**dict.fromkeys(field.name for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class VoxelCounts:
    """Per-slice pixel counts and HU sums of a region. `by_density` has a column for each density band."""

    lung: FloatArray
    lesion: FloatArray
    ground_glass: FloatArray
    consolidation: FloatArray
    hu_sum: FloatArray
    lesion_hu_sum: FloatArray
    by_density: FloatArray

    @classmethod
    def create_empty(cls, slice_count: int) -> "VoxelCounts":
        zeros = {field.name: np.zeros(slice_count) for field in fields(cls)}
        return cls(**zeros | {"by_density": np.zeros((slice_count, len(DENSITY_BANDS)))})

    def clear_slices(self, indices: list[int]) -> "VoxelCounts":
        """Return a copy with zeros at `indices`."""
        copies = {name: counts.copy() for name, counts in vars(self).items()}
        for counts in copies.values():
            counts[indices] = 0
        return VoxelCounts(**copies)

    def __add__(self, other: "VoxelCounts") -> "VoxelCounts":
        return VoxelCounts(**{name: counts + getattr(other, name) for name, counts in vars(self).items()})


@dataclass(frozen=True, eq=False)
class VoxelMetadata:
    """What is known about the voxels of a scan.

    Attributes
    ----------
    slice_spacing
        The extent of each slice in mm, or 1 if the spacing is unknown.
    pixel_ml
        The volume of a voxel that is 1 mm deep, or None if the spacing is unknown.
    has_hu, has_lesion_types
        Whether intensities are HU, and whether lesions are split into ground glass and consolidation.
    """

    slice_spacing: FloatArray
    pixel_ml: float | None
    has_hu: bool
    has_lesion_types: bool

    def integrate_slices(self, areas: FloatArray) -> float:
        """Sum per-slice values, weighted by `slice_spacing`."""
        return float(self.slice_spacing @ areas)

    def to_ml(self, volume: float) -> float | None:
        """Convert a result of `integrate_slices` to mL; None if the spacing is unknown."""
        return None if self.pixel_ml is None else volume * self.pixel_ml


def count_region_voxels(
    regions: LabelMap,
    lesions: LabelMap,
    hu: Volume | None,
    counts_by_label: Mapping[Label, VoxelCounts],
    slice_indices: Sequence[int],
) -> None:
    """Count the pixels of each label in some slices, and store them in `counts_by_label`, which must be 0 there.

    `regions`, `lesions` and `hu` must have one shape.
    """

    def count_slice(index: int) -> None:
        for label, counts in counts_by_label.items():
            inside = regions[index] == label.value
            if not inside.any():
                continue
            lesion_labels = lesions[index][inside]
            counts.lung[index], counts.lesion[index] = len(lesion_labels), np.count_nonzero(lesion_labels)
            counts.ground_glass[index] = np.count_nonzero(lesion_labels == Lesion.GROUND_GLASS.value)
            counts.consolidation[index] = np.count_nonzero(lesion_labels == Lesion.CONSOLIDATION.value)
            if hu is not None:
                values = hu[index][inside]
                cumulative_counts = [np.count_nonzero(values < threshold) for threshold in DENSITY_THRESHOLDS_HU]
                counts.by_density[index] = np.diff(np.array([0, *cumulative_counts, len(values)]))
                counts.hu_sum[index] = values.sum(dtype=np.float64)
                counts.lesion_hu_sum[index] = values[lesion_labels > 0].sum(dtype=np.float64)

    map_slices(count_slice, slice_indices)


def measure_region(
    counts: VoxelCounts, metadata: VoxelMetadata, thirds_pct: dict[str, float | None] | None
) -> RegionMeasurements:
    """Convert a region's per-slice counts to volumes, percentages and mean densities."""
    lung, lesion = metadata.integrate_slices(counts.lung), metadata.integrate_slices(counts.lesion)
    ground_glass, consolidation = (
        metadata.integrate_slices(counts.ground_glass),
        metadata.integrate_slices(counts.consolidation),
    )
    by_density = dict(zip(DENSITY_BANDS, metadata.slice_spacing @ counts.by_density, strict=True))
    return RegionMeasurements(
        lung_ml=metadata.to_ml(lung),
        lesion_ml=metadata.to_ml(lesion),
        involvement_pct=compute_percent(lesion, lung),
        ground_glass_ml=metadata.to_ml(ground_glass) if metadata.has_lesion_types else None,
        ground_glass_pct=compute_percent(ground_glass, lung) if metadata.has_lesion_types else None,
        consolidation_ml=metadata.to_ml(consolidation) if metadata.has_lesion_types else None,
        consolidation_pct=compute_percent(consolidation, lung) if metadata.has_lesion_types else None,
        mean_hu=metadata.integrate_slices(counts.hu_sum) / lung if metadata.has_hu and lung else None,
        lesion_mean_hu=metadata.integrate_slices(counts.lesion_hu_sum) / lesion if metadata.has_hu and lesion else None,
        thirds_pct=thirds_pct,
        density_pct={band: compute_percent(volume, lung) for band, volume in by_density.items()}
        if metadata.has_hu
        else None,
    )


def compute_percent(numerator: float, denominator: float) -> float | None:
    """Return the ratio as a percentage, or None if `denominator` is 0."""
    return float(100 * numerator / denominator) if denominator else None
