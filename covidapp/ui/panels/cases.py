"""The table of an upload's cases, the skipped files, and the controls of the open case."""

from collections import Counter
from html import escape
from itertools import islice
from statistics import median
from typing import Any

import gradio as gr

from covidapp.core.labels import Modality
from covidapp.core.text import pluralize
from covidapp.export import table
from covidapp.pipeline.prepare import OVERRIDE_HINT
from covidapp.render import summary
from covidapp.ui.markup import create_html, render_notices
from covidapp.ui.page import Page
from covidapp.ui.state.session import Notice, Session
from covidapp.ui.state.upload import CaseAnalysis

MAX_LISTED_FILES = 200
TABLE_HEIGHT_PX = 330
REJECTED_TITLE = "Refused"
# The Gradio data type and the width of each column.
COLUMNS = {
    "#": ("number", "50px"),
    "Image": ("html", "70px"),
    "Input": ("str", "230px"),
    "Verdict": ("str", "140px"),
    "Involved, %": ("number", "115px"),
    "Lesion, mL": ("number", "115px"),
    "COVID-19, %": ("number", "125px"),
    "Severity": ("str", "90px"),
    "Modality": ("str", "90px"),
    "Flags": ("str", "205px"),
}


def add_case_table(page: Page) -> None:
    with gr.Column(visible=False, elem_id="cases") as container:
        totals = create_html(elem_id="totals")
        case_table = gr.Dataframe(
            headers=list(COLUMNS),
            datatype=[data_type for data_type, _ in COLUMNS.values()],  # type: ignore[misc]
            column_widths=[width for _, width in COLUMNS.values()],
            type="array",
            label="Cases",
            show_label=False,
            interactive=False,
            buttons=[],
            max_height=TABLE_HEIGHT_PX,
        )
    page.bind_visibility(container, lambda session: len(_list_current_analyses(session)) > 1)
    page.bind(totals, _render_totals, key=_get_table_key)
    page.bind(case_table, lambda session: [list(row.values()) for row in _build_rows(session)], key=_get_table_key)
    page.on(case_table.select, _open_selected_case)
    page.bind(create_html(elem_id="skipped-files"), _render_skipped_files)


def add_series_menu(page: Page) -> None:
    series_menu = gr.Dropdown(label="Series", visible=False, filterable=False, container=False, elem_id="series")
    page.bind(series_menu, _render_series_menu)
    page.on(series_menu.input, _set_series, series_menu)


def add_rejection_notice(page: Page) -> None:
    """Show why the open case has no result. If it was not recognized as a chest, offer to set its modality."""
    with gr.Row(visible=False, elem_id="rejection", elem_classes="banner") as rejection_row:
        message = create_html()
        all_cases_box = gr.Checkbox(label="For all refused cases", container=False, scale=0, min_width=190)
        for modality in Modality:
            button = gr.Button(f"Read as {modality.display_name}", size="sm", scale=0)
            page.on(
                button.click,
                lambda session, for_all, value=modality.value: _set_modality(session, value, for_all),
                all_cases_box,
            )
            page.bind_visibility(button, _can_override_modality)
    page.bind_visibility(rejection_row, _describe_rejection)
    page.bind(message, lambda session: render_notices([Notice(_describe_rejection(session), is_error=True)]))
    page.bind_visibility(
        all_cases_box, lambda session: _can_override_modality(session) and len(_list_overridable_ids(session)) > 1
    )


def _list_current_analyses(session: Session) -> list[CaseAnalysis]:
    """The table stays while another case is opened, but not while it is computed with other options."""
    request, completed = session.request, session.completed_request
    return (
        session.analyses
        if completed and (completed.options, completed.stack) == (request.options, request.stack)
        else []
    )


def _get_table_key(session: Session) -> tuple[object, ...]:
    return tuple((item.id, item.summary and item.summary.id) for item in _list_current_analyses(session))


def _build_rows(session: Session) -> list[dict[str, Any]]:
    return [_build_row(number, item) for number, item in enumerate(_list_current_analyses(session), 1)]


