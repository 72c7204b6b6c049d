"""The drop zone.

`gr.File` drops the paths within a folder, and can neither cancel nor resume. So upload.js concatenates the files, sends
them to Gradio's upload route in chunks, and calls the functions here to put them together again.
"""

import time
from pathlib import Path
from typing import Annotated, Literal

import gradio as gr
from pydantic import BaseModel, Field

from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.render.templating import render_template
from covidapp.ui.page import Page, build_script_call
from covidapp.ui.server.limits import StorageQuota
from covidapp.ui.server.upload_cache import CHUNK_PREFIX
from covidapp.ui.state.files import INCOMPLETE_MESSAGE, FileTransfer
from covidapp.ui.state.session import Notice, Session
from covidapp.ui.state.upload import Upload

REPLACED_MESSAGE = "The files that you dropped have replaced the previous upload and its results."

HexId = Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]


class TransferRequest(BaseModel):
    """`files` has each name and size. `is_result_hidden` says that another tab of the page covers the result."""

    transfer_id: HexId
    target: Literal["scan", "reference"]
    files: Annotated[list[tuple[str, Annotated[int, Field(ge=0)]]], Field(min_length=1)]
    is_result_hidden: bool = False


class ChunkReceipt(BaseModel):
    """`directory` is the name of the directory in Gradio's cache to which the chunk was uploaded."""

    transfer_id: HexId
    offset: int
    directory: HexId


class TransferFailure(BaseModel):
    transfer_id: HexId
    message: str = Field(max_length=500)


def add_uploader(page: Page, quota: StorageQuota) -> None:
    def start_transfer(session: Session, request: TransferRequest) -> bool:
        """Return whether the files can follow. Otherwise they wait for a confirmation."""
        names, sizes = zip(*request.files, strict=True)
        if len(names) > limits.MAX_ARCHIVE_FILES:
            raise ScanError(f"An upload may have at most {limits.MAX_ARCHIVE_FILES:,} files.")
        if rejection := quota.check_size(sum(sizes)):
            raise ScanError(rejection.message)
        page.store.check_capacity(session)
        with session.lock:
            if _find_transfer(session, request.transfer_id):
                return True
            session.dismiss_confirmation()
            session.last_action_at, transfer = time.time(), FileTransfer(request.transfer_id, names, sizes)
            if request.target == "reference":
                session.start_reference_transfer(transfer)
            else:
                is_unnoticed = request.is_result_hidden and session.upload
                session.replace_upload(Upload(), transfer, *([Notice(REPLACED_MESSAGE)] if is_unnoticed else []))
            return session.transfer is transfer

    def append_chunk(session: Session, receipt: ChunkReceipt) -> bool:
        """Return whether the transfer goes on."""
        path = quota.cache_directory / receipt.directory / f"{CHUNK_PREFIX}{receipt.transfer_id}-{receipt.offset}"
        with session.lock:
            try:
                transfer = _find_transfer(session, receipt.transfer_id)
                # A receipt is sent again if its response was lost.
                if transfer and receipt.offset >= transfer.received_bytes:
                    session.last_action_at = time.time()
                    transfer.append_chunk(receipt.offset, _read_chunk(path, quota))
                    if transfer.is_complete:
                        session.complete_transfer()
                return transfer is not None
            finally:
                path.unlink(missing_ok=True)

    uploader = gr.HTML(
        html_template=render_template("ui/templates/drop_zone.html"),
        js_on_load=build_script_call("scripts/upload.js", "initializeUploader(element, props, watch, server)"),
        server_functions=[
            page.create_server_function(start_transfer, TransferRequest),
            page.create_server_function(append_chunk, ChunkReceipt),
            page.create_server_function(fail_transfer, TransferFailure),
        ],
        apply_default_css=False,
        elem_id="uploader",
    )
    page.bind(uploader, lambda session: session.transfer.id if session.transfer else "")


def fail_transfer(session: Session, failure: TransferFailure) -> None:
    """Show why a transfer was refused or has failed, and delete what has arrived of it."""
    with session.lock:
        if _find_transfer(session, failure.transfer_id):
            session.cancel_transfer()
        session.notices = [Notice(failure.message, is_error=True)]


def _find_transfer(session: Session, transfer_id: str) -> FileTransfer | None:
    return session.transfer if session.transfer and session.transfer.id == transfer_id else None


def _read_chunk(path: Path, quota: StorageQuota) -> bytes:
    if not path.is_file():
        raise ScanError(INCOMPLETE_MESSAGE)
    # The chunk is in the cache, so it already counts towards the quota.
    if rejection := quota.check_size(0):
        raise ScanError(rejection.message)
    return path.read_bytes()
