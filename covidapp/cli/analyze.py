"""covidapp analyze"""

import os
import threading
from argparse import ArgumentParser, Namespace
from pathlib import Path

from covidapp.cli.arguments import (
    ExitStatus,
    add_cohort_arguments,
    add_method_arguments,
    add_weights_argument,
)
from covidapp.cohort.run import run_cohort
from covidapp.cohort.tasks import CohortJob
from covidapp.cohort.workers import get_default_worker_count
from covidapp.core.text import pluralize
from covidapp.export import skipped_files
from covidapp.export.table import FILE_NAME, ResultRow
from covidapp.models.weights import load_weights
from covidapp.pipeline.options import Options
from covidapp.pipeline.run import preload_ct_models
from covidapp.pipeline.user_masks import MASK_TITLES

HELP = "classify, segment and measure scans, and write a table with a row for each case"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_cohort_arguments(parser)
    for name in MASK_TITLES.values():
        add(
            f"--{name}-mask",
            type=Path,
            metavar="PATH",
            help=f"your own {name} mask, or a directory of them named as the cases",
        )
    add("--identify", action="store_true", help="add the patient's id, the study date and the UIDs to results.csv")
    add("--seg", action="store_true", help="also write a DICOM SEG, which contains the patient's identity")
    add("--probabilities", action="store_true", help="also write the lesion probability of each voxel")
    add("--stages", action="store_true", help="also write the intermediate images of the published methods")
    add_method_arguments(parser)
    add_weights_argument(parser)


def run_command(parsed: Namespace) -> ExitStatus:
    weights = load_weights(parsed.weights)
    options = Options(parsed.modality, parsed.segmenter, parsed.classifier, parsed.lungs, parsed.sampled)
    options.validate_names(weights)
    weights.verify_checksums()
    job = CohortJob(
        Path(os.path.realpath(parsed.out)),
        weights.directory,
        options,
        parsed.series,
        parsed.seg,
        parsed.stages,
        parsed.identify,
        parsed.probabilities,
    )
    if len(parsed.inputs) == 1 and os.path.isdir(parsed.inputs[0]):  # noqa: PTH112
        threading.Thread(target=preload_ct_models, args=[weights, options]).start()
    mask_sources = {name: path for name, title in MASK_TITLES.items() if (path := getattr(parsed, f"{title}_mask"))}
    worker_count = parsed.jobs or get_default_worker_count()
    result = run_cohort(
        job, parsed.inputs, mask_sources, stack=parsed.stack, worker_count=worker_count, format_row=_format_outcome
    )
    if count := result.skipped_file_count:
        print(f"{pluralize(count, 'file')} skipped. See {skipped_files.FILE_NAME} in the output directory.")
    print(
        f"{result.analyzed_count} analysed, {result.rejected_count} refused. "
        f"See {FILE_NAME} and index.html in the output directory. For research only."
    )
    return ExitStatus.REJECTED if result.rejected_count else ExitStatus.SUCCESS


def _format_outcome(row: ResultRow) -> str:
    if row["status"] != "ok":
        return f"{row['case']}  refused: {row['message']}"
    outcome = f"{row['case']}  {row['verdict']}, {row['involvement_pct']:.1f}% lung involvement"
    return f"{outcome}; needs review" if row["review"] else outcome
