"""Anatomy derived from the lung mask: coverage, laterality, slice order and lobes."""

from dataclasses import dataclass

import numpy as np

from covidapp.core.arrays import LabelMap, MaskLike
from covidapp.core.box import Box
from covidapp.core.labels import LOBES, Modality
from covidapp.core.scan import Scan
from covidapp.measure.coverage import Coverage, assess_coverage
from covidapp.models.lobes import LobeModel
from covidapp.models.manifest import ModelType
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline import apex, laterality
from covidapp.pipeline.prepare import PreparedScan, resize_mask_like

LOBES_METHOD = "a logistic regression on position within each lung's shape, which does not look for the fissures"
# The width of both lungs, from which a missing pixel spacing is estimated.
TYPICAL_CHEST_WIDTH_MM = 270.0


@dataclass(frozen=True)
class Anatomy:
    """The coverage, laterality and slice order that the lung mask implies.

    Attributes
    ----------
    is_apex_first
        Whether the slices run from head to feet, according to the header or else the lungs' shape.
    is_slice_order_reversed
        Whether the lungs' shape overruled the slice order in the header.
    """

    coverage: Coverage
    is_laterality_known: bool
    is_apex_first: bool
    is_slice_order_reversed: bool


def analyze_anatomy(
    scan: Scan, prepared: PreparedScan, lungs: LabelMap, weights: ModelRegistry, *, is_sampled: bool = False
) -> tuple[Anatomy, LabelMap | None]:
    """Assess a lung mask, and divide it into lobes.

    Parameters
    ----------
    scan, prepared
        The canonical scan, and the models' input for it.
    lungs
        `Lung` values, aligned with `scan`.
    weights
        Provides the lobe model.
    is_sampled
        Whether the slices are a sample of a study.

    Returns
    -------
    The anatomy, and a lobe mask aligned with `scan`. The mask is None unless `scan` is a whole study with a complete
    lung and known laterality, and `weights` has a lobe model.
    """
    lungs, is_ct = resize_mask_like(lungs, prepared.images), prepared.modality is Modality.CT
    is_reversed = scan.is_volume and scan.is_head_first and apex.is_slice_order_reversed(lungs)
    is_apex_first = not is_reversed if scan.is_head_first or not scan.is_volume else apex.is_apex_first(lungs)
    # A CT whose pixels contradict its header may be mirrored as well as rotated.
    is_laterality_known = not (is_ct and prepared.orientation.rotation_count and scan.grid)
    coverage = assess_coverage(
        lungs,
        prepared.slice_spacing_mm,
        prepared.images if is_ct else None,
        is_laterality_known=is_laterality_known,
        is_apex_first=is_apex_first,
        is_sampled=is_sampled,
    )
    are_lungs_comparable = not (coverage.missing or coverage.undersized or coverage.truncated_in_plane)
    if are_lungs_comparable and (scan.is_volume or not is_ct) and laterality.is_mirrored(lungs):
        is_laterality_known = False
    anatomy = Anatomy(coverage, is_laterality_known, is_apex_first, is_reversed)
    supports_lobes = scan.is_volume and not is_sampled and is_laterality_known and coverage.complete_lungs
    if not supports_lobes or LOBES not in weights.list_model_names(ModelType.LOBES):
        return anatomy, None
    head_first = np.s_[:: 1 if is_apex_first else -1]
    lobes = weights.get_model(LobeModel, LOBES, Modality.CT).segment_lobes(
        lungs[head_first],
        coverage.complete_lungs,
        prepared.slice_spacing_mm[head_first],
        prepared.compute_pixel_mm(scan) or estimate_pixel_mm(lungs),
    )
    return anatomy, resize_mask_like(lobes[head_first], scan.pixels)


def estimate_pixel_mm(lungs: MaskLike) -> tuple[float, float]:
    """Return the (row, column) spacing at which `lungs` have the typical width."""
    spacing_mm = TYPICAL_CHEST_WIDTH_MM / Box.from_mask(lungs).width
    return spacing_mm, spacing_mm
