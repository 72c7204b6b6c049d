"""covidapp publish"""

from argparse import ArgumentParser, Namespace

from covidapp.cli.arguments import ExitStatus, add_repository_arguments, add_weights_argument
from covidapp.models.weights import load_weights

HELP = "upload weights to the Hugging Face Hub"


def add_arguments(parser: ArgumentParser) -> None:
    add_weights_argument(parser)
    add_repository_arguments(parser)


def run_command(parsed: Namespace) -> ExitStatus:
    from covidapp.cli.hub import publish_weights  # Slow to import.

    print(publish_weights(load_weights(parsed.weights), parsed.repo, private=parsed.private))
    return ExitStatus.SUCCESS
