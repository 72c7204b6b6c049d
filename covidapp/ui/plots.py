"""The style of Plotly figures."""

from typing import Any

import plotly.graph_objects as go

_GRID_COLOR, _TRANSPARENT = "rgba(128,128,128,.2)", "rgba(0,0,0,0)"


def apply_plot_style(figure: go.Figure, height: int, **layout: Any) -> go.Figure:
    """Make `figure` transparent, so that it suits both themes, and then apply `layout`. page.css colors its text."""
    figure.update_layout(template="none", height=height, paper_bgcolor=_TRANSPARENT, plot_bgcolor=_TRANSPARENT)
    figure.update_layout(
        margin={"l": 50, "r": 10, "t": 30, "b": 40}, legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"}
    )
    return figure.update_xaxes(gridcolor=_GRID_COLOR).update_yaxes(gridcolor=_GRID_COLOR).update_layout(**layout)
