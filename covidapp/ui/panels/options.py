"""The options of the analysis, and the examples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from covidapp.core.labels import Modality
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.options import ROLES, list_method_names
from covidapp.readers.sniff import FileFormat
from covidapp.render import glossary
from covidapp.ui.examples import Example
from covidapp.ui.page import Page
from covidapp.ui.state.session import Session
from covidapp.ui.state.upload import CaseAnalysis, Upload

MASK_CHANGE_QUESTION = (
    "This replaces the masks that you corrected. Your corrections stay with those masks, and come back when you "
    "change the option back."
)
DETECT_MODALITY = "detect"


def add_options(page: Page) -> None:
    with gr.Accordion("Options", open=False, elem_id="options") as accordion, gr.Row():
        for role in ROLES:
            term = glossary.ROLE_TERMS[role]
            choices = _list_method_choices(role, page.store.cache.weights)
            menu = gr.Dropdown(choices, label=term.title, filterable=False, min_width=220, elem_id=f"option-{role}")
            page.bind(menu, partial(_render_method_menu, role=role))
            page.on(menu.input, lambda session, name, role=role: _set_method(session, role, name), menu)
        modality_menu = gr.Dropdown(
            [("Detect", DETECT_MODALITY), *((modality.display_name, modality.value) for modality in Modality)],
            label="Modality",
            info="Of the open case only. Setting it skips the check that the scan is a chest.",
            filterable=False,
            min_width=220,
            elem_id="option-modality",
        )
        stack_box = gr.Checkbox(
            label="Pictures are the slices of one CT study",
            info="Those of each folder, in the order of their names.",
            min_width=320,
        )
        sampled_box = gr.Checkbox(
            label="The slices are a sample of a study",
            info="The answer applies to them only. There are no volumes or lobes.",
            min_width=320,
        )
    page.bind(accordion, lambda session: gr.update(label=_describe_options(session)))
    page.bind(modality_menu, _render_modality_menu)
    page.bind(stack_box, lambda session: session.request.stack)
    page.bind(sampled_box, lambda session: session.request.options.sampled)
    page.on(modality_menu.input, _set_modality, modality_menu)
    page.on(stack_box.input, _set_stack, stack_box)
    page.on(sampled_box.input, lambda session, value: _update_options(session, sampled=value), sampled_box)


def add_examples(page: Page, examples: Sequence[Example]) -> None:
    def open_example(session: Session, index: int) -> None:
        page.store.check_capacity(session)
        session.replace_upload(Upload(example=examples[index]))

    samples = [[f"<b>{escape(item.title)}</b><span class='quiet'>{escape(item.diagnosis)}</span>"] for item in examples]
    with gr.Accordion("Examples", elem_id="examples") as accordion:
        dataset = gr.Dataset(
            components=["html"], samples=samples, type="index", show_label=False, samples_per_page=len(samples)
        )
    page.on(dataset.click, open_example, dataset)
    page.bind(
        accordion,
        lambda session: gr.update(open=not session.upload),
        key=lambda session: session.upload and session.upload.id,
    )


def _list_method_choices(role: str, weights: ModelRegistry) -> list[tuple[str, str]]:
    choices = []
    for name in list_method_names(role, weights):
        modalities = [modality for modality in Modality if name in list_method_names(role, weights, modality)]
        restriction = f" ({modalities[0].display_name} only)" if len(modalities) == 1 else ""
        choices.append((glossary.get_method_term(name).title + restriction, name))
    return choices


def _render_method_menu(session: Session, role: str) -> Any:
    name = getattr(session.request.options, role)
    return gr.update(
        value=name, info=f"{glossary.ROLE_TERMS[role].description} {glossary.get_method_term(name).description}"
    )


def _render_modality_menu(session: Session) -> Any:
    request = session.request
    modality = request.modalities.get(request.open_case_id) or DETECT_MODALITY
    return gr.update(value=modality, interactive=bool(request.open_case_id))


def _describe_options(session: Session) -> str:
    request = session.request
    count = len(glossary.list_non_default_methods(request.options)) + request.stack + request.options.sampled
    count += bool(request.modalities.get(request.open_case_id))
    return f"Options ({count} changed)" if count else "Options"


def _update_options(session: Session, **changes: Any) -> None:
    session.update_request(options=replace(session.request.options, **changes))


def _list_corrected_analyses(session: Session) -> list[CaseAnalysis]:
    return [item for item in session.analyses if item.corrections.edits]


def _set_method(session: Session, role: str, name: str) -> None:
    if name != getattr(session.request.options, role):
        changes_masks = role != "classifier" and _list_corrected_analyses(session)
        question = MASK_CHANGE_QUESTION if changes_masks else None
        session.run_after_confirmation(question, partial(_update_options, session, **{role: name}))


def _set_modality(session: Session, value: str) -> None:
    request, item = session.request, session.open_analysis
    modalities = {**request.modalities, request.open_case_id: None if value == DETECT_MODALITY else value}
    changes_masks = item and item.summary and item.corrections.edits and value != item.summary.record["modality"]
    question = MASK_CHANGE_QUESTION if changes_masks else None
    session.run_after_confirmation(question, partial(session.update_request, modalities=modalities))


def _set_stack(session: Session, stack: bool) -> None:
    formats = [item.source.case.format for item in _list_corrected_analyses(session)]
    question = MASK_CHANGE_QUESTION if FileFormat.RASTER_IMAGE in formats else None
    session.run_after_confirmation(question, partial(session.update_request, stack=stack))
