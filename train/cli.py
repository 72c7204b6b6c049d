"""The command line of `python -m train`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from covidapp.core.resources import get_cpu_count
from covidapp.errors import CovidappError
from train import commands
from train.config import DEVICE_NAMES
from train.recipes import RECIPES

OPTION_TYPES = {
    "epochs": PositiveInt,
    "samples": PositiveInt,
    "batch": PositiveInt,
    "rate": PositiveFloat,
    "seed": NonNegativeInt,
    "minutes": PositiveFloat,
    "echo": PositiveInt,
    "size": PositiveInt,
    "workers": NonNegativeInt,
    "threads": PositiveInt,
}
OPTION_HELP = {
    "epochs": "number of epochs",
    "samples": "samples drawn per epoch",
    "batch": "batch size",
    "rate": "peak learning rate",
    "seed": "random seed",
    "minutes": "train for this long, instead of for a number of samples",
    "echo": "optimizer steps per loaded batch, for a GPU that is faster than its workers",
    "size": "input width in pixels",
    "workers": "data loading processes (default: with CUDA one per core but one, otherwise none)",
    "threads": "CPU threads for torch",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    torch.set_num_threads(arguments.threads or min(torch.get_num_threads(), get_cpu_count()))
    try:
        arguments.run(arguments)
    except (CovidappError, OSError) as error:
        print(f"train: {error}", file=sys.stderr)
        return 2
    return 0


def _add_numeric_options(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", type=TypeAdapter(OPTION_TYPES[name]).validate_python, help=OPTION_HELP[name])


def _build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--runs", type=Path, default=Path("runs"), help="for checkpoints and plots (default: runs)")
    common.add_argument("--weights", type=Path, help="the weights directory to write to (default: RUNS/weights)")
    _add_numeric_options(common, "threads")
    common.set_defaults(start_from=None, documents=[])
    with_data = argparse.ArgumentParser(add_help=False, parents=[common])
    with_data.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="has a manifest.csv, or subdirectories that do"
    )
    with_hardware = argparse.ArgumentParser(add_help=False, parents=[with_data])
    with_hardware.add_argument("--device", choices=DEVICE_NAMES, default="auto", help="default: CUDA if available")
    _add_numeric_options(with_hardware, "workers", "epochs")
    with_config = argparse.ArgumentParser(add_help=False, parents=[with_hardware])
    _add_numeric_options(with_config, "samples", "batch", "rate", "seed", "minutes", "echo")

    parser = argparse.ArgumentParser(prog="python -m train")
    add_command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser
    command = add_command("fine-tune", parents=[with_config], help="continue from trained weights, and compare")
    command.add_argument("--start-from", metavar="SOURCE", help="a weights directory (default: the bundled weights)")
    command.set_defaults(run=commands.run_fine_tuning, size=None, teacher=[])
    for name in RECIPES:
        command = add_command(name, parents=[with_config], help="train this recipe, and export its model")
        _add_numeric_options(command, "size")
        command.add_argument("--start-from", metavar="SOURCE", help="a weights directory, an .onnx file or a best.pt")
        command.add_argument(
            "--teacher", type=Path, nargs="+", default=[], metavar="DIR", help="runs or weights to distil from"
        )
        command.add_argument("--no-export", action="store_true", help="only train; run again without it to export")
        command.set_defaults(run=commands.run_recipe, recipe=name)
    command = add_command("lobes", parents=[with_data], help="fit the model that estimates lobes")
    command.set_defaults(run=commands.run_lobe_fitting)
    command = add_command("classical", parents=[with_data], help="fit the watershed's and the level set's parameters")
    command.set_defaults(run=commands.run_classical_fitting)
    command = add_command("calibrate", parents=[with_data], help="fit the classifiers' probabilities and thresholds")
    command.add_argument("--only", nargs="+", metavar="CLASSIFIER")
    command.set_defaults(run=commands.run_calibration)
    command = add_command("evaluate", parents=[with_data], help="measure the weights through the product's pipeline")
    command.add_argument("--only", nargs="+", choices=commands.EVALUATION_NAMES)
    command.set_defaults(run=commands.run_evaluation)
    command = add_command("experiment", parents=[with_hardware], help="repeat one of the papers' experiments")
    _add_numeric_options(command, "size")
    command.add_argument("name", choices=commands.EXPERIMENTS)
    command.add_argument("--patches", nargs=2, type=int, action="append", metavar=("GLOBAL", "LOCAL"))
    command.add_argument("--whole-grid", action="store_true", help="all twenty pairs of patch sizes")
    command.set_defaults(run=commands.run_experiment)
    command = add_command("report", parents=[common], help="write the measured metrics into documents")
    command.add_argument("documents", nargs="*", type=Path)
    command.set_defaults(run=commands.run_report)
    return parser
