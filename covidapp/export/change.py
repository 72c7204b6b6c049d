"""The output directory of a follow-up: both cases, change.csv, change.json and a report."""

import json
from pathlib import Path
from typing import Any

from covidapp.core.case_directory import RECORD_FILE_NAME as CASE_RECORD_FILE_NAME
from covidapp.core.case_directory import REPORT_FILE_NAME
from covidapp.core.files import back_up_file, write_atomically
from covidapp.export import report, table
from covidapp.export.case_output import write_case
from covidapp.export.record import DECIMALS
from covidapp.pipeline.follow_up import FollowUp
from covidapp.render import change, summary
from covidapp.render.palette import LEGENDS
from covidapp.render.templating import render_template

TABLE_FILE_NAME, RECORD_FILE_NAME = "change.csv", "change.json"
COLUMNS = ("figure", "region", "measure", "earlier", "later", "change")


def build_rows(follow_up: FollowUp) -> list[dict[str, Any]]:
    """Return the rows of change.csv: one for each measurement that both scans have."""
    return [
        {"figure": name, "region": metric.region, "measure": metric.measure}
        | {column: round(getattr(metric, column), DECIMALS) for column in ("earlier", "later", "change")}
        for name, metric in follow_up.changes.items()
    ]


def render_findings(follow_up: FollowUp) -> str:
    """Render the verdicts, warnings, images and tables of `follow_up` as an HTML fragment."""
    return render_template("export/templates/change_findings.html", follow_up=follow_up, change=change, summary=summary)


def write_change(follow_up: FollowUp, directory: Path) -> None:
    """Write both cases and their change into `directory`. Edited masks of a previous run are backed up first."""
    for name, analysis in (("earlier", follow_up.earlier), ("later", follow_up.later)):
        _back_up_edited_masks(directory / name)
        write_case(analysis, directory / name)
    table.write_csv(build_rows(follow_up), COLUMNS, directory / TABLE_FILE_NAME)
    record = {"days": follow_up.days, "dated": follow_up.dated, "warnings": follow_up.warnings}
    texts = {
        RECORD_FILE_NAME: json.dumps(record, indent=1),
        REPORT_FILE_NAME: render_template(
            "export/templates/change.html",
            findings_html=render_findings(follow_up),
            methods_html=report.render_methods(follow_up.later),
            report_name=REPORT_FILE_NAME,
        ),
    }
    for name, text in texts.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def _back_up_edited_masks(case_directory: Path) -> None:
    """result.json is written last, so a mask file that is newer has been edited."""
    record_path = case_directory / CASE_RECORD_FILE_NAME
    if record_path.exists():
        for path in (case_directory / f"{name}{suffix}" for name in LEGENDS for suffix in (".nii.gz", ".png")):
            if path.exists() and path.stat().st_mtime > record_path.stat().st_mtime:
                back_up_file(path)
