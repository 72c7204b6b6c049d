"""The viewer as a `gr.HTML`. Its value describes the open scan, and its `move` event reports the cursor."""

import time
from typing import Any, Literal

import gradio as gr
from isal import igzip
from pydantic import BaseModel, Field

from covidapp.errors import ScanError
from covidapp.measure.lesions import Voxel
from covidapp.render import summary
from covidapp.render.templating import render_template
from covidapp.ui.page import Page, build_script_call
from covidapp.ui.state.session import Session
from covidapp.ui.state.upload import CaseAnalysis, Upload
from covidapp.ui.viewer import volume
from covidapp.ui.viewer.strokes import Stroke, apply_stroke, is_lesion_outside_lungs

# Several times the number of chunks that volume.js fetches at once.
RETAINED_CHUNK_COUNT = 12
_HELP = {
    "Wheel, ← →": "Next slice. With the viewer in focus also ↑ ↓, Page Up, Page Down, Home and End",
    "Ctrl + wheel, + −, 0": "Zoom, and fit again",
    "Shift + drag, middle drag": "Pan",
    "Right drag": "Window: sideways for its width, up and down for its level",
    "O": "Hide or show all overlays",
    "A, C, S": "Axial, coronal or sagittal in the large view. Painting is in the axial one",
    "[ ]": "Smaller or larger brush",
    "Ctrl + Z, Ctrl + Y": "Undo and redo",
    "Esc": "Put the brush down",
    "Touch": "Drag up or down for slices, tap for the crosshair, and use two fingers to zoom and pan",
}


class CursorPosition(BaseModel):
    """`analysis_id` names the analysis that the page shows, which need not be the open one any more."""

    analysis_id: str
    cursor: Voxel


class EditRequest(CursorPosition):
    """`number` counts the page's edits."""

    number: int
    action: Literal["paint", "undo", "redo", "restore"]
    stroke: Stroke | None = None


class ChunkRequest(BaseModel):
    analysis_id: str
    chunk: int = Field(ge=0)
    include_pixels: bool


def add_viewer(page: Page) -> None:
    help_html = summary.render_table(("Input", "Effect"), _HELP.items(), align_left=True)
    viewer = gr.HTML(
        html_template=render_template("ui/templates/viewer.html", help_html=help_html),
        js_on_load=build_script_call(
            "viewer/viewer.js", "createViewer(element, props, watch, server, (position) => trigger('move', position))"
        ),
        server_functions=[
            page.create_server_function(write_chunk, ChunkRequest),
            page.create_server_function(edit_masks, EditRequest),
        ],
        apply_default_css=False,
    )
    page.bind(viewer, _describe_view, key=_get_view_key)
    page.on(viewer.move, _move_cursor, is_passive=True)


def write_chunk(session: Session, request: ChunkRequest) -> str:
    """Write a chunk's pixels, if requested, and its label codes into a gzip file. Return its path."""
    upload, item = _find_analysis(session, request.analysis_id)
    analysis = session.cache.load(item).edited
    pixels = volume.encode_pixels(analysis, request.chunk) if request.include_pixels else b""
    content = igzip.compress(pixels + volume.encode_labels(analysis, request.chunk), 1)
    path = upload.public_files.create_directory("chunks", RETAINED_CHUNK_COUNT) / "chunk.bin"
    path.write_bytes(content)
    return path.as_posix()


def edit_masks(session: Session, request: EditRequest) -> str:
    """Apply an edit, unless it was applied before. Return a message for the user, or ""."""
    message = ""
    with session.lock:
        _, item = _find_analysis(session, request.analysis_id)
        if request.number > session.last_edit_number:
            session.last_edit_number, session.last_action_at = request.number, time.time()
            item.move_cursor(request.cursor)
            message = _apply_edit(session, item, request)
            session.cache.load(item)
    return message


def _apply_edit(session: Session, item: CaseAnalysis, request: EditRequest) -> str:
    corrections, stroke = item.corrections, request.stroke
    if request.action in ("undo", "redo"):
        index = corrections.undo() if request.action == "undo" else corrections.redo()
        if index is not None:
            item.move_cursor((index, *item.cursor[1:]))
            session.cursor_revision += 1
    elif stroke is None:
        corrections.set_slice(item.cursor[0], {}, {})
    else:
        original, edited, _ = session.cache.load(item)
        corrections.set_slice(stroke.slice, apply_stroke(edited, stroke), original.canonical_masks)
        if is_lesion_outside_lungs(edited, stroke):
            return "A lesion lies within a lung, so paint the lung first."
    return ""


def _move_cursor(session: Session, event: gr.EventData) -> None:
    position = CursorPosition(analysis_id=event.analysis_id, cursor=event.cursor)
    if session.upload and (item := session.upload.find_analysis(position.analysis_id)):
        item.move_cursor(position.cursor)


def _find_analysis(session: Session, analysis_id: str) -> tuple[Upload, CaseAnalysis]:
    upload = session.upload
    if upload is None or (item := upload.find_analysis(analysis_id)) is None:
        raise ScanError("That scan is no longer on the server.")
    return upload, item


def _get_view_key(session: Session) -> tuple[object, ...]:
    item = session.open_analysis
    summary_id = item and item.summary and item.summary.id
    return session.upload and session.upload.id, summary_id, session.cursor_revision, session.last_edit_number


def _describe_view(session: Session) -> dict[str, Any]:
    """`view` is None while no scan is open. The viewer keeps its slices until `uploadId` changes."""
    item, value = session.open_analysis, {"uploadId": session.upload and session.upload.id, "view": None}
    if item is None or item.summary is None:
        return value
    corrections = item.corrections
    has_other_edits = any(other.edits for other in item.source.corrections.values() if other is not corrections)
    view = item.summary.volume | {
        "analysisId": item.id,
        "pixelsId": f"{item.source.id} {item.summary.series_number} {item.summary.record['modality']}",
        "cursor": item.cursor,
        "cursorRevision": session.cursor_revision,
        "editNumber": session.last_edit_number,
        "enabledEdits": {
            "undo": bool(corrections.undo_stack),
            "redo": bool(corrections.redo_stack),
            "restore": bool(corrections.edits),
        },
        "toolbarHtml": item.summary.toolbar_html,
        "editsHtml": render_template(
            "ui/templates/viewer_edits.html", slice_indices=sorted(corrections.edits), has_other_edits=has_other_edits
        ),
    }
    return value | {"view": view}
