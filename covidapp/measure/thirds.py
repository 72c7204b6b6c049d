"""Involvement of the upper, middle and lower third of each lung's height."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import FloatArray
from covidapp.measure.regions import compute_percent

THIRDS = ("upper", "middle", "lower")


class AreaProfile(NamedTuple):
    """One lung from apex to base: its lung area, lesion area and height at each level (a slice or a row)."""

    lung: FloatArray
    lesion: FloatArray
    heights: FloatArray

    def flip_order(self) -> "AreaProfile":
        return AreaProfile(self.lung[::-1], self.lesion[::-1], self.heights[::-1])


def compute_thirds_pct(profiles: Sequence[AreaProfile]) -> dict[str, float | None]:
    """Compute the involvement of each third, pooled over `profiles`. Each lung is divided by its own height."""
    lung, lesion = np.zeros(len(THIRDS)), np.zeros(len(THIRDS))
    for profile in profiles:
        lung += _sum_by_third(profile.lung, profile)
        lesion += _sum_by_third(profile.lesion, profile)
    return {
        name: compute_percent(lesion_volume, lung_volume)
        for name, lesion_volume, lung_volume in zip(THIRDS, lesion, lung, strict=True)
    }


def _sum_by_third(areas: FloatArray, profile: AreaProfile) -> FloatArray:
    lung_levels = np.flatnonzero(profile.lung)
    if not len(lung_levels):
        return np.zeros(len(THIRDS))
    edges = np.r_[0, profile.heights.cumsum()]
    boundaries = np.linspace(edges[lung_levels[0]], edges[lung_levels[-1] + 1], len(THIRDS) + 1)
    return np.diff(np.interp(boundaries, edges, np.r_[0, (areas * profile.heights).cumsum()]))
