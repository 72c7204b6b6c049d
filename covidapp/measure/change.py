"""The change between two scans of one patient."""

from collections.abc import Iterator
from typing import NamedTuple

from covidapp.measure.measurements import Measurements

_REGION_METRIC_TITLES = {
    "involvement_pct": "involved, %",
    "lesion_ml": "lesion, mL",
    "ground_glass_pct": "ground glass, %",
    "ground_glass_ml": "ground glass, mL",
    "consolidation_pct": "consolidation, %",
    "consolidation_ml": "consolidation, mL",
    "lung_ml": "volume, mL",
}


class Change(NamedTuple):
    """One measurement at two dates. `region` and `measure` are display names."""

    region: str
    measure: str
    earlier: float
    later: float

    @property
    def change(self) -> float:
        return self.later - self.earlier


class _MetricValue(NamedTuple):
    column: str
    region: str
    measure: str
    value: float | None


def compute_changes(earlier: Measurements, later: Measurements) -> dict[str, Change]:
    """Return the measurements that both scans have, by their column names in results.csv."""
    changes, later_values = {}, {metric.column: metric.value for metric in _iterate_metrics(later)}
    for column, region, measure, earlier_value in _iterate_metrics(earlier):
        later_value = later_values.get(column)
        if earlier_value is not None and later_value is not None:
            changes[column] = Change(region, measure, earlier_value, later_value)
    return changes


def _iterate_metrics(measurements: Measurements) -> Iterator[_MetricValue]:
    regions = [
        ("", "Both lungs", measurements.both),
        ("right_", "Right lung", measurements.right),
        ("left_", "Left lung", measurements.left),
        *((f"{key}_", f"{key.upper()} (estimated)", lobe) for key, lobe in measurements.regions.items()),
    ]
    for prefix, region, region_measurements in regions:
        for name, measure in _REGION_METRIC_TITLES.items():
            yield _MetricValue(prefix + name, region, measure, getattr(region_measurements, name))
    yield _MetricValue("severity_25", "Both lungs", "lobe score, of 25", measurements.severity_25)
    for name, volume in measurements.findings_ml.items():
        yield _MetricValue(f"{name}_ml", "Both lungs", f"{name}, mL", volume)
