"""The Evidence tab: the measured results in the weights manifest, with a summary first."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import gradio as gr
import plotly.graph_objects as go

from covidapp.core.labels import CLASS_DISPLAY_NAMES, Modality
from covidapp.models.evaluation_results import (
    ConfusionMatrix,
    EvaluationResults,
    LegacyConfusionMatrix,
    LegacyReliabilityCurve,
    ReliabilityCurve,
    Table,
    Unit,
)
from covidapp.models.manifest import Manifest, TrainingMetadata
from covidapp.render import glossary, summary
from covidapp.render.evidence import (
    describe_classifier_results,
    format_cohort_title,
    format_input_type,
    relabel_legacy_text,
)
from covidapp.render.evidence_tables import HEADLINE_TABLE_KEY, build_tables
from covidapp.ui.markup import create_html
from covidapp.ui.page import EVENT_OPTIONS
from covidapp.ui.plots import apply_plot_style

FigureFactory = Callable[[], go.Figure]

PLOT_HEIGHT, LINE_COLOR = 320, "#2f81c4"
INPUT_TYPES = ((Modality.CT, Unit.STUDY), (Modality.CT, Unit.SLICE), (Modality.XRAY, Unit.IMAGE))
INTRODUCTION = (
    "Your scan is from a hospital that these models have not seen, so go by the external figures: those of sources "
    "that trained none of the networks. Figures on test data from the training sources are usually higher, and are "
    "what most papers report."
)


def add_evidence_tab(manifest: Manifest) -> None:
    """Show what was measured of the weights that `manifest` describes."""
    results, tables = manifest.evaluation_results, build_tables(manifest)
    if not results.measurements and not results.legacy.tables:
        create_html('<p class="notice">These weights carry no measured figures.</p>')
        return
    headline = _render_table(tables.pop(HEADLINE_TABLE_KEY)) if HEADLINE_TABLE_KEY in tables else ""
    create_html(_render_summary_cards(results) + headline)
    sections = {
        "Known limits": _render_list(manifest.known_limitations),
        **{table.title: _render_table(table) for table in tables.values()},
        "The papers": _render_list([glossary.LIGHT_PAPER, glossary.FOUR_BLOCK_PAPER, glossary.TWO_PATH_PAPER]),
    }
    for index, (title, html) in enumerate(sections.items()):
        with gr.Accordion(title, open=index == 0):
            create_html(html)
    for title, create_figures in _list_plots(manifest).items():
        with gr.Accordion(title, open=False) as accordion, gr.Row(elem_classes="plots"):
            plots = [gr.Plot(show_label=False, container=False, min_width=320) for _ in create_figures]
        # The figures are created on demand, which keeps the start-up and the page's first load short.
        accordion.expand(partial(_create_figures, plots, create_figures), None, plots, **EVENT_OPTIONS)


def _list_plots(manifest: Manifest) -> dict[str, list[FigureFactory]]:
    results, legacy = manifest.evaluation_results, manifest.evaluation_results.legacy
    matrices: list[tuple[str, Any]] = [(format_cohort_title(item), item) for item in results.confusion_matrices] or [
        (relabel_legacy_text(title), item) for title, item in legacy.confusion_matrices.items()
    ]
    curves: list[tuple[str, Any]] = [(format_cohort_title(item), item) for item in results.reliability_curves] or [
        (relabel_legacy_text(title), item) for title, item in legacy.reliability_curves.items()
    ]
    trainings = {key: entry.training for key, entry in manifest.models.items() if entry.training.curves}
    plots: dict[str, list[FigureFactory]] = {
        "Confusion matrices": [partial(_plot_confusion_matrix, *item) for item in matrices],
        "Reliability curves": [partial(_plot_reliability_curve, *item) for item in curves],
        "Training curves": [partial(_plot_training_curve, *item) for item in trainings.items()],
    }
    return {title: factories for title, factories in plots.items() if factories}


def _create_figures(plots: list[gr.Plot], factories: list[FigureFactory]) -> dict[gr.Plot, go.Figure]:
    return {plot: create_figure() for plot, create_figure in zip(plots, factories, strict=True)}


def _render_summary_cards(results: EvaluationResults) -> str:
    cards = []
    for modality, unit in INPUT_TYPES:
        # Legacy descriptions are of single images.
        is_unmeasured_study = unit is Unit.STUDY and not results.select(unit=unit)
        description = "" if is_unmeasured_study else describe_classifier_results(results, modality, unit)
        cards.append(
            f"<div><h3>The verdict on {format_input_type(modality, unit)}</h3>"
            f"<p>{escape(description or 'This has not been measured.')}</p></div>"
        )
    return f'<h2>What to trust</h2><p>{INTRODUCTION}</p><div class="cards">{"".join(cards)}</div>'


def _render_list(items: list[str]) -> str:
    return f'<ul class="caveats">{"".join(f"<li>{escape(item)}</li>" for item in items)}</ul>'


def _render_table(table: Table) -> str:
    """Backticks are Markdown, and are removed."""
    rows = [[cell.replace("`", "") for cell in row] for row in table.rows]
    return f'{summary.render_table(table.columns, rows)}<p class="quiet">{escape(table.note.replace("`", ""))}</p>'


def _set_titles(figure: go.Figure, title: str, x_title: str, y_title: str) -> go.Figure:
    heading = {"text": escape(title), "font": {"size": 13}}
    apply_plot_style(
        figure, PLOT_HEIGHT, title=heading, showlegend=False, xaxis_title=x_title, yaxis_title=escape(y_title)
    )
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)


def _plot_confusion_matrix(title: str, matrix: ConfusionMatrix | LegacyConfusionMatrix) -> go.Figure:
    names = [escape(CLASS_DISPLAY_NAMES.get(name, name)) for name in matrix.classes]
    cells = go.Heatmap(
        z=matrix.counts, x=names, y=names, texttemplate="%{z}", colorscale="Blues", showscale=False, hoverinfo="skip"
    )
    return _set_titles(go.Figure(cells), title, "Most probable class", "True class").update_yaxes(autorange="reversed")


def _plot_reliability_curve(title: str, curve: ReliabilityCurve | LegacyReliabilityCurve) -> go.Figure:
    ideal = go.Scatter(x=[0, 1], y=[0, 1], mode="lines", line={"color": "#888", "dash": "dot"}, name="Ideal")
    measured = go.Scatter(x=curve.mean_confidence, y=curve.observed_frequency, line_color=LINE_COLOR, name="Measured")
    return _set_titles(go.Figure([ideal, measured]), title, "Predicted probability", "Observed frequency")


def _plot_training_curve(title: str, training: TrainingMetadata) -> go.Figure:
    line = go.Scatter(y=training.curves["val_score"], x0=1, line_color=LINE_COLOR, name="")
    return _set_titles(go.Figure(line), title, "Epoch", "Score on the validation split")
