"""The page's header, and the component that connects the page to its session."""

import time
from typing import Any

import gradio as gr
from pydantic import BaseModel

from covidapp.ui.markup import create_html
from covidapp.ui.page import EVENT_OPTIONS, Page, build_script_call
from covidapp.ui.state.session import DELETION_QUESTION, Notice, Session
from covidapp.ui.state.store import ConnectionRequest

PURPOSE = "Finds, outlines and measures pneumonia on a chest CT or X-ray."


class CloseRequest(BaseModel):
    """It has no fields."""


def add_header(page: Page) -> Any:
    """Return the event by which the page requests a redraw."""
    with gr.Row(elem_id="header"):
        create_html(f"<header><h1>covidapp</h1><p>{PURPOSE}</p></header>")
        logout_button = gr.Button("Log out", size="sm", visible=False, scale=0, min_width=0, elem_id="logout")
    connection = gr.HTML(
        html_template='<p id="announcement" aria-live="polite"></p>',
        js_on_load=build_script_call(
            "scripts/page.js",
            "initializePage(element, props, watch, server, {connect: (request) => trigger('connect', {request}), "
            "redraw: () => trigger('redraw'), activity: () => trigger('activity')})",
        ),
        server_functions=[page.create_server_function(close_page, CloseRequest)],
        apply_default_css=False,
        elem_id="connection",
    )

    def connect_page(event: gr.EventData, request: gr.Request) -> None:
        page.store.connect_page(ConnectionRequest.model_validate(event.request), request.username, request.session_hash)

    def log_out(session: Session) -> None:
        sessions = [other for other in page.store.list_sessions() if other.browser_id == session.browser_id]

        def end_sessions() -> None:
            # The locks of the others are not taken, since two tabs could log out at once.
            for other in sessions:
                other.delete_upload(Notice("You logged out, so the upload and its results were deleted."))
            session.is_logged_out = True

        has_unsaved_edits = any(other.has_unsaved_edits for other in sessions)
        session.run_after_confirmation(DELETION_QUESTION if has_unsaved_edits else None, end_sessions)

    connection.connect(connect_page, **EVENT_OPTIONS).success(
        js=f"() => {build_script_call('scripts/connection.js', 'confirmConnection()')}"
    )
    page.on(connection.activity, lambda session: None, is_passive=True)
    page.on(logout_button.click, log_out)
    page.bind_visibility(logout_button, lambda session: session.username)
    page.bind(connection, _describe_state)
    return connection.redraw


def close_page(session: Session, _request: CloseRequest) -> None:
    session.closed_at = time.time()


def _describe_state(session: Session) -> dict[str, Any]:
    """The style sheet shows and hides the parts of the page by its `phase`."""
    item, announcement = session.open_analysis, ""
    if session.job:
        phase = "uploading" if session.transfer else "working"
    elif item and item.summary:
        record = item.summary.record
        phase, announcement = "result", f"{item.source.name}: {record['title']}. {record['wording']}"
    else:
        phase = "rejected" if session.upload else "empty"
    return {
        "phase": phase,
        "announcement": announcement,
        "hasUpload": session.upload is not None,
        "hasUnsavedEdits": session.has_unsaved_edits,
        "isConfirming": session.confirmation is not None,
        "isLoggedOut": session.is_logged_out,
    }
