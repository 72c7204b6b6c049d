"""The tab that compares two scans of one patient."""

from functools import partial
from typing import Any

import gradio as gr

from covidapp.errors import ScanError
from covidapp.render import change
from covidapp.render.stages import Stage
from covidapp.ui.gallery import StageGallery, encode_stages
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html, render_heading, render_notices
from covidapp.ui.page import Page
from covidapp.ui.state.case_pair import compare_pair, select_pair
from covidapp.ui.state.session import CasePair, Notice, Session
from covidapp.ui.state.upload import CaseAnalysis

COLUMN_COUNT = 4
ORDER_QUESTION = "The files do not tell which scan came first. Which is the earlier?"


def add_dates_tab(page: Page, tab_id: str) -> None:
    with gr.Row(visible=False, elem_classes="controls") as menu_row:
        menus = [
            gr.Dropdown(label=label, filterable=False, min_width=240, elem_id=f"date-{index}")
            for index, label in enumerate(("Compare", "With"))
        ]
        order_choice = gr.Radio(label="The earlier scan", visible=False, min_width=300, elem_id="date-order")
    page.bind_visibility(menu_row, select_pair)
    for index, menu in enumerate(menus):
        page.bind(menu, partial(_render_menu, index=index))
        page.on(menu.input, lambda session, case_id, index=index: _replace_case(session, index, case_id), menu)
    page.bind(order_choice, _render_order_choice)
    page.on(order_choice.input, _set_earlier_case, order_choice)

    view = LazyView(page, tab_id, _get_view_key)
    heading = create_html()
    gallery = StageGallery("The two scans", "date-images", COLUMN_COUNT)
    tables = create_html()

    def draw(context: ViewContext) -> dict[Any, Any]:
        pair = _load_pair(context)
        follow_up, is_ordered, is_reversed = compare_pair(context.session, pair)
        warnings = render_notices(Notice(warning, is_error=True) for warning in follow_up.warnings)
        if not is_ordered:
            return {
                heading: render_notices([Notice(ORDER_QUESTION)]) + warnings,
                tables: "",
                **gallery.render(context, []),
            }
        names = [item.source.name for item in pair]
        images = change.draw_images(follow_up, *(reversed(names) if is_reversed else names))
        return {
            heading: warnings + render_heading(change.format_interval(follow_up)),
            **gallery.render(context, encode_stages([Stage(name, image, "") for name, image in images.items()])),
            tables: change.render_tables(follow_up),
        }

    view.on_draw(draw, [heading, tables, *gallery.outputs], prepare=_load_pair)


def _get_view_key(session: Session, _item: CaseAnalysis) -> object:
    return session.case_pair, [item.summary and item.summary.id for item in select_pair(session) or ()]


def _load_pair(context: ViewContext) -> tuple[CaseAnalysis, CaseAnalysis]:
    if (pair := select_pair(context.session)) is None:
        raise ScanError("Upload two scans of one patient together to see what has changed.")
    for item in pair:
        context.session.cache.load(item, context.check_cancelled)
    return pair


def _get_case_ids(session: Session) -> list[str]:
    return [item.source.id for item in select_pair(session) or ()]


def _render_menu(session: Session, index: int) -> Any:
    choices = [(item.source.name, item.source.id) for item in session.analyses if item.summary]
    case_ids = _get_case_ids(session)
    return gr.update(choices=choices, value=case_ids[index] if case_ids else None)


def _render_order_choice(session: Session) -> Any:
    pair = select_pair(session) or ()
    dates = {item.summary and item.summary.identity.acquired_at for item in pair}
    return gr.update(
        visible=len(set(pair)) == 2 and (None in dates or len(dates) == 1),
        choices=[(item.source.name, item.source.id) for item in dict.fromkeys(pair)],
        value=session.case_pair.earlier_id if session.case_pair.earlier_id in _get_case_ids(session) else None,
    )


def _replace_case(session: Session, index: int, case_id: str) -> None:
    if (case_ids := _get_case_ids(session)) and case_ids[index] != case_id:
        case_ids[index] = case_id
        session.case_pair = CasePair(*case_ids)


def _set_earlier_case(session: Session, case_id: str) -> None:
    if case_id in (case_ids := _get_case_ids(session)):
        session.case_pair = CasePair(case_ids[0], case_ids[1], case_id)
