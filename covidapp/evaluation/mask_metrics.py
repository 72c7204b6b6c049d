"""A predicted mask against a reference: overlap, surface distances and lesion detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import MaskLike
from covidapp.errors import ScanError
from covidapp.evaluation.surface_distance import compute_surface_distances

METRIC_NAMES = ("Precision", "Recall", "F", "Dice", "VOE", "RVD", "ASD", "RMSD", "MSD")
# Lesion areas are scaled to an image with this many pixels.
STANDARD_IMAGE_AREA = 512 * 512


class Overlap(NamedTuple):
    """The pixel counts of two masks and of their intersection."""

    predicted_count: int
    reference_count: int
    intersection_count: int

    @classmethod
    def from_masks(cls, predicted: MaskLike, reference: MaskLike) -> "Overlap":
        """Count the nonzero pixels."""
        masks = (predicted, reference, np.logical_and(predicted, reference))
        return cls(*(int(np.count_nonzero(mask)) for mask in masks))

    @property
    def total_count(self) -> int:
        return self.predicted_count + self.reference_count

    @property
    def dice(self) -> float:
        """1 for two empty masks."""
        return 2 * self.intersection_count / self.total_count if self.total_count else 1.0


class LesionDetection(NamedTuple):
    """One reference lesion. `area` is in pixels of a 512 × 512 image."""

    area: float
    is_detected: bool


@dataclass(frozen=True)
class MaskScores:
    """The two-path paper's nine metrics, whose field names are columns of `covidapp score`.

    Two empty masks agree fully, and a metric that would divide by zero is None. Overlaps are fractions, and `rvd` is
    positive where the prediction is larger. Distances are symmetric surface distances in `distance_unit`. For one
    mask, `f` equals `dice`; the paper lists both.
    """

    precision: float | None
    recall: float | None
    f: float
    dice: float
    voe: float
    rvd: float | None
    asd: float | None
    rmsd: float | None
    msd: float | None
    distance_unit: str


def compute_dice(predicted: MaskLike, reference: MaskLike) -> float:
    """Return the Dice coefficient of the nonzero pixels, which is 1 for two empty masks."""
    return Overlap.from_masks(predicted, reference).dice


def score_masks(predicted: MaskLike, reference: MaskLike, spacing_mm: Sequence[float] | None = None) -> MaskScores:
    """Compute the nine metrics over all pixels.

    Parameters
    ----------
    predicted, reference
        Any nonzero value is foreground.
    spacing_mm
        One number per axis. Without it, distances are in pixels.

    Raises
    ------
    ScanError
        If the masks differ in shape.
    """
    if predicted.shape != reference.shape:
        raise ScanError(f"The masks differ in size: {predicted.shape} and {reference.shape}.")
    unit = "mm" if spacing_mm else "pixels"
    predicted, reference = predicted != 0, reference != 0
    predicted_count, reference_count, intersection_count = overlap = Overlap.from_masks(predicted, reference)
    if not overlap.total_count:
        return MaskScores(1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, unit)
    has_surfaces = predicted_count and reference_count
    spacing = spacing_mm or [1.0] * predicted.ndim
    distances = compute_surface_distances(predicted, reference, spacing) if has_surfaces else None
    return MaskScores(
        precision=intersection_count / predicted_count if predicted_count else None,
        recall=intersection_count / reference_count if reference_count else None,
        f=overlap.dice,
        dice=overlap.dice,
        voe=1 - intersection_count / (overlap.total_count - intersection_count),
        rvd=(predicted_count - reference_count) / reference_count if reference_count else None,
        asd=None if distances is None else float(distances.mean()),
        rmsd=None if distances is None else float(np.sqrt(np.square(distances).mean())),
        msd=None if distances is None else float(distances.max()),
        distance_unit=unit,
    )


def match_lesions(predicted: MaskLike, reference: MaskLike) -> list[LesionDetection]:
    """Return each 8-connected component of the 2D `reference`. It is detected if `predicted` overlaps it."""
    from scipy import ndimage  # Slow to import.

    components, count = ndimage.label(reference, np.ones((3, 3)))
    areas, overlaps = (
        np.bincount(labels, minlength=count + 1)[1:] for labels in (components.ravel(), components[predicted > 0])
    )
    scale = STANDARD_IMAGE_AREA / reference.size
    return [LesionDetection(float(area * scale), bool(overlap)) for area, overlap in zip(areas, overlaps, strict=True)]
