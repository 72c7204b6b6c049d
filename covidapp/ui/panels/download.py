"""Downloading and deleting the results."""

import time
from typing import Any

import gradio as gr
from pydantic import BaseModel

from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.pipeline.analysis import Analysis
from covidapp.ui.page import Page, build_script_call
from covidapp.ui.server.results_zip import write_results_zip
from covidapp.ui.state.case_pair import find_follow_up
from covidapp.ui.state.corrections import Corrections, Edits
from covidapp.ui.state.session import DELETION_QUESTION, Notice, Session
from covidapp.ui.state.upload import UploadedCase

MAX_CONCURRENT_ARCHIVES = 4


class DownloadReceipt(BaseModel):
    """It has no fields."""


def add_download(page: Page) -> None:
    download_button = gr.Button("Download results", variant="primary", size="sm", scale=0, elem_id="download")
    seg_box = gr.Checkbox(
        label="DICOM SEG (names the patient)", visible=False, container=False, scale=0, min_width=0, elem_id="seg"
    )
    delete_button = gr.Button("Delete", size="sm", scale=0, elem_id="delete")
    # Its value is the path of an archive, which the browser then saves.
    saver = gr.HTML(
        "",
        html_template="",
        js_on_load=build_script_call("scripts/download.js", "initializeDownload(props, watch, server)"),
        server_functions=[page.create_server_function(confirm_download, DownloadReceipt)],
        elem_id="download-progress",
    )

    def write_archive(key: str, include_seg: bool, progress: gr.Progress = gr.Progress()) -> str:  # noqa: B008
        session = page.store.get_session(key)
        try:
            with translate_unexpected_errors():
                return _write_archive(session, include_seg, progress)
        except ScanError as error:
            session.notices = [Notice(str(error), is_error=True)]
            return ""

    # As a queued event it responds at once, and a relay does not time out while the archive is written.
    options: dict[str, Any] = {
        "queue": True,
        "show_progress": "full",
        "concurrency_limit": MAX_CONCURRENT_ARCHIVES,
        "show_progress_on": saver,
    }
    page.redraw_after(
        page.listen(download_button.click, write_archive, [seg_box], [saver], trigger_mode="once", **options)
    )
    page.on(delete_button.click, _delete_results)
    page.bind_visibility(
        download_button, lambda session: not session.job and any(item.summary for item in session.analyses)
    )
    # Each upload starts unchecked.
    page.bind(seg_box, lambda session: gr.update(visible=_has_dicom(session), value=False), key=_get_seg_key)


def confirm_download(session: Session, _receipt: DownloadReceipt) -> None:
    """Mark the corrections in the last archive as saved, now that the browser has it."""
    with session.lock:
        for corrections, edits in session.archived_edits.items():
            corrections.saved_edits = edits
        session.archived_edits = {}


def _write_archive(session: Session, include_seg: bool, progress: gr.Progress) -> str:
    with session.lock:
        upload, request = session.upload, session.completed_request
        if not upload or not request or session.job:
            raise ScanError("There is no result to download.")
    cases, skipped_files = upload.discover_cases(request.stack)
    archived_edits: dict[Corrections, Edits] = {}

    def get_analysis(case: UploadedCase) -> Analysis:
        session.last_action_at, item = time.time(), request.get_analysis(case)
        progress(cases.index(case) / len(cases), desc="Packing")
        if item.error_message or case.is_deleted:
            raise ScanError(item.error_message)
        loaded = session.cache.load(item)
        archived_edits[item.corrections] = loaded.edits
        return loaded.edited

    directory = upload.public_files.create_directory("archive", max_count=1)
    results = write_results_zip(
        cases, get_analysis, skipped_files, directory, include_seg=include_seg, follow_up=find_follow_up(session)
    )
    session.archived_edits = archived_edits
    if results.missing_seg_reasons:
        session.notices = [Notice(f"No DICOM SEG: {reason}") for reason in results.missing_seg_reasons]
    return results.archive.as_posix()


def _delete_results(session: Session) -> None:
    session.run_after_confirmation(
        DELETION_QUESTION if session.has_unsaved_edits else None,
        lambda: session.delete_upload(Notice("The upload and its results were deleted.")),
    )


def _has_dicom(session: Session) -> bool:
    return any(item.source.case.study for item in session.analyses)


def _get_seg_key(session: Session) -> Any:
    return session.upload and session.upload.id, _has_dicom(session)
