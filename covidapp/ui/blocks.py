"""The layout of the Gradio app."""

# Imported first, since it sets environment variables that Gradio reads on import.
from covidapp.ui.environment import CACHE_DIRECTORY  # isort: split

import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from typing import Any

import gradio as gr

from covidapp.models.weights import WeightsSource, load_weights
from covidapp.render.templating import render_template
from covidapp.review.directory import ReviewDirectory
from covidapp.ui.examples import list_examples
from covidapp.ui.markup import create_html
from covidapp.ui.page import Page
from covidapp.ui.panels.cases import add_case_table, add_rejection_notice, add_series_menu
from covidapp.ui.panels.connection import add_header
from covidapp.ui.panels.download import add_download
from covidapp.ui.panels.options import add_examples, add_options
from covidapp.ui.panels.result import add_result
from covidapp.ui.panels.review import add_review_controls, open_cohort
from covidapp.ui.panels.status import add_status
from covidapp.ui.panels.uploader import add_uploader
from covidapp.ui.server.endpoint import add_endpoint
from covidapp.ui.server.limits import StorageQuota
from covidapp.ui.server.upload_cache import UploadCache
from covidapp.ui.state.analyses import AnalysisCache
from covidapp.ui.state.files import get_public_directory
from covidapp.ui.state.session import Session
from covidapp.ui.state.store import GRACE_PERIOD_SECONDS, IDLE_TIMEOUT_SECONDS, SessionStore
from covidapp.ui.tabs.compare import add_compare_tab
from covidapp.ui.tabs.dates import add_dates_tab
from covidapp.ui.tabs.evidence import add_evidence_tab
from covidapp.ui.tabs.measurements import add_measurements_tab
from covidapp.ui.tabs.reference import add_reference_tab
from covidapp.ui.tabs.stages import add_stages_tab
from covidapp.ui.tabs.surface import add_surface_tab

MAX_QUEUE_SIZE = 200
CLEANUP_INTERVAL_SECONDS = 2
STYLE_SHEETS = ("render/summary.css", "ui/page.css", "ui/viewer/viewer.css")

# The title of each tab below the chain, and the function that fills it, by the tab's id.
TABS: dict[str, tuple[str, Callable[[Page, str], None]]] = {
    "measurements": ("Measurements", add_measurements_tab),
    "stages": ("Stages", add_stages_tab),
    "compare": ("Compare methods", add_compare_tab),
    "reference": ("Reference mask", add_reference_tab),
    "dates": ("Two dates", add_dates_tab),
    "surface": ("3D", add_surface_tab),
}
REVIEW_TAB_IDS = ("measurements", "stages", "compare", "surface")


class CovidappBlocks(gr.Blocks):
    """The app, with the server-side state that serving it needs."""

    store: SessionStore
    quota: StorageQuota
    upload_cache: UploadCache


def create_app(weights_source: WeightsSource = None) -> CovidappBlocks:
    """Build the app.

    Parameters
    ----------
    weights_source
        A directory or `hf://OWNER/REPO[@REVISION]`. The default is COVIDAPP_WEIGHTS, or else the bundled weights.

    Raises
    ------
    CovidappError
        If the weights or the examples' directory are invalid.
    """
    return _create_blocks(SessionStore(AnalysisCache(load_weights(weights_source))), _add_analysis_workspace)


def create_review_app(directory: ReviewDirectory, reviewer: str) -> CovidappBlocks:
    """Build the app of `covidapp review`, which has neither uploads nor an API. Decisions name `reviewer`."""

    def add_workspace(page: Page, _demo: CovidappBlocks) -> None:
        add_review_controls(page, reviewer)
        add_status(page)
        _add_results(page, REVIEW_TAB_IDS)

    store = SessionStore(AnalysisCache(directory.weights), partial(open_cohort, directory=directory))
    return _create_blocks(store, add_workspace, "Review")


