"""The controls of `covidapp review`: the decision on the open case, and the list of cases."""

from html import escape
from typing import Any

import gradio as gr

from covidapp.errors import DataError
from covidapp.export.record_types import ReviewStatus
from covidapp.pipeline.verdict import VERDICT_TITLES
from covidapp.review.directory import ReviewDirectory
from covidapp.ui.page import Page, build_script_call
from covidapp.ui.state.cohort import ReviewedCohort
from covidapp.ui.state.session import Notice, Session

TABLE_HEIGHT_PX = 330
COLUMNS = {
    "#": "number",
    "Input": "str",
    "Decision": "str",
    "Reviewer": "str",
    "Verdict": "str",
    "Involved, %": "number",
    "To check": "str",
}
COMPLETE_MESSAGE = "Every case has a decision, and results.csv is up to date."


def open_cohort(session: Session, directory: ReviewDirectory) -> None:
    """Show the cases of `directory` in `session`, starting with the first that needs a decision."""
    cohort = session.upload = ReviewedCohort(directory)
    session.update_request(open_case_id=next(iter(cohort.list_undecided_ids() or cohort.rows), ""))


def add_review_controls(page: Page, reviewer: str) -> None:
    """`reviewer` is the name that is stored with each decision."""
    # The events pass the case that the page shows, so that a repeated one cannot decide the next case.
    shown_case_id = gr.Textbox(visible=False)
    with gr.Row(elem_id="toolbar", elem_classes="controls"):
        position = gr.HTML(
            js_on_load=build_script_call("scripts/review.js", "initializeReviewKeys()"),
            apply_default_css=False,
            elem_id="review-position",
        )
        previous_button = gr.Button("Previous (P)", size="sm", scale=0, elem_id="review-p")
        next_button = gr.Button("Next (N)", size="sm", scale=0, elem_id="review-n")
        exclude_button = gr.Button("Exclude (X)", size="sm", scale=0, elem_id="review-x")
        accept_button = gr.Button("Accept (Y)", variant="primary", size="sm", scale=0, elem_id="review-y")
        with gr.Accordion("Cases", open=False, elem_id="case-list"):
            case_table = gr.Dataframe(
                headers=list(COLUMNS),
                datatype=list(COLUMNS.values()),  # type: ignore[arg-type]
                type="array",
                label="Cases",
                show_label=False,
                interactive=False,
                show_search="search",
                buttons=[],
                max_height=TABLE_HEIGHT_PX,
                elem_id="cases",
            )

    def accept_case(session: Session, case_id: str) -> None:
        _save_decision(session, case_id, ReviewStatus.ACCEPTED, reviewer)

    def exclude_case(session: Session, case_id: str) -> None:
        _save_decision(session, case_id, ReviewStatus.EXCLUDED, reviewer)

    page.bind(shown_case_id, lambda session: session.open_analysis.source.id if session.open_analysis else "")
    page.bind(position, _render_position)
    page.bind(accept_button, _render_accept_button)
    page.bind(exclude_button, lambda session: gr.update(interactive=_is_stored_case_open(session)))
    with page.create_group():
        page.bind(case_table, _build_rows, key=lambda session: [row[2:4] for row in _build_rows(session)])
    page.on(accept_button.click, accept_case, shown_case_id)
    page.on(exclude_button.click, exclude_case, shown_case_id)
    page.on(previous_button.click, lambda session: _step_case(session, -1))
    page.on(next_button.click, lambda session: _step_case(session, 1))
    page.on(case_table.select, _open_selected_case)


def _get_rows(session: Session) -> dict[str, Any]:
    return session.upload.rows if isinstance(session.upload, ReviewedCohort) else {}


def _is_stored_case_open(session: Session) -> bool:
    return bool(session.open_analysis and session.open_analysis.source.open_stored)


def _render_position(session: Session) -> str:
    rows, case_id, item = _get_rows(session), session.request.open_case_id, session.open_analysis
    if not isinstance(session.upload, ReviewedCohort) or case_id not in rows:
        return ""
    row = rows[case_id]
    decision = " by ".join(filter(None, (row.get("review_status"), row.get("reviewer")))) or "no decision"
    if item and item.corrections.has_unsaved_edits:
        decision += ", with corrections that are not saved yet"
    position = f"Case {list(rows).index(case_id) + 1} of {len(rows)}"
    return f"<b>{position}</b>: {escape(decision)} <small>{len(session.upload.list_undecided_ids())} to decide</small>"


def _render_accept_button(session: Session) -> Any:
    item = session.open_analysis
    title = "Save corrections (Y)" if item and item.corrections.edits else "Accept (Y)"
    return gr.update(value=title, interactive=bool(item and item.summary))


def _build_rows(session: Session) -> list[list[Any]]:
    return [
        [
            number,
            row["input"],
            row.get("review_status") or "",
            row.get("reviewer") or "",
            VERDICT_TITLES.get(row.get("verdict"), "Refused"),
            "" if row.get("involvement_pct") is None else round(row["involvement_pct"], 1),
            "yes" if row.get("review") else "",
        ]
        for number, row in enumerate(_get_rows(session).values(), 1)
    ]


def _open_selected_case(session: Session, event: gr.SelectData) -> None:
    case_id = dict(enumerate(_get_rows(session), 1)).get(event.row_value[0] if event.row_value else 0)
    if case_id and case_id != session.request.open_case_id:
        session.update_request(open_case_id=case_id)


def _step_case(session: Session, step: int) -> None:
    if (case_id := session.request.open_case_id) in (case_ids := list(_get_rows(session))):
        session.update_request(open_case_id=case_ids[(case_ids.index(case_id) + step) % len(case_ids)])


def _save_decision(session: Session, case_id: str, status: ReviewStatus, reviewer: str) -> None:
    """Write the decision with the case's corrections, and open the next case that has none."""
    cohort, item = session.upload, session.open_analysis
    if not isinstance(cohort, ReviewedCohort) or item is None or item.source.id != case_id:
        return
    loaded = session.cache.load(item) if item.summary else None
    try:
        cohort.directory.save_decision(
            cohort.rows[case_id]["case"], status, reviewer, loaded.edited if loaded else None
        )
    except OSError as error:
        raise DataError(f"The decision could not be written: {error.strerror}.") from error
    item.corrections.saved_edits = item.corrections.edits
    cohort.reload_rows()
    case_ids, undecided_ids = list(cohort.rows), set(cohort.list_undecided_ids())
    index = case_ids.index(case_id)
    if next_id := next((other for other in case_ids[index:] + case_ids[:index] if other in undecided_ids), None):
        session.update_request(open_case_id=next_id)
    else:
        session.notices = [Notice(COMPLETE_MESSAGE)]
