"""covidapp benchmark"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from covidapp.api import benchmark
from covidapp.cli.arguments import (
    ExitStatus,
    add_cohort_arguments,
    add_input_arguments,
    add_weights_argument,
)
from covidapp.cli.score import REFERENCE_HELP, add_validation_arguments, print_outcome
from covidapp.cohort.workers import get_default_worker_count

HELP = "compare every method, or several sets of weights, on the same cases"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_cohort_arguments(parser)
    add("--reference", type=Path, metavar="PATH", help=REFERENCE_HELP)
    add_validation_arguments(parser)
    add(
        "--method",
        action="append",
        default=[],
        metavar="NAME",
        help="compare only this method, such as two-path or chain, with the default; can be repeated",
    )
    add(
        "--compare-weights",
        action="append",
        default=[],
        metavar="SOURCE",
        help="compare these weights with --weights, instead of the methods; can be repeated",
    )
    add_weights_argument(parser)
    add_input_arguments(parser)


def run_command(parsed: Namespace) -> ExitStatus:
    """Write the reports. The status is that of `score` for the default method."""
    names = (
        "out",
        "reference",
        "labels",
        "mask",
        "group_by",
        "compare_weights",
        "weights",
        "modality",
        "stack",
        "sampled",
        "series",
    )
    result = benchmark(
        parsed.inputs,
        methods=parsed.method,
        jobs=parsed.jobs or get_default_worker_count(),
        **{name: getattr(parsed, name) for name in names},
    )
    return print_outcome(result.baseline, parsed.out)
