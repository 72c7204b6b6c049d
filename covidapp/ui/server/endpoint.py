"""The one public API endpoint. Its calls share no state with each other, or with the pages."""

import os
import time
from pathlib import Path
from typing import Any

import gradio as gr

from covidapp.core.temporary import TemporaryDirectory
from covidapp.core.threads import ProgressCallback
from covidapp.errors import CovidappError
from covidapp.pipeline.options import Options
from covidapp.ui.server.results_zip import ResultsZip, write_results_zip
from covidapp.ui.server.upload_cache import UploadCache
from covidapp.ui.state.analyses import AnalysisCache
from covidapp.ui.state.files import build_unique_paths
from covidapp.ui.state.jobs import JobCancelled
from covidapp.ui.state.upload import Upload

MAX_CONCURRENT_CALLS = 4


def add_endpoint(analyses: AnalysisCache, upload_cache: UploadCache) -> None:
    def analyze(
        files: list[str], modality: str, segmenter: str, classifier: str, lungs: str, stack: bool, request: gr.Request
    ) -> tuple[list[dict[str, Any]], str]:
        """Analyse the files as one folder. Returns the rows of results.csv, and a zip with all results."""
        uploads, options = [Path(file) for file in files or []], Options(modality or None, segmenter, classifier, lungs)
        client_id = request.session_hash or ""

        def cancel_if_abandoned(_fraction: float) -> None:
            if upload_cache.is_abandoned(client_id, time.time()):
                raise JobCancelled

        with upload_cache.track_call(client_id, uploads) as output_directory:
            try:
                results = _analyze_files(uploads, options, stack, analyses, output_directory, cancel_if_abandoned)
            except CovidappError as error:
                raise gr.Error(str(error), print_exception=False) from None
            except JobCancelled:
                raise gr.Error("The client has disconnected.", print_exception=False) from None
        return [dict(row) for row in results.rows], str(results.archive)

    with gr.Column(visible=False):
        names = [gr.Textbox(default) for default in ("", Options.segmenter, Options.classifier, Options.lungs)]
        inputs: list[Any] = [gr.File(file_count="multiple"), *names, gr.Checkbox(False)]
        outputs = [gr.JSON(label="rows"), gr.File(label="results")]
        gr.Button().click(analyze, inputs, outputs, api_name="analyze", concurrency_limit=MAX_CONCURRENT_CALLS)


def _analyze_files(
    files: list[Path],
    options: Options,
    stack: bool,
    analyses: AnalysisCache,
    output_directory: Path,
    progress: ProgressCallback,
) -> ResultsZip:
    options.validate_names(analyses.weights)
    upload, directory, paths = Upload(), TemporaryDirectory(), build_unique_paths([file.name for file in files])
    for file, path in zip(files, paths, strict=True):
        (directory.path / path).parent.mkdir(exist_ok=True)
        os.link(file, directory.path / path)
    upload.set_files(directory, paths)
    try:
        cases, skipped_files = upload.discover_cases(stack)
        return write_results_zip(
            cases,
            lambda item: analyses.analyze_case(item.case, None, options, progress),
            skipped_files,
            output_directory,
        )
    finally:
        upload.delete_files()
