"""Two scans of one patient, and the changes in their measurements."""

from dataclasses import dataclass, field
from typing import Any

from covidapp.core.labels import Modality
from covidapp.errors import ScanError
from covidapp.measure.change import Change, compute_changes
from covidapp.pipeline.analysis import Analysis
from covidapp.readers.identity import read_scan_identity

DIFFERENT_PATIENTS_WARNING = "The files name different patients, so the difference may not be a change over time."
SWAPPED_ORDER_WARNING = "By their study dates the scans were given in the wrong order, so they were swapped."
STALE_FILES_WARNING = "The DICOM files are gone or have changed, so neither the order nor the patient could be checked."
SINGLE_SLICES_WARNING = "These are single slices. The change means something only if they lie at the same level."
DIFFERENT_METHODS_WARNING = "The scans were segmented by different methods or weights, which changes the results too."
NOT_REGISTERED_WARNING = "The scans are not registered, and the depth of inspiration changes the measurements too."
# As a fraction of the larger lung volume. Two full inspirations differ by less.
MAX_VOLUME_DIFFERENCE_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class FollowUp:
    """The change from one analysis to another.

    Attributes
    ----------
    earlier, later
        Ordered by study date, or as given if the files have no dates.
    dated
        Whether the study dates determined the order.
    days
        The interval between the studies, if both have a date.
    changes
        The measurements that both analyses have, by their column names in results.csv.
    warnings
        Reasons why the changes may be misleading.
    """

    earlier: Analysis = field(repr=False)
    later: Analysis = field(repr=False)
    dated: bool
    days: int | None
    changes: dict[str, Change]
    warnings: tuple[str, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return the rows of change.csv."""
        from covidapp.export import change  # Circular import.

        return change.build_rows(self)

    def _repr_html_(self) -> str:
        from covidapp.export import change, report  # Circular import.

        return report.render_notebook_html(change.render_findings(self))


def compare_analyses(first: Analysis, second: Analysis, *, is_ordered: bool = False) -> FollowUp:
    """Compute the changes between two analyses of one patient.

    Parameters
    ----------
    first, second
        The analyses. They are swapped if their study dates say so.
    is_ordered
        Whether the user stated that `first` is the earlier. If so, a swap adds a warning.

    Returns
    -------
    The changes, with warnings.

    Raises
    ------
    ScanError
        If the modalities differ, or only one scan is a volume.
    """
    if (first.modality, first.scan.is_volume) != (second.modality, second.scan.is_volume):
        raise ScanError("These cannot be compared. Choose two CT studies, two CT slices or two X-rays.")
    first_identity, second_identity = read_scan_identity(first.scan), read_scan_identity(second.scan)
    warnings = [DIFFERENT_PATIENTS_WARNING] if first_identity.is_different_patient(second_identity) else []
    if first.scan.has_stale_source_files or second.scan.has_stale_source_files:
        warnings.append(STALE_FILES_WARNING)
    dated, days = False, None
    if first_identity.acquired_at and second_identity.acquired_at:
        dated, days = (
            first_identity.acquired_at != second_identity.acquired_at,
            abs((second_identity.acquired_at.date() - first_identity.acquired_at.date()).days),
        )
        if second_identity.acquired_at < first_identity.acquired_at:
            first, second = second, first
            warnings += [SWAPPED_ORDER_WARNING] if is_ordered else []
    if first.modality is Modality.CT and not first.scan.is_volume:
        warnings.append(SINGLE_SLICES_WARNING)
    if _get_method_signature(first) != _get_method_signature(second):
        warnings.append(DIFFERENT_METHODS_WARNING)
    if first.lung_ml and second.lung_ml:
        difference = 1 - min(first.lung_ml, second.lung_ml) / max(first.lung_ml, second.lung_ml)
        if difference > MAX_VOLUME_DIFFERENCE_FRACTION:
            warnings.append(f"The lungs' volumes differ by {difference:.0%}. Less air makes them denser.")
    for role, analysis in (("earlier", first), ("later", second)):
        warnings += [f"Of the {role} scan: {flag.sentence}" for flag in analysis.flags if flag.review]
    return FollowUp(
        first, second, dated, days, compute_changes(first.measurements, second.measurements), tuple(warnings)
    )


def _get_method_signature(analysis: Analysis) -> tuple[object, ...]:
    return analysis.provenance.segmenter_names, analysis.provenance.checksums
