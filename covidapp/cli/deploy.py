"""covidapp deploy"""

from argparse import ArgumentParser, Namespace

from covidapp.cli.arguments import ExitStatus, add_repository_arguments, add_weights_argument

HELP = "deploy the web app as a Hugging Face Space"


def add_arguments(parser: ArgumentParser) -> None:
    add_weights_argument(parser)
    add_repository_arguments(parser)
    parser.add_argument(
        "--hardware",
        choices=["cpu", "zerogpu"],
        help="the Space's hardware (default: unchanged, or cpu for a new Space)",
    )


def run_command(parsed: Namespace) -> ExitStatus:
    from covidapp.cli.hub import deploy_space  # Slow to import.

    print(deploy_space(parsed.repo, hardware=parsed.hardware, weights=parsed.weights, private=parsed.private))
    return ExitStatus.SUCCESS