def _create_blocks(
    store: SessionStore, add_workspace: Callable[[Page, CovidappBlocks], None], workspace_title: str = "Analyse"
) -> CovidappBlocks:
    store.cache.weights.verify_checksums()
    gr.set_static_paths(get_public_directory())
    upload_cache = UploadCache(CACHE_DIRECTORY)
    with CovidappBlocks(title="covidapp", analytics_enabled=False, fill_width=True) as demo:
        demo.store, demo.upload_cache = store, upload_cache
        demo.quota = StorageQuota(upload_cache.directory, store.count_stored_bytes)
        page = Page(store)
        # In the page, and not an argument of `launch`, so that a mounted app has it too.
        css = "".join(files("covidapp").joinpath(path).read_text("utf-8") for path in STYLE_SHEETS)
        create_html(f"<style>{css}</style>", elem_id="style")
        redraw_trigger = add_header(page)
        with gr.Tabs(elem_id="sections") as sections:
            with gr.Tab(workspace_title, id="workspace", elem_id="workspace"):
                add_workspace(page, demo)
            with gr.Tab("Evidence", elem_id="evidence"):
                add_evidence_tab(store.cache.weights.manifest)
        with page.create_group():
            page.bind(sections, lambda _: gr.update(selected="workspace"), key=_get_attention_key)
        page.add_redraw_event(redraw_trigger)

        def handle_disconnect(request: gr.Request) -> None:
            store.disconnect_page(request.session_hash)
            upload_cache.disconnect_client(request.session_hash or "")

        demo.unload(handle_disconnect)
    threading.Thread(target=_delete_expired_periodically, args=(store, upload_cache), daemon=True).start()
    demo.queue(max_size=MAX_QUEUE_SIZE, api_open=False)
    return demo


def _add_analysis_workspace(page: Page, demo: CovidappBlocks) -> None:
    _add_intake(page, demo.quota)
    add_status(page)
    with page.create_group():
        add_case_table(page)
        add_series_menu(page)
    _add_results(page, TABS)
    add_endpoint(page.store.cache, demo.upload_cache)
    if os.environ.get("SPACES_ZERO_GPU"):
        import spaces

        # A ZeroGPU Space starts only if some event requests the GPU. This one never fires.
        gr.Button(visible=False).click(spaces.GPU(lambda: None), api_visibility="private")


def _add_intake(page: Page, quota: StorageQuota) -> None:
    introduction = render_template(
        "ui/templates/introduction.html",
        grace_period_seconds=GRACE_PERIOD_SECONDS,
        idle_minutes=IDLE_TIMEOUT_SECONDS // 60,
    )
    create_html(introduction, elem_id="welcome")
    with gr.Row(elem_id="toolbar"):
        add_uploader(page, quota)
        with page.create_group():
            add_download(page)
        with page.create_group():
            add_options(page)
        if examples := list_examples():
            with page.create_group():
                add_examples(page, examples)


def _add_results(page: Page, tab_ids: Iterable[str]) -> None:
    with page.create_group():
        add_rejection_notice(page)
    with gr.Column(elem_id="results"):
        add_result(page)
        with gr.Tabs(elem_id="details", overflow_behavior="wrap") as tabs:
            for tab_id in tab_ids:
                title, add_content = TABS[tab_id]
                with (
                    gr.Tab(title, id=tab_id, elem_id=f"tab-{tab_id}", elem_classes="lazy-view") as tab,
                    page.create_group(),
                ):
                    add_content(page, tab_id)
                page.on(tab.select, lambda session, tab_id=tab_id: setattr(session, "tab", tab_id), is_passive=True)
    # The constant key sends the selection only to a newly loaded page.
    with page.create_group():
        page.bind(tabs, _restore_tab, key=lambda _: "")


def _restore_tab(session: Session) -> Any:
    tab_id, session.tab_to_restore = session.tab_to_restore, ""
    return gr.update(selected=tab_id) if tab_id else gr.skip()


def _get_attention_key(session: Session) -> tuple[object, ...]:
    """A new upload, a question or an expiry brings the workspace to the front."""
    return session.upload and session.upload.id, session.confirmation is not None


def _delete_expired_periodically(sessions: SessionStore, upload_cache: UploadCache) -> None:
    while True:
        time.sleep(CLEANUP_INTERVAL_SECONDS)
        sessions.delete_expired(time.time())
        upload_cache.delete_expired(time.time())
