"""An analysis as HTML: the answer, and the measurements. A click on a `data-voxel` moves the viewer there."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from covidapp.core.labels import (
    CLASS_DISPLAY_NAMES,
    ETIOLOGIES,
    LESIONS,
    LOBES,
    LUNGS,
    REGION_MAPS,
    Label,
    Lung,
    PredictedLabel,
)
from covidapp.measure.lesions import Voxel, find_mask_center
from covidapp.pipeline.analysis import Analysis
from covidapp.render import glossary, summary
from covidapp.render.palette import LEGENDS, Color
from covidapp.render.templating import format_number, render_template

# A region's center is located on every nth row and column.
CENTER_SEARCH_STRIDE = 4
# Minimum lung area as a fraction of the largest slice's. A sliver at the base would show as a spike in the profile.
MIN_LUNG_FRACTION = 0.02


class SliceProfile(NamedTuple):
    """`lines` has the SVG points and the color of each lung's involvement by slice."""

    max_pct: int
    lines: list[tuple[str, Color]]
    legend: dict[str, Color]


def render_answer(analysis: Analysis) -> str:
    """Render the verdict with its probabilities, main measurements and flags."""
    properties = [analysis.modality.display_name + (", set by you" if analysis.options.modality else "")]
    if analysis.scan.is_volume:
        properties.append(f"{analysis.slices} slices")
    if analysis.edited_slices:
        properties.append("edited")
    probabilities = analysis.classification.probabilities
    top_class = max(probabilities, key=probabilities.__getitem__, default="")
    is_unnamed = analysis.verdict is PredictedLabel.ABNORMAL and top_class in ETIOLOGIES
    return render_template(
        "ui/templates/answer.html",
        analysis=analysis,
        summary=summary,
        properties=properties,
        methods=glossary.list_non_default_methods(analysis.options),
        unnamed_class=CLASS_DISPLAY_NAMES[top_class] if is_unnamed else "",
        tiles=_list_tiles(analysis),
    )


def render_measurements(analysis: Analysis) -> str:
    """Render the profile, the regions, the largest lesions and the table of all measurements."""
    return render_template(
        "ui/templates/measurements.html",
        analysis=analysis,
        summary=summary,
        profile=_compute_profile(analysis) if analysis.scan.is_volume else None,
        region_tables=[_render_region_table(analysis, name) for name in REGION_MAPS if name in analysis.masks],
        lesion_table=_render_lesion_table(analysis) if analysis.measurements.largest_lesions else "",
    )


def _list_tiles(analysis: Analysis) -> list[tuple[str, str]]:
    measurements = analysis.measurements
    regions = {"Lungs involved": measurements.both, "Right": measurements.right, "Left": measurements.left}
    tiles = [(label, format_number(region.involvement_pct, 1, "%")) for label, region in regions.items()]
    if analysis.lesion_ml is not None:
        tiles.append(
            (f"Lesion, in {(analysis.lung_ml or 0) / 1000:.1f} L", format_number(analysis.lesion_ml, 0, " mL"))
        )
    if measurements.severity:
        tiles.append(("Severity", str(measurements.severity)))
    if measurements.severity_25 is not None:
        tiles.append(("Lobe score", f"{measurements.severity_25}/25"))
    return tiles


def _compute_profile(analysis: Analysis) -> SliceProfile:
    lung_areas, lesion_areas = (
        np.array(analysis.measurements.lung_pixels),
        np.array(analysis.measurements.lesion_pixels),
    )
    legend = {LEGENDS[LUNGS].names[side]: LEGENDS[LUNGS].colors[side] for side in Lung}
    if not analysis.is_laterality_known:
        lung_areas, lesion_areas = lung_areas.sum(axis=1, keepdims=True), lesion_areas.sum(axis=1, keepdims=True)
        legend = {"Both lungs": LEGENDS[LUNGS].colors[Lung.RIGHT]}
    has_lung = lung_areas > MIN_LUNG_FRACTION * lung_areas.max()
    percentages = np.where(has_lung, 100 * lesion_areas / np.maximum(lung_areas, 1), 0)
    max_pct = 10 * max(1, int(np.ceil(percentages.max() / 10)))
    lines = [
        (" ".join(f"{index + 0.5},{max_pct - pct:.1f}" for index, pct in enumerate(column)), color)
        for column, color in zip(percentages.T, legend.values(), strict=True)
    ]
    return SliceProfile(max_pct, lines, legend)


def _render_region_table(analysis: Analysis, name: str) -> str:
    labels = [label for label in analysis.label_sets[name] if label.key in analysis.measurements.regions]
    return summary.render_table(
        (LEGENDS[name].title, *summary.REGION_COLUMNS),
        summary.format_region_rows(analysis, name),
        row_attributes=[_format_voxel_attribute(voxel) for voxel in _find_region_centers(analysis, name, labels)],
    )


def _find_region_centers(analysis: Analysis, name: str, labels: list[Label]) -> Iterator[Voxel]:
    """Yield the center of each region's lesions, or of the region if it has none."""
    box, stride = analysis.mask_counts.lung_box, CENTER_SEARCH_STRIDE
    regions, lesions = (
        box.crop(analysis.canonical_masks[key])[:, ::stride, ::stride].copy() for key in (name, LESIONS)
    )
    for label in labels:
        region = regions == label.value
        affected = np.logical_and(region, lesions)
        index, row, column = find_mask_center(affected if affected.any() else region) if region.any() else (0, 0, 0)
        yield index, box.top + row * stride, box.left + column * stride


def _render_lesion_table(analysis: Analysis) -> str:
    lesions = analysis.measurements.largest_lesions
    columns = [LEGENDS[LOBES].title.removesuffix("s") if LOBES in analysis.masks else "Location", "Of the lungs"]
    rows = [[_get_region_name(analysis, lesion.voxel), format_number(lesion.pct, 2, "%")] for lesion in lesions]
    if analysis.scan.is_volume:
        columns += ["Volume", "Slice"]
        for row, lesion in zip(rows, lesions, strict=True):
            row += [format_number(lesion.ml, 1, " mL"), str(lesion.voxel[0] + 1)]
    return summary.render_table(columns, rows, row_attributes=[_format_voxel_attribute(item.voxel) for item in lesions])


def _get_region_name(analysis: Analysis, voxel: Voxel) -> str:
    for name in (LOBES, LUNGS) if analysis.is_laterality_known else ():
        if name in analysis.masks and (label := analysis.canonical_masks[name][voxel]):
            return LEGENDS[name].names[int(label)]
    return "Lung"


def _format_voxel_attribute(voxel: Voxel) -> str:
    return 'data-voxel="[{},{},{}]"'.format(*voxel)
