"""Parts of the page that are slow to draw. Each has its own event, which runs only while the part is shown."""

import pickle
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import gradio as gr
from pydantic import HttpUrl

from covidapp.core.resources import get_cpu_count
from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.models.weights import ModelRegistry
from covidapp.ui.page import Page, build_script_call
from covidapp.ui.state.analyses import LoadedAnalysis
from covidapp.ui.state.jobs import JobCancelled, acquire_semaphore, create_id
from covidapp.ui.state.session import Session
from covidapp.ui.state.upload import CaseAnalysis, Upload

_STATUS_TEMPLATE = (
    '<div class="view-status" data-state="empty"><p class="working">Working…</p><p role="status"></p></div>'
)
_draw_semaphore = threading.Semaphore(get_cpu_count())

Drawing = TypeVar("Drawing")


@dataclass(frozen=True)
class ViewContext:
    """A snapshot of a session with an open analysis. `index` is the viewer's slice.

    `root_url` is the app's address as the page knows it. Gradio omits a mount path from the URLs of unqueued events.
    """

    session: Session
    upload: Upload
    item: CaseAnalysis
    index: int
    tab: str | None
    root_url: str

    @property
    def weights(self) -> ModelRegistry:
        return self.session.cache.weights

    @cached_property
    def loaded(self) -> LoadedAnalysis:
        return self.session.cache.load(self.item, self.check_cancelled)

    def check_cancelled(self, _fraction: float = 0) -> None:
        """A progress callback, which cancels the work once the user has opened another scan or tab."""
        if self.session.open_analysis is not self.item or self.tab not in (None, self.session.tab):
            raise JobCancelled

    def cache_drawing(self, name: Hashable, draw: Callable[[], Drawing]) -> Drawing:
        """Return the picklable result of `draw` for this slice. It must not depend on the user's corrections."""

        def draw_with_size() -> tuple[Drawing, int]:
            return (drawing := draw()), len(pickle.dumps(drawing))

        return self.session.cache.compute_once(self.item, (name, self.index), draw_with_size, self.check_cancelled)

    def describe_slice(self) -> str:
        """Return "Slice 3 of 67", or "" for a single image."""
        slice_count = self.loaded.original.slices
        return f"Slice {self.index + 1} of {slice_count}" if slice_count > 1 else ""


class LazyView:
    """Create it in the container whose content it draws, before that content.

    Parameters
    ----------
    tab
        The id of the tab that shows it, or None if it is always shown.
    get_key
        Returns everything in a session, apart from the open analysis, that the drawing depends on.
    """

    def __init__(self, page: Page, tab: str | None, get_key: Callable[[Session, CaseAnalysis], object]) -> None:
        self._page, self._tab, self._get_key = page, tab, get_key
        self._status = gr.HTML(
            "",
            html_template=_STATUS_TEMPLATE,
            js_on_load=build_script_call(
                "scripts/lazy_view.js", "initializeLazyView(element, props, watch, (data) => trigger('draw', data))"
            ),
            apply_default_css=False,
            drawn_key="",
            message="",
            attempt_id="",
        )
        page.bind(self._status, self._build_key)

    def on_draw(
        self,
        draw: Callable[[ViewContext], dict[Any, Any]],
        outputs: Sequence[Any],
        prepare: Callable[[ViewContext], object] = lambda context: context.loaded,
    ) -> None:
        """Draw with `draw`, which returns updates by component. A `ScanError` is shown instead of `outputs`.

        One drawing runs on each CPU at a time. Work on a whole volume belongs in `prepare`, which runs before that
        limit, so that it does not delay other users.
        """

        def handle_draw(session_key: str, event: gr.EventData) -> dict[Any, Any]:
            root_url = str(HttpUrl(event.root_url))
            session = self._page.store.get_session(session_key)
            with session.lock:
                key, item, upload = self._build_key(session), session.open_analysis, session.upload
                context = item and upload and ViewContext(session, upload, item, item.cursor[0], self._tab, root_url)

            def check_current(_fraction: float = 0) -> None:
                if self._build_key(session) != key:
                    raise JobCancelled

            try:
                if not key or not context:
                    raise JobCancelled
                with translate_unexpected_errors():
                    prepare(context)
                    with acquire_semaphore(_draw_semaphore, check_current):
                        check_current()
                        updates = draw(context)
                    # The drawing may have read later values than `key` has.
                    drawn_key = key if self._build_key(session) == key else f"{key} {create_id()}"
                    return {**updates, self._status: gr.update(drawn_key=drawn_key, message="")}
            except ScanError as error:
                return {self._status: gr.update(drawn_key=key, message=str(error))}
            except JobCancelled:
                return {self._status: gr.update(attempt_id=create_id())}

        self._page.listen(self._status.draw, handle_draw, outputs=[*outputs, self._status])

    def _build_key(self, session: Session) -> str:
        item = session.open_analysis
        if item is None or item.summary is None or self._tab not in (None, session.tab):
            return ""
        return f"{item.id} {zlib.crc32(ascii(self._get_key(session, item)).encode())}"
