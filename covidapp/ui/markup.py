"""Static HTML in the page. Text from a file or a user is escaped here, or by a template."""

from collections.abc import Iterable
from html import escape
from typing import Any

import gradio as gr

from covidapp.render.templating import render_template
from covidapp.ui.state.session import Notice


def create_html(value: str = "", **options: Any) -> gr.HTML:
    """Create a `gr.HTML` that page.css styles, and that has no script."""
    return gr.HTML(value, js_on_load=None, apply_default_css=False, **options)


def render_heading(title: str, *details: str) -> str:
    """Render `title`, followed in small print by the `details` that are not empty."""
    return f"<h3>{escape(title)} <small>{escape(' · '.join(filter(None, details)))}</small></h3>"


def render_notices(notices: Iterable[Notice]) -> str:
    return render_template("ui/templates/notices.html", notices=notices)
