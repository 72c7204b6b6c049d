"""The change between two analyses as HTML fragments and images, which the report and the web app share."""

import numpy as np

from covidapp.core.arrays import FloatArray, RgbImage
from covidapp.core.labels import LUNGS
from covidapp.core.text import pluralize
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.follow_up import NOT_REGISTERED_WARNING, FollowUp
from covidapp.render import views
from covidapp.render.templating import render_fragment

IMAGE_SIDE = 512


def format_interval(follow_up: FollowUp) -> str:
    """Describe the time between the scans, or state that their dates are unknown."""
    if not follow_up.dated:
        return "In the order given, since the files do not tell which came first"
    return f"{pluralize(follow_up.days, 'day')} apart" if follow_up.days else "On the same day"


def render_tables(follow_up: FollowUp) -> str:
    """Render a table of earlier and later measurements for each region."""
    rows_by_region: dict[str, list[tuple[str, ...]]] = {}
    for metric in follow_up.changes.values():
        measure = metric.measure[0].upper() + metric.measure[1:]
        rows_by_region.setdefault(metric.region, []).append(
            (measure, f"{metric.earlier:,.1f}", f"{metric.later:,.1f}", f"{metric.change:+,.1f}")
        )
    return render_fragment("change_tables", rows_by_region, NOT_REGISTERED_WARNING)


def draw_images(follow_up: FollowUp, earlier_name: str = "", later_name: str = "") -> dict[str, RgbImage]:
    """Return each scan's axial view, and for volumes a coronal view, by caption.

    The planes are the most affected ones of the more affected scan, and those at the same level in the other.
    """
    analyses = {
        f"Earlier: {earlier_name}".rstrip(": "): follow_up.earlier,
        f"Later: {later_name}".rstrip(": "): follow_up.later,
    }
    source = max(analyses.values(), key=lambda analysis: analysis.involvement_pct or 0)
    images = {
        caption: views.draw_axial_view(
            analysis, match_plane(source, analysis, 0, source.most_affected_slice), side=IMAGE_SIDE
        )
        for caption, analysis in analyses.items()
    }
    if source.scan.is_volume:
        row = views.find_most_affected_row(source)
        for caption, analysis in analyses.items():
            matched_row = match_plane(source, analysis, 1, row)
            images[f"{caption}, coronal"] = views.draw_coronal_view(analysis, matched_row, side=IMAGE_SIDE)
    return images


def match_plane(source: Analysis, target: Analysis, axis: int, index: int) -> int:
    """Return the plane of `target` that divides its lungs' volume as plane `index` divides that of `source`.

    `axis` is 0 for axial planes and 1 for coronal ones.
    """

    def compute_levels(analysis: Analysis) -> FloatArray:
        areas = np.count_nonzero(analysis.canonical_masks[LUNGS][:, :, ::4], axis=(1 - axis, 2))
        levels = (np.cumsum(areas) - areas / 2) / max(areas.sum(), 1)
        return 1 - levels if axis == 0 and not analysis.is_apex_first else levels

    return index if target is source else int(np.abs(compute_levels(target) - compute_levels(source)[index]).argmin())
