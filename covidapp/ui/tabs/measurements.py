"""The tab with the involvement by slice, the regions, the largest lesions and all measurements."""

import gradio as gr

from covidapp.ui.page import Page
from covidapp.ui.state.session import Session

# The viewer then draws its cursor on the new profile.
_SCRIPT = "const notify = () => dispatchEvent(new Event('measurements-rendered')); watch('value', notify); notify();"


def add_measurements_tab(page: Page, _tab_id: str) -> None:
    page.bind(gr.HTML("", js_on_load=_SCRIPT, apply_default_css=False), _render_measurements)


def _render_measurements(session: Session) -> str:
    item = session.open_analysis
    return item.summary.measurements_html if item and item.summary else ""
