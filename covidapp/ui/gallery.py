"""A gallery of stage images. An image that is opened has its explanation, legend and source beside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import gradio as gr
import numpy as np

from covidapp.render import summary
from covidapp.render.overlays import encode_jpeg
from covidapp.render.stages import Stage, StageRow
from covidapp.render.templating import render_template
from covidapp.ui.lazy_view import ViewContext
from covidapp.ui.page import EVENT_OPTIONS, build_script_call
from covidapp.ui.state.jobs import create_id

# The page may still be loading the images of the previous drawing.
RETAINED_DRAWING_COUNT = 2


class EncodedStage(NamedTuple):
    """A `Stage` with JPEG images. Its frames are stacked into one, which the page fetches only to play them."""

    name: str
    explanation: str
    legend_html: str
    image: bytes
    frames: bytes
    frame_count: int
    aspect_ratio: float


def encode_stages(stages: Sequence[Stage]) -> list[EncodedStage]:
    # The stages of an iterative step share their frames.
    frames = next((encode_jpeg(np.vstack(stage.frames)) for stage in stages if stage.frames), b"")
    return [
        EncodedStage(
            stage.name,
            stage.explanation,
            summary.render_legend(stage.legend),
            encode_jpeg(stage.image),
            frames if stage.frames else b"",
            len(stage.frames),
            stage.image.shape[1] / stage.image.shape[0],
        )
        for stage in stages
    ]


class EncodedRow(NamedTuple):
    """A `StageRow` with encoded stages."""

    title: str
    stages: list[EncodedStage]
    citation: str
    seconds: float


def encode_row(row: StageRow) -> EncodedRow:
    return EncodedRow(row.title, encode_stages(row.stages), row.citation, row.seconds)


class StageGallery:
    def __init__(self, label: str, elem_id: str, column_count: int) -> None:
        self._id = create_id()
        with gr.Row(elem_id=elem_id, elem_classes="stage-gallery"):
            self._gallery = gr.Gallery(
                label=label,
                show_label=False,
                container=False,
                columns=column_count,
                object_fit="contain",
                buttons=["download"],
                interactive=False,
                fit_columns=False,
            )
            self._details = gr.HTML(
                "",
                html_template="${descriptions[value] ?? ''}",
                js_on_load=build_script_call("scripts/player.js", "initializePlayer(element)"),
                apply_default_css=False,
                descriptions=[],
            )
        self.outputs = [self._gallery, self._details]

        def get_selected_index(event: gr.SelectData) -> str:
            return str(event.index)

        self._gallery.select(get_selected_index, None, self._details, trigger_mode="always_last", **EVENT_OPTIONS)
        self._gallery.preview_close(None, None, self._details, js="() => ''")

    def render(self, context: ViewContext, stages: Sequence[EncodedStage], citation: str = "") -> dict[Any, Any]:
        """Write the images of `stages` for the page to fetch, and return the updates of `outputs`."""
        directory = context.upload.public_files.create_directory(self._id, RETAINED_DRAWING_COUNT)

        def publish_image(content: bytes, name: str) -> str:
            (directory / name).write_bytes(content)
            return f"{context.root_url}gradio_api/file={quote((directory / name).as_posix())}"

        images = [(publish_image(stage.image, f"{index}.jpg"), stage.name) for index, stage in enumerate(stages)]
        frames_url = next((publish_image(stage.frames, "frames.jpg") for stage in stages if stage.frames), "")
        descriptions = [
            render_template("ui/templates/stage_details.html", stage=stage, citation=citation, frames_url=frames_url)
            for stage in stages
        ]
        return {self._gallery: images, self._details: gr.update(descriptions=descriptions)}
