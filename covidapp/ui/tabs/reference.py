"""The tab that scores every segmenter against an uploaded lesion mask."""

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

import gradio as gr
import numpy as np

from covidapp.core.arrays import Mask
from covidapp.core.labels import LESIONS
from covidapp.errors import ScanError
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.comparison import MethodComparison
from covidapp.pipeline.prepare import resize_mask_like, rotate_masks
from covidapp.render import glossary, summary
from covidapp.render.stages import build_difference_legend, draw_difference
from covidapp.ui.gallery import StageGallery, encode_stages
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html, render_heading
from covidapp.ui.page import Page
from covidapp.ui.state.decoder import read_reference_mask
from covidapp.ui.state.files import FileTransfer
from covidapp.ui.state.jobs import acquire_semaphore
from covidapp.ui.state.session import Session
from covidapp.ui.state.upload import CaseAnalysis
from covidapp.ui.tabs.compare import COLUMN_COUNT, CORRECTION_TITLE, run_segmenters

if TYPE_CHECKING:
    from covidapp.evaluation.mask_metrics import MaskScores

MAX_CONCURRENT_VOLUMES = 2
NO_REFERENCE_MESSAGE = "Choose or drop a lesion mask for this scan: an image, NIfTI, NRRD, MHA or DICOM SEG."
METRIC_DEFINITIONS = (
    "Precision is the fraction of the mask that the reference has too, and recall the fraction of the reference that "
    "was found. Dice and F are their harmonic mean. VOE is 1 less the overlap over the union, and RVD the relative "
    "difference in size. ASD, RMSD and MSD are the mean, root-mean-square and largest distance between the edges."
)
_LEGEND = build_difference_legend("Extra", "Missed", "Agreed")
_volume_semaphore = threading.Semaphore(MAX_CONCURRENT_VOLUMES)


def add_reference_tab(page: Page, tab_id: str) -> None:
    with gr.Row(elem_classes="controls"):
        choose_button = gr.Button("Choose a lesion mask", size="sm", scale=0)
        remove_button = gr.Button("Remove the mask", size="sm", scale=0, visible=False)
    choose_button.click(js="() => document.getElementById('reference-file').click()")
    page.on(remove_button.click, _remove_reference)
    page.bind_visibility(remove_button, lambda session: session.open_analysis and session.open_analysis.reference)

    view = LazyView(page, tab_id, _get_view_key)
    scores = create_html(elem_id="scores")
    gallery = StageGallery("Errors of each method", "reference-errors", COLUMN_COUNT)

    def draw(context: ViewContext) -> dict[Any, Any]:
        original, index, reference = context.loaded.original, context.index, _get_reference(context)[0]
        masks = run_segmenters(context, MethodComparison(original, index, context.weights))
        outputs = BaselineMethodOutputs.from_analysis(context.loaded.edited, context.weights, index)
        working_reference = resize_mask_like(reference[index], original.prepared.images)
        stages = [draw_difference(outputs, title, mask, working_reference, _LEGEND) for title, mask in masks.items()]
        all_scores = _score_slice(context, masks, reference[index]) | _score_volumes(context)
        return {scores: _render_scores(context, all_scores), **gallery.render(context, encode_stages(stages))}

    view.on_draw(draw, [scores, *gallery.outputs], prepare=_score_volumes)


def _get_view_key(_session: Session, item: CaseAnalysis) -> object:
    return item.cursor[0], item.summary and item.summary.id, item.reference and item.reference.id


def _remove_reference(session: Session) -> None:
    if item := session.open_analysis:
        item.set_reference(None)


def _get_reference_file(context: ViewContext) -> FileTransfer:
    if (file := context.item.reference) is None:
        raise ScanError(NO_REFERENCE_MESSAGE)
    return file


def _get_reference(context: ViewContext) -> tuple[Mask, str]:
    """Return the boolean reference mask in the canonical orientation, and any note on its alignment."""
    file, cache, original = _get_reference_file(context), context.session.cache, context.loaded.original

    def read_mask() -> tuple[tuple[Mask, str], int]:
        with acquire_semaphore(_volume_semaphore, context.check_cancelled):
            read = partial(read_reference_mask, original.scan, file.directory.path / file.paths[0])
            mask, note = cache.decoders.call(read, context.check_cancelled)
        rotated = rotate_masks({LESIONS: mask}, -original.prepared.orientation.rotation_count)[LESIONS]
        return (rotated, note), mask.nbytes

    return cache.compute_once(context.item, file.id, read_mask, context.check_cancelled, is_private=True)


def _list_full_resolution_analyses(context: ViewContext) -> dict[str, Analysis]:
    analyses = {glossary.get_method_term(context.item.options.segmenter).title: context.loaded.original}
    return analyses | ({CORRECTION_TITLE: context.loaded.edited} if context.loaded.edits else {})


def _score_slice(context: ViewContext, masks: dict[str, Mask], reference: Mask) -> dict[str, "MaskScores"]:
    from covidapp.evaluation.mask_metrics import score_masks  # Slow to import.

    scan, analyses = context.loaded.original.canonical_scan, _list_full_resolution_analyses(context)
    return {
        f"{title}, this slice" if scan.is_volume else title: score_masks(
            analyses[title].canonical_masks[LESIONS][context.index]
            if title in analyses
            else resize_mask_like(mask, reference),
            reference,
            scan.pixel_mm,
        )
        for title, mask in masks.items()
    }


def _score_volumes(context: ViewContext) -> dict[str, "MaskScores"]:
    """The scores are cached, so that scrolling through a study does not measure its surfaces again."""
    from covidapp.evaluation.mask_metrics import score_masks

    scan, reference = context.loaded.original.canonical_scan, _get_reference(context)[0]
    spacing = (float(np.mean(scan.slice_mm)), *scan.pixel_mm) if scan.slice_mm and scan.pixel_mm else None

    def score_volume(analysis: Analysis) -> tuple["MaskScores", int]:
        with acquire_semaphore(_volume_semaphore, context.check_cancelled):
            return score_masks(analysis.canonical_masks[LESIONS], reference, spacing), 1

    checksums = context.item.summary and tuple(context.item.summary.volume["chunkChecksums"])
    return {
        f"{title}, whole study": context.session.cache.compute_once(
            context.item,
            (_get_reference_file(context).id, title == CORRECTION_TITLE and checksums),
            partial(score_volume, analysis),
            context.check_cancelled,
            is_private=True,
        )
        for title, analysis in _list_full_resolution_analyses(context).items()
        if scan.is_volume
    }


def _render_scores(context: ViewContext, scores: dict[str, "MaskScores"]) -> str:
    from covidapp.evaluation.mask_metrics import METRIC_NAMES

    _, note = _get_reference(context)
    rows = [
        [title, *(summary.format_number(getattr(item, name.lower()), 3) for name in METRIC_NAMES), item.distance_unit]
        for title, item in scores.items()
    ]
    return (
        render_heading(f"Against {_get_reference_file(context).paths[0].name}", context.describe_slice())
        + (f"<p><strong>{note}</strong></p>" if note else "")
        + summary.render_table(["Lesions by", *METRIC_NAMES, "Distances in"], rows)
        + f'<p class="quiet">{METRIC_DEFINITIONS}</p>{summary.render_legend(_LEGEND)}'
    )