def _build_row(number: int, item: CaseAnalysis) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(COLUMNS, "") | {"#": number, "Input": item.source.name}
    if item.summary is None:
        return row | {"Verdict": REJECTED_TITLE, "Flags": item.error_message}
    record = item.summary.record
    return row | {
        "Image": f'<img alt="" src="{item.summary.thumbnail_uri}">',
        "Verdict": record["title"] + " (edited)" * bool(item.summary.edits),
        "Involved, %": "" if record["involvement_pct"] is None else round(record["involvement_pct"], 1),
        "Lesion, mL": "" if record["lesion_ml"] is None else round(record["lesion_ml"]),
        "COVID-19, %": "" if record["p_covid"] is None else round(100 * record["p_covid"]),
        "Severity": table.build_row(record)["severity"] or "",
        "Modality": Modality(record["modality"]).display_name,
        "Flags": " ".join(flag["sentence"] for flag in record["flags"] if flag["review"]),
    }


def _render_totals(session: Session) -> str:
    items = _list_current_analyses(session)
    records = [item.summary.record for item in items if item.summary]
    counts = Counter(item.summary.record["title"] if item.summary else REJECTED_TITLE for item in items)
    totals = [", ".join(f"{count} {title}" for title, count in counts.most_common())]
    if flagged_count := sum(any(flag["review"] for flag in record["flags"]) for record in records):
        totals.append(f"{flagged_count} to review")
    if percentages := [record["involvement_pct"] for record in records if record["involvement_pct"] is not None]:
        totals.append(f"median {median(percentages):.1f}% involved")
    return f"<b>{pluralize(len(items), 'case')}</b>: {escape(' · '.join(totals))}"


def _open_selected_case(session: Session, event: gr.SelectData) -> None:
    """The row's first cell identifies the case, also after the user has sorted the table."""
    items = dict(enumerate(_list_current_analyses(session), 1))
    item = items.get(event.row_value[0]) if event.row_value else None
    if item and item.source.id != session.request.open_case_id:
        session.update_request(open_case_id=item.source.id)


def _render_skipped_files(session: Session) -> str:
    if not session.upload or not _list_current_analyses(session):
        return ""
    reasons = session.upload.discover_cases(session.request.stack).skipped_files
    if not reasons:
        return ""
    listing = summary.render_table(("File", "Reason"), islice(reasons.items(), MAX_LISTED_FILES), align_left=True)
    title = f"{pluralize(len(reasons), 'file')} passed over"
    return f'<details class="notice"><summary>{title}</summary>{listing}</details>'


def _render_series_menu(session: Session) -> Any:
    item = session.open_analysis
    if item is None or len(item.source.case.study) < 2:
        return gr.update(visible=False)
    choices = []
    for series in item.source.case.study:
        size = pluralize(series.slice_count, "image")
        choices.append((f"Series {series.number}: {series.description or 'no description'} ({size})", series.number))
    return gr.update(
        visible=True, choices=choices, value=item.summary.series_number if item.summary else item.series_number
    )


def _set_series(session: Session, number: int) -> None:
    request = session.request
    session.update_request(series_numbers={**request.series_numbers, request.open_case_id: number})


def _describe_rejection(session: Session) -> str:
    item = session.open_analysis
    return f"{item.source.name}: {item.error_message}" if item and item.error_message else ""


def _list_overridable_ids(session: Session) -> list[str]:
    """Return the ids of the cases that were rejected as not being a chest."""
    return [item.source.id for item in session.analyses if OVERRIDE_HINT in item.error_message]


def _can_override_modality(session: Session) -> bool:
    return not session.job and session.request.open_case_id in _list_overridable_ids(session)


def _set_modality(session: Session, modality: str, for_all_cases: bool) -> None:
    case_ids = _list_overridable_ids(session) if for_all_cases else [session.request.open_case_id]
    session.update_request(modalities={**session.request.modalities, **dict.fromkeys(case_ids, modality)})
