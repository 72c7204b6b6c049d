"""Times covidapp and comparable tools, and prints the tables of docs/performance.md."""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import command_line, library, web
from benchmarks.machine import describe_machine
from benchmarks.timing import TABLE_HEADER, BenchmarkContext, Timing


class Section(NamedTuple):
    """The benchmarks of one table, and its heading in docs/performance.md."""

    heading: str
    benchmarks: list[Callable[[BenchmarkContext], Iterator[Timing]]]


SECTIONS = {
    "cli": Section(
        "Command line",
        [command_line.benchmark_study, command_line.benchmark_images, command_line.benchmark_large_study],
    ),
    "api": Section("Python API", [library.benchmark_study, library.benchmark_features]),
    "methods": Section("Published methods", [library.benchmark_methods]),
    "browser": Section("Web app", [web.benchmark_browser, web.benchmark_class]),
    "cohorts": Section(
        "Cohorts and concurrent users",
        [command_line.benchmark_cohort, web.benchmark_cohort_page, web.benchmark_concurrent_users],
    ),
    "training": Section("Training", [library.benchmark_training]),
}
DEFAULT_SECTIONS = ["cli", "api", "methods", "browser"]


def run_section(section: Section, context: BenchmarkContext) -> str:
    """Print each row as it is measured, and return the table with the line that describes the machine."""
    lines = [describe_machine(), "", TABLE_HEADER]
    print(f"## {section.heading}\n", *lines, sep="\n")
    for benchmark in section.benchmarks:
        for timing in benchmark(context):
            lines.append(str(timing))
            print(timing, flush=True)
    return "\n".join(lines) + "\n"


def replace_table(page: Path, heading: str, table: str) -> None:
    """Replace the line and the table that follow `heading` in the Markdown file `page`."""
    pattern = rf"(?m)(^## {heading}\n\n)Measured .*\n\n(\|.*\n)+"
    text, count = re.subn(pattern, lambda match: match[1] + table, page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} tables under the heading '{heading}'")
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory with scans/ and xray/")
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=DEFAULT_SECTIONS, help="the tables (default: %(default)s)"
    )
    parser.add_argument("--update", type=Path, metavar="PAGE", help="also replace the tables in this Markdown file")
    arguments = parser.parse_args()
    # An installed package has bytecode, so the timed processes must not compile a checkout on every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="covidapp-") as work_directory:
        for name in arguments.only:
            start = time.perf_counter()
            table = run_section(SECTIONS[name], BenchmarkContext(arguments.data, Path(work_directory)))
            print(f"\nThis table took {time.perf_counter() - start:.0f} s.\n")
            if arguments.update:
                replace_table(arguments.update, SECTIONS[name].heading, table)


if __name__ == "__main__":
    main()
