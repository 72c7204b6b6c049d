"""covidapp review"""

import getpass
from argparse import ArgumentParser, Namespace

from covidapp.cli import serve
from covidapp.cli.arguments import ExitStatus
from covidapp.errors import OptionError

HELP = "accept, correct or exclude the cases of a results directory in the web app"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a directory that `covidapp analyze` wrote")
    parser.add_argument("--reviewer", metavar="NAME", help="default: the user of --auth, or else of this computer")
    serve.add_arguments(parser)
    # Unlike `serve`, also on a Space.
    parser.set_defaults(host=LOOPBACK_HOSTS[0])


def run_command(parsed: Namespace) -> ExitStatus:
    if not parsed.auth and (parsed.share or parsed.host not in LOOPBACK_HOSTS):
        raise OptionError("This would show the cohort's scans to the network. Add --auth USER:PASSWORD.")
    from covidapp.review.directory import ReviewDirectory  # Slow to import.

    directory = ReviewDirectory(parsed.directory, parsed.weights)
    from covidapp.ui.blocks import create_review_app

    demo = create_review_app(directory, parsed.reviewer or (parsed.auth[0] if parsed.auth else getpass.getuser()))
    # Without a login, a web site could reach the port by pointing its own name at loopback.
    serve.serve_until_stopped(demo, parsed, allowed_hosts=None if parsed.auth else LOOPBACK_HOSTS)
    return ExitStatus.SUCCESS
