"""Jinja2 templates, named by their paths in the package. Every value is escaped unless a template marks it `safe`."""

import re
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from covidapp.core.text import DISCLAIMER, pluralize
from covidapp.render.overlays import encode_data_uri
from covidapp.render.palette import format_css_color

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(path: str, **context: object) -> str:
    """Render the template at `path`, such as "export/templates/report.html", with the variables in `context`."""
    return _get_environment().get_template(path).render(context)


def render_fragment(macro_name: str, *arguments: object) -> str:
    """Call a macro of fragments.html. The result is a plain `str`, since `Markup` escapes what is added to it."""
    macros = _get_environment().get_template("render/templates/fragments.html").module
    return str(getattr(macros, macro_name)(*arguments))


def format_number(value: float | None, decimals: int = 1, unit: str = "") -> str:
    """Format `value` with thousands separators and `unit`, or return a dash for None."""
    return "–" if value is None else f"{value:,.{decimals}f}{unit}"


@cache
def _get_environment() -> "Environment":
    from jinja2 import Environment, FunctionLoader, StrictUndefined  # Slow to import.

    environment = Environment(loader=FunctionLoader(_load_template), autoescape=True, undefined=StrictUndefined)
    environment.globals.update(DISCLAIMER=DISCLAIMER, read_resource=_read_resource)
    environment.filters.update(css_color=format_css_color, data_uri=encode_data_uri)
    environment.filters.update(number=format_number, percent=_format_percent, pluralize=pluralize)
    return environment


def _load_template(path: str) -> str:
    """Remove the line break and indentation after each tag, which would be spaces between inline elements."""
    return re.sub(r"(?<=[>}])\n\s*", "", _read_resource(path))


@cache
def _read_resource(path: str) -> str:
    return files("covidapp").joinpath(path).read_text("utf-8")


def _format_percent(fraction: float, decimals: int = 0) -> str:
    return f"{fraction:.{decimals}%}"
