"""Every flag of an analysis, other than those that the readers attach to the scan."""

from typing import TYPE_CHECKING

from covidapp.core.flags import Flag
from covidapp.pipeline.flags.masks import check_masks
from covidapp.pipeline.flags.scan import check_scan

if TYPE_CHECKING:
    from covidapp.pipeline.analysis import Analysis


def find_flags(analysis: "Analysis") -> tuple[Flag, ...]:
    """Compute the flags from the current masks and measurements of `analysis`. No model runs."""
    return (*check_scan(analysis), *check_masks(analysis))
