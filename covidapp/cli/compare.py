"""covidapp compare"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from covidapp.api import analyze, compare
from covidapp.cli.arguments import ExitStatus, add_method_arguments, add_weights_argument
from covidapp.errors import ScanError
from covidapp.export.change import TABLE_FILE_NAME, write_change
from covidapp.pipeline.options import ROLES

HELP = "measure the change between two scans of one patient"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "earlier", type=Path, metavar="EARLIER", help="the first scan: a file, an archive or a directory"
    )
    parser.add_argument("later", type=Path, metavar="LATER", help="the follow-up scan")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the output directory")
    add_method_arguments(parser)
    add_weights_argument(parser)


def run_command(parsed: Namespace) -> ExitStatus:
    options = {name: getattr(parsed, name) for name in ("modality", "stack", "sampled", "weights", *ROLES)}
    analyses = []
    for role in ("earlier", "later"):
        try:
            analyses.append(analyze(getattr(parsed, role), **options))
        except ScanError as error:
            print(f"{role.upper()} was refused: {error}")
            return ExitStatus.REJECTED
    follow_up = compare(*analyses)
    write_change(follow_up, parsed.out)
    involvement = follow_up.changes["involvement_pct"]
    days = "" if follow_up.days is None else f" in {follow_up.days} days"
    print(
        f"Lung involvement changed from {involvement.earlier:.1f}% to {involvement.later:.1f}%{days}.",
        *follow_up.warnings,
        sep="\n",
    )
    print(f"See {TABLE_FILE_NAME} and report.html in the output directory. For research only.")
    return ExitStatus.SUCCESS
