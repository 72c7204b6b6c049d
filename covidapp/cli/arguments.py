"""Arguments and exit statuses shared by the commands."""

from argparse import ArgumentParser, ArgumentTypeError
from enum import IntEnum
from pathlib import Path

from covidapp.core.labels import Modality
from covidapp.models.weights import WEIGHTS_ENVIRONMENT_VARIABLE
from covidapp.pipeline.options import Options


class ExitStatus(IntEnum):
    SUCCESS = 0
    REJECTED = 1
    USAGE_ERROR = 2
    INTERRUPTED = 130


def add_weights_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        metavar="SOURCE",
        help="the model weights: a directory or hf://OWNER/REPO[@REVISION] "
        f"(default: ${WEIGHTS_ENVIRONMENT_VARIABLE} if set, or the bundled weights)",
    )


def add_cohort_arguments(parser: ArgumentParser) -> None:
    """Add the inputs and the options of a command that analyses many cases."""
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a DICOM, NIfTI, NRRD, MHA or image file, a zip or tar archive, or a directory of those",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="the output directory; finished cases in it are reused")
    add(
        "--series",
        type=int,
        metavar="NUMBER",
        help="the DICOM series number to use (default: the series that shows the lungs best)",
    )
    add(
        "--jobs",
        type=parse_positive_int,
        metavar="N",
        help="the number of cases to analyse in parallel (default: one per CPU core, as far as memory allows)",
    )


def add_input_arguments(parser: ArgumentParser) -> None:
    """Add the options that declare what the input is."""
    add = parser.add_argument
    add(
        "--modality",
        choices=[modality.value for modality in Modality],
        help="declare the modality, and skip the check that the input shows a chest (default: detected)",
    )
    add("--stack", action="store_true", help="read each directory of PNG or JPEG images as the slices of one CT scan")
    add(
        "--sampled",
        action="store_true",
        help="declare that the slices are a sparse sample of a scan; no volumes or lobes are reported",
    )


def add_method_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    for role, help_text in (
        ("segmenter", "the lesion segmentation: unet, two-path (CT only) or saliency"),
        ("classifier", "the classifier: default, four-block (CT only) or light"),
        ("lungs", "the lung segmentation: unet or watershed"),
    ):
        parser.add_argument(
            f"--{role}", default=getattr(Options, role), metavar="NAME", help=f"{help_text} (default: %(default)s)"
        )


def add_repository_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "repo", metavar="OWNER/REPO", help="the repository on the Hugging Face Hub, which is created if needed"
    )
    parser.add_argument("--private", action="store_true", help="if the repository is new, make it private")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a positive integer")
    return int(text)
