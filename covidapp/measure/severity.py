"""Severity scores, computed from the involvement percentage of each lung or lobe."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from covidapp.core.labels import Modality

# Involvement below this scores 0, because the models segment small false positives in healthy lungs too.
MIN_INVOLVEMENT_PCT = 0.5


@dataclass(frozen=True)
class Severity:
    scale: str
    score: int

    def __str__(self) -> str:
        return f"CT-{self.score}" if self.scale == "CT" else f"{self.scale} {self.score}/8"


def compute_severity(modality: Modality, right_pct: float | None, left_pct: float | None) -> Severity:
    """Grade CT from CT-0 to CT-4 by the worse lung, and X-ray by the simplified RALE score: both grades summed."""
    grades = _compute_lung_grade(right_pct), _compute_lung_grade(left_pct)
    return Severity("CT", max(grades)) if modality is Modality.CT else Severity("RALE", sum(grades))


def compute_severity_25(lobes_pct: Iterable[float | None]) -> int:
    """Compute the 25-point CT severity score of the COVID-19 literature: the sum of the five lobe scores."""
    return sum(compute_lobe_score(involvement_pct) for involvement_pct in lobes_pct)


def compute_lobe_score(involvement_pct: float | None) -> int:
    """Score a lobe: 0 for no involvement, then 1 to 5 for <5%, 5–25%, >25 to <50%, 50–75% and >75%."""
    involvement_pct = round(involvement_pct or 0, 9)
    if involvement_pct < MIN_INVOLVEMENT_PCT:
        return 0
    if involvement_pct < 5:
        return 1
    if involvement_pct <= 25:
        return 2
    if involvement_pct < 50:
        return 3
    return 4 if involvement_pct <= 75 else 5


def _compute_lung_grade(involvement_pct: float | None) -> int:
    if involvement_pct is None or involvement_pct < MIN_INVOLVEMENT_PCT:
        return 0
    # Floating-point error must not push exactly 25% into the next grade.
    return math.ceil(round(involvement_pct / 25, 9))
