"""The tab with the stages of each published method, and their settings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import gradio as gr

from covidapp.core.labels import Modality
from covidapp.methods import fuzzy
from covidapp.methods.watershed import MarkerThresholds
from covidapp.models import saliency
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs, BaselineSettings
from covidapp.render.stages import draw_methods
from covidapp.ui.gallery import StageGallery, encode_row
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html, render_heading
from covidapp.ui.page import Page
from covidapp.ui.state.session import Session

COLUMN_COUNT = 7
HINT = (
    "Click a stage to see what it does. A setting changes its own row only. The classifiers, the level set and the "
    "two-path CNN work in the answer’s lungs here, as they do when you choose them under Options."
)


class Setting(NamedTuple):
    label: str
    minimum: float
    maximum: float
    step: float
    description: str


# The settings of each row of `draw_methods`, by name.
ROW_SETTINGS = (
    {
        "lung": Setting(
            "Lung marker below", 0.05, 0.7, 0.05, "From lung (0) to tissue (1). Higher takes in denser lung."
        ),
        "background": Setting(
            "Background marker above", 0.7, 1, 0.05, "On the same scale. Lower holds the lungs back."
        ),
    },
    {
        "intensity": Setting("Intensity weight λ", 0, 0.2, 0.005, "How strongly brightness moves the contour."),
        "saliency": Setting("Saliency weight α", 0, 0.1, 0.002, "How strongly saliency moves it."),
        "length": Setting("Length weight β", 0, 200, 5, "How strongly its own curvature moves it."),
    },
    {
        "clusters": Setting(
            "Fuzzy clusters", 2, 9, 1, f"The number of grey levels. The network learnt with {fuzzy.CLUSTER_COUNT}."
        ),
    },
)


def add_stages_tab(page: Page, tab_id: str) -> None:
    view = LazyView(page, tab_id, lambda session, item: (item.cursor[0], session.stage_settings))
    create_html(f'<p class="quiet">{HINT}</p>')
    sections = []
    for number, settings in enumerate(ROW_SETTINGS, 1):
        with gr.Column(elem_id=f"method-{number}", elem_classes="method") as section:
            heading = create_html()
            gallery = StageGallery("Stages", f"stages-{number}", COLUMN_COUNT)
            _add_settings(page, settings)
        sections.append((section, heading, gallery))

    def draw(context: ViewContext) -> dict[Any, Any]:
        original, changed_values = context.loaded.original, context.session.stage_settings
        settings = build_settings(changed_values, original.modality)
        outputs = BaselineMethodOutputs.from_analysis(original, context.weights, context.index, settings)
        key = "stages", frozenset(changed_values.items())
        rows = context.cache_drawing(key, lambda: list(map(encode_row, draw_methods(outputs))))
        updates: dict[Any, Any] = {}
        for (section, heading, gallery), row in zip_longest(sections, rows):
            updates[section] = gr.update(visible=row is not None)
            if row:
                updates[heading] = render_heading(row.title, context.describe_slice(), f"{row.seconds * 1000:.0f} ms")
                updates |= gallery.render(context, row.stages, row.citation)
        return updates

    view.on_draw(
        draw, [item for section, heading, gallery in sections for item in (section, heading, *gallery.outputs)]
    )


def build_settings(changed_values: Mapping[str, float], modality: Modality) -> BaselineSettings:
    """Return the defaults of `modality` with `changed_values`, which are by the names in `ROW_SETTINGS`."""
    values = {**_get_default_values(modality), **changed_values}
    level_set = replace(
        saliency.PARAMETERS[modality],
        intensity_weight=values["intensity"],
        saliency_weight=values["saliency"],
        length_weight=values["length"],
    )
    return BaselineSettings(
        round(values["clusters"]), MarkerThresholds(values["lung"], values["background"]), level_set
    )


def _get_default_values(modality: Modality) -> dict[str, float]:
    level_set = saliency.PARAMETERS[modality]
    return {
        "lung": MarkerThresholds.lung,
        "background": MarkerThresholds.background,
        "intensity": level_set.intensity_weight,
        "saliency": level_set.saliency_weight,
        "length": level_set.length_weight,
        "clusters": fuzzy.CLUSTER_COUNT,
    }


def _add_settings(page: Page, settings: dict[str, Setting]) -> None:
    def set_value(session: Session, value: float | None, name: str) -> None:
        # The slider's number field can be empty, or out of range, while the user types.
        if value is not None:
            clamped_value = min(max(value, settings[name].minimum), settings[name].maximum)
            session.stage_settings = session.stage_settings | {name: clamped_value}

    def reset_values(session: Session) -> None:
        session.stage_settings = {name: value for name, value in session.stage_settings.items() if name not in settings}
        session.settings_revision += 1

    with gr.Row(elem_classes="settings"):
        for name, (label, minimum, maximum, step, description) in settings.items():
            slider = gr.Slider(
                minimum, maximum, step=step, label=label, info=description, buttons=[], elem_id=f"setting-{name}"
            )
            page.on(slider.input, lambda session, value, name=name: set_value(session, value, name), slider)
            # The value is not sent back after each move, which would interrupt a drag.
            page.bind(
                slider,
                partial(_get_value, name=name),
                key=lambda session: (session.settings_revision, _get_modality(session)),
            )
        page.on(gr.Button("Reset", size="sm", scale=0).click, reset_values)


def _get_modality(session: Session) -> Modality:
    item = session.open_analysis
    return Modality(item.summary.record["modality"]) if item and item.summary else Modality.CT


def _get_value(session: Session, name: str) -> float:
    return session.stage_settings.get(name, _get_default_values(_get_modality(session))[name])
