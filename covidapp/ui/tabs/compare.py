"""The tab with every segmenter and every classifier side by side."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from covidapp.core.arrays import Mask
from covidapp.core.labels import CLASS_DISPLAY_NAMES, LESIONS
from covidapp.errors import ScanError
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.comparison import ACTIVATION_MAP_CLASSIFIER, MethodComparison, get_verdict_title
from covidapp.pipeline.prepare import resize_mask_like
from covidapp.pipeline.verdict import ClassificationResult
from covidapp.render import glossary, overlays, summary
from covidapp.render.stages import (
    LESION_LEGEND,
    Stage,
    build_difference_legend,
    compute_lung_box,
    draw_difference,
    draw_lesion_overlay,
)
from covidapp.render.templating import render_template
from covidapp.ui.gallery import EncodedStage, StageGallery, encode_stages
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html, render_heading
from covidapp.ui.page import Page

CORRECTION_TITLE = "Your correction"
COLUMN_COUNT = 4


class ComparisonDrawing(NamedTuple):
    masks: list[EncodedStage]
    differences: list[EncodedStage]
    heatmaps: list[EncodedStage]
    legend_html: str
    tables_html: str


def add_compare_tab(page: Page, tab_id: str) -> None:
    view = LazyView(page, tab_id, lambda _, item: (item.cursor[0], item.summary and item.summary.id))
    mask_heading = create_html()
    mask_gallery = StageGallery("Lesions by each method", "compare-masks", COLUMN_COUNT)
    difference_heading = create_html()
    difference_gallery = StageGallery("Where they differ", "compare-differences", COLUMN_COUNT)
    tables = create_html()
    heatmap_gallery = StageGallery("Activation map", "compare-heatmap", COLUMN_COUNT)

    def draw(context: ViewContext) -> dict[Any, Any]:
        compare = partial(_draw_comparison, context)
        drawing = compare() if context.loaded.edits else context.cache_drawing("compare", compare)
        return {
            mask_heading: render_heading("Lesions by each method", context.describe_slice(), "in the answer’s lungs"),
            **mask_gallery.render(context, drawing.masks),
            difference_heading: render_heading("Where they differ") + drawing.legend_html,
            **difference_gallery.render(context, drawing.differences),
            tables: drawing.tables_html,
            **heatmap_gallery.render(context, drawing.heatmaps),
        }

    galleries = [*mask_gallery.outputs, *difference_gallery.outputs, *heatmap_gallery.outputs]
    view.on_draw(draw, [mask_heading, difference_heading, tables, *galleries])


def run_segmenters(context: ViewContext, comparison: MethodComparison) -> dict[str, Mask]:
    """Return the slice's lesions at the working resolution, by method title. A corrected mask is listed apart."""
    masks = {glossary.get_method_term(name).title: mask > 0 for name, mask in comparison.run_segmenters().items()}
    if context.index in context.loaded.edits:
        lesions = context.loaded.edited.canonical_masks[LESIONS][context.index]
        masks[CORRECTION_TITLE] = resize_mask_like(lesions, comparison.lungs) > 0
    return masks


def _draw_comparison(context: ViewContext) -> ComparisonDrawing:
    comparison = MethodComparison(context.loaded.original, context.index, context.weights)
    classifications = comparison.run_classifiers()
    if not classifications:
        raise ScanError("The models found no lung in this slice.")
    outputs = BaselineMethodOutputs.from_analysis(context.loaded.edited, context.weights, context.index)
    masks = run_segmenters(context, comparison)
    selected_title = glossary.get_method_term(context.loaded.original.options.segmenter).title
    legend = build_difference_legend("This method only", f"{selected_title} only", "Both")
    differences = [
        draw_difference(outputs, f"{title} against {selected_title}", mask, masks[selected_title], legend)
        for title, mask in masks.items()
        if title != selected_title
    ]
    heatmaps = _draw_heatmaps(outputs, comparison, classifications)
    return ComparisonDrawing(
        encode_stages([_draw_mask(outputs, title, mask) for title, mask in masks.items()]),
        encode_stages(differences),
        encode_stages(heatmaps),
        summary.render_legend(legend),
        _render_tables(context, masks, classifications, heatmaps),
    )


def _draw_mask(outputs: BaselineMethodOutputs, title: str, mask: Mask) -> Stage:
    fraction = int(np.count_nonzero(mask)) / max(int(np.count_nonzero(outputs.lungs)), 1)
    return Stage(f"{title}: {fraction:.1%} of the lung", draw_lesion_overlay(outputs, mask), "", LESION_LEGEND)


def _draw_heatmaps(
    outputs: BaselineMethodOutputs, comparison: MethodComparison, classifications: Mapping[str, ClassificationResult]
) -> list[Stage]:
    if ACTIVATION_MAP_CLASSIFIER not in classifications:
        return []
    name, activation_map = comparison.compute_activation_map(classifications[ACTIVATION_MAP_CLASSIFIER])
    crop = compute_lung_box(outputs.lungs).crop
    stage = Stage(
        f"Evidence for “{CLASS_DISPLAY_NAMES[name]}”",
        overlays.draw_heatmap(crop(outputs.image), crop(activation_map)),
        "Where the default classifier's network finds more of this class than of the others. It is no lesion mask.",
        overlays.build_heatmap_legend("None", "Some", "The most in this image"),
    )
    return [stage]


def _render_tables(
    context: ViewContext,
    masks: Mapping[str, Mask],
    classifications: Mapping[str, ClassificationResult],
    heatmaps: list[Stage],
) -> str:
    from covidapp.evaluation.mask_metrics import compute_dice  # Slow to import.

    analysis = context.loaded.edited
    classifiers = [
        (glossary.get_method_term(name).title, get_verdict_title(analysis, result), result)
        for name, result in classifications.items()
    ]
    return render_template(
        "ui/templates/comparison.html",
        summary=summary,
        titles=list(masks),
        dice_rows=[
            [title, *(f"{compute_dice(mask, other):.2f}" for other in masks.values())] for title, mask in masks.items()
        ],
        classifiers=classifiers,
        is_volume=analysis.scan.is_volume,
        heatmaps=heatmaps,
    )
