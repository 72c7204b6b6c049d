"""covidapp serve"""

import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from covidapp.cli.arguments import ExitStatus, add_weights_argument, parse_positive_int
from covidapp.cli.signals import handle_termination_signals

if TYPE_CHECKING:
    from covidapp.ui.blocks import CovidappBlocks

HELP = "start the web app"


def add_arguments(parser: ArgumentParser) -> None:
    add_weights_argument(parser)
    parser.add_argument("--share", action="store_true", help="make the app reachable through a public URL")
    parser.add_argument("--auth", type=_parse_credentials, metavar="USER:PASSWORD", help="require a login")
    parser.add_argument("--host", help="the address to listen on (default: loopback)")
    parser.add_argument("--port", type=parse_positive_int, help="the port (default: the first free one from 7860)")


def run_command(parsed: Namespace) -> ExitStatus:
    from covidapp.ui.blocks import create_app  # Slow to import.

    serve_until_stopped(create_app(parsed.weights), parsed)
    return ExitStatus.SUCCESS


def serve_until_stopped(demo: "CovidappBlocks", parsed: Namespace, allowed_hosts: Sequence[str] | None = None) -> None:
    """Serve `demo` as the arguments in `parsed` say, until it is stopped. `allowed_hosts` limits the Host header."""
    from covidapp.ui.server.launch import serve

    stop_event = threading.Event()
    # Raising from the handler instead could be swallowed inside Gradio's start-up, and leave the server running.
    with handle_termination_signals(lambda _: stop_event.set()):
        serve(
            demo,
            stop_event,
            host=parsed.host,
            port=parsed.port,
            share=parsed.share,
            auth=parsed.auth,
            allowed_hosts=allowed_hosts,
        )


def _parse_credentials(text: str) -> tuple[str, str]:
    user, _, password = text.partition(":")
    if not user or not password:
        raise ArgumentTypeError("must be USER:PASSWORD")
    return user, password
