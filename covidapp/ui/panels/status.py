"""Progress with Cancel, notices, the confirmation prompt and the expiry warning."""

import asyncio
import math
import time
from typing import Any

import gradio as gr

from covidapp.ui.markup import create_html, render_notices
from covidapp.ui.page import Page
from covidapp.ui.state.session import Notice, Session
from covidapp.ui.state.store import EXPIRY_WARNING_SECONDS, compute_remaining_seconds

PROGRESS_INTERVAL_SECONDS = 0.1
# The browser knows these two, and the server does not.
_CLIENT_STATUS = (
    '<p id="offline" class="notice" role="status" hidden>The server cannot be reached. Your work is kept, and the page '
    "keeps trying.</p>"
)
_UPLOAD_PROGRESS = '<label id="upload-progress"><span>Uploading</span><progress></progress></label>'


def add_status(page: Page) -> None:
    create_html(_CLIENT_STATUS, elem_id="client-status")
    with page.create_group():
        _add_banners(page)
    _add_progress(page)


def _add_banners(page: Page) -> None:
    with gr.Row(visible=False, elem_id="confirmation", elem_classes="banner") as confirmation_row:
        question = create_html()
        decline_button = gr.Button("Go back", variant="primary", size="sm", scale=0, elem_id="decline")
        accept_button = gr.Button("Continue", size="sm", scale=0)
    page.bind_visibility(confirmation_row, lambda session: session.confirmation)
    page.bind(question, lambda session: _render_errors(session.confirmation and session.confirmation.question))
    page.on(accept_button.click, _accept_confirmation, is_passive=True)
    page.on(decline_button.click, Session.dismiss_confirmation)

    with gr.Row(visible=False, elem_id="expiry", elem_classes="banner") as expiry_row:
        expiry_warning = create_html()
        keep_button = gr.Button("Keep working", variant="primary", size="sm", scale=0)
    page.bind_visibility(expiry_row, _describe_expiry)
    page.bind(expiry_warning, lambda session: _render_errors(_describe_expiry(session)))
    page.on(keep_button.click, lambda session: None)

    with gr.Row(visible=False, elem_id="notices", elem_classes="banner") as notice_row:
        notices = create_html()
        dismiss_button = gr.Button("OK", size="sm", scale=0)
    page.bind_visibility(notice_row, lambda session: session.notices)
    page.bind(notices, lambda session: render_notices(session.notices))
    page.on(dismiss_button.click, lambda session: session.notices.clear())


def _add_progress(page: Page) -> None:
    with gr.Row(elem_id="working", elem_classes="banner"):
        progress_box = gr.HTML(
            "", html_template=_UPLOAD_PROGRESS, js_on_load="watch('value', () => props.value && trigger('start'))"
        )
        cancel_button = gr.Button("Cancel", size="sm", scale=0, elem_id="cancel")

    async def follow_job(key: str, progress: gr.Progress = gr.Progress()) -> None:  # noqa: B008
        """The job has a thread of its own, since Gradio cancels a queued event when the page reloads."""
        session = page.store.get_session(key)
        while (job := session.job) and not session.transfer:
            progress(job.fraction, desc=job.description)
            await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)

    page.bind(progress_box, lambda session: session.job.id if session.job and not session.transfer else "")
    options: dict[str, Any] = {
        "queue": True,
        "concurrency_limit": None,
        "show_progress": "full",
        "show_progress_on": progress_box,
    }
    page.redraw_after(page.listen(progress_box.start, follow_job, **options))
    page.on(cancel_button.click, Session.cancel_job)


def _accept_confirmation(session: Session) -> None:
    confirmation, session.confirmation = session.confirmation, None
    if confirmation:
        confirmation.action()


def _describe_expiry(session: Session) -> str:
    seconds = compute_remaining_seconds(session, time.time())
    if seconds > EXPIRY_WARNING_SECONDS:
        return ""
    return (
        f"Without any action, this upload and its corrections will be deleted in {max(math.ceil(seconds / 60), 1)} min."
    )


def _render_errors(text: str | None) -> str:
    return render_notices([Notice(text, is_error=True)] if text else [])
