"""The command line. Each command's module provides `HELP`, `add_arguments` and `run_command`."""

import argparse
import gc
import sys
from collections.abc import Sequence

from covidapp.cli import analyze, benchmark, compare, deploy, publish, review, score, serve
from covidapp.cli.arguments import ExitStatus
from covidapp.cli.signals import handle_termination_signals
from covidapp.core.temporary import delete_stale_directories
from covidapp.core.text import DISCLAIMER
from covidapp.errors import CovidappError
from covidapp.version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="covidapp",
        description="Classify, segment and measure pneumonia on chest CT and X-ray.",
        epilog=f"Run covidapp COMMAND --help for its options. {DISCLAIMER}",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (serve, analyze, review, compare, score, benchmark, publish, deploy):
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.HELP,
            description=f"{command.HELP[0].upper()}{command.HELP[1:]}.",
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run_command)
    parsed = parser.parse_args(arguments)
    if arguments is None:
        # This is the whole process, so exempt the imported modules from garbage collection, also at exit.
        gc.freeze()
    try:
        delete_stale_directories()
        with handle_termination_signals():
            return int(parsed.run(parsed))
    except (CovidappError, OSError) as error:
        print(f"covidapp: {error}", file=sys.stderr)
        return ExitStatus.USAGE_ERROR
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
