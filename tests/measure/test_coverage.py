import numpy as np
import pytest

from covidapp.core.labels import Lung
from covidapp.measure.coverage import assess_coverage


def create_lung_mask():
    """Two ellipsoids, touching no border."""
    z, y, x = np.ogrid[-1:1:60j, -1:1:64j, -1:1:80j]
    right, left = (
        np.sqrt((z / 0.9) ** 2 + (y / 0.8) ** 2 + ((x - center) / width) ** 2) < 1
        for center, width in ((-0.48, 0.42), (0.48, 0.38))
    )
    return (right + 2 * left).astype(np.uint8)


def assess_mask(mask):
    return assess_coverage(mask, np.ones(len(mask)))


def test_complete_lungs_are_reported():
    assert assess_mask(create_lung_mask()).complete_lungs == [Lung.RIGHT, Lung.LEFT]


def test_missing_lung_is_reported():
    coverage = assess_mask(create_lung_mask() % 2)
    assert coverage.missing == {Lung.LEFT}
    assert coverage.complete_lungs == [Lung.RIGHT]


@pytest.mark.parametrize("removed", [np.s_[:, :34], np.s_[:14]], ids=["half the volume", "only the apex"])
def test_lung_without_lobe_is_undersized(removed):
    mask = create_lung_mask()
    mask[removed][mask[removed] == Lung.RIGHT] = 0
    coverage = assess_mask(mask)
    assert coverage.undersized == {Lung.RIGHT}
    assert coverage.complete_lungs == [Lung.LEFT]


def test_axial_truncation_is_reported():
    coverage = assess_mask(create_lung_mask()[:40])
    assert coverage.truncated_axially == set(Lung)
    assert coverage.undersized == set()
    assert coverage.complete_lungs == []


def test_single_slice_tolerates_moderate_asymmetry():
    mask = create_lung_mask()[30:31]
    mask[:, :30][mask[:, :30] == Lung.LEFT] = 0
    assert not assess_mask(mask).undersized
    mask[:, :50][mask[:, :50] == Lung.LEFT] = 0
    assert assess_mask(mask).undersized == {Lung.LEFT}


def test_gap_is_measured_only_within_lungs():
    mask, spacing_mm = np.pad(create_lung_mask(), ((0, 10), (0, 0), (0, 0))), np.full(70, 5.0)
    spacing_mm[65:67] = (100 + 5) / 2
    assert assess_coverage(mask, spacing_mm).max_gap_mm == 5
    spacing_mm[30:32] = (40 + 5) / 2
    assert assess_coverage(mask, spacing_mm).max_gap_mm == 40
    assert assess_coverage(mask, spacing_mm, is_sampled=True).max_gap_mm == 0
