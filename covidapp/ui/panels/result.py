"""The first screen of a result: the answer, the viewer and the published chain."""

import threading
from typing import Any

import gradio as gr

from covidapp.core.arrays import Mask
from covidapp.core.labels import LUNGS, Modality
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.segmenters import WatershedSegmenter
from covidapp.render.stages import draw_chain
from covidapp.render.templating import render_template
from covidapp.ui.gallery import StageGallery, encode_row
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html, render_heading
from covidapp.ui.page import Page
from covidapp.ui.state.jobs import acquire_semaphore
from covidapp.ui.state.session import Session
from covidapp.ui.viewer.component import add_viewer

CHAIN_COLUMN_COUNT = 6
CHAIN_DESCRIPTIONS = {
    Modality.CT: "in the watershed’s lungs, and independent of the answer above",
    Modality.XRAY: "in the watershed’s lungs, and independent of the answer above. The two-path CNN is for CT",
}
_watershed_semaphore = threading.Semaphore()


def add_result(page: Page) -> None:
    with gr.Row(elem_id="overview"):
        answer = create_html(elem_id="answer")
        add_viewer(page)
    page.bind(answer, _render_answer_card)

    with gr.Column(elem_id="chain", elem_classes="lazy-view"):
        view = LazyView(page, None, lambda _, item: item.cursor[0])
        heading = create_html()
        gallery = StageGallery("The published chain", "chain-stages", CHAIN_COLUMN_COUNT)

    def draw(context: ViewContext) -> dict[Any, Any]:
        original = context.loaded.original
        outputs = BaselineMethodOutputs.from_analysis(original, context.weights, context.index)
        row = context.cache_drawing("chain", lambda: encode_row(draw_chain(outputs, _get_watershed_lungs(context))))
        title = render_heading(row.title, context.describe_slice(), CHAIN_DESCRIPTIONS[original.modality])
        return {heading: title, **gallery.render(context, row.stages, row.citation)}

    view.on_draw(draw, [heading, *gallery.outputs], prepare=_get_watershed_lungs)


def _render_answer_card(session: Session) -> str:
    item = session.open_analysis
    if item is None or item.summary is None:
        return ""
    return render_template(
        "ui/templates/answer_card.html",
        name=item.source.name,
        example=session.upload and session.upload.example,
        verdict=item.summary.record["verdict"],
        answer_html=item.summary.answer_html,
    )


def _get_watershed_lungs(context: ViewContext) -> Mask:
    """The chain needs them for the whole volume. Volumes are segmented one at a time."""
    prepared = context.loaded.original.prepared

    def segment_lungs() -> tuple[Mask, int]:
        semaphore = _watershed_semaphore if len(prepared.images) > 1 else threading.Semaphore()
        with acquire_semaphore(semaphore, context.check_cancelled):
            lungs = WatershedSegmenter().segment(prepared, None, context.check_cancelled).label_maps[LUNGS] > 0
        return lungs, lungs.nbytes

    return context.session.cache.compute_once(context.item, "watershed", segment_lungs, context.check_cancelled)
