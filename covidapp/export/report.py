"""The self-contained, printable HTML report of one analysis."""

from covidapp.core.arrays import RgbImage
from covidapp.export import cohort_page
from covidapp.export.methods_section import build_methods_paragraph, list_references
from covidapp.export.record_types import ReviewRecord
from covidapp.pipeline.analysis import Analysis
from covidapp.render import summary, views
from covidapp.render.templating import render_template

IMAGE_SIDE = 512
KEY_SLICE_COUNT = 3


def render_report(analysis: Analysis, case: str, *, in_cohort: bool = False, review: ReviewRecord | None = None) -> str:
    """Return the report of `analysis` as an HTML document. The other parameters are those of `write_case`."""
    return render_template(
        "export/templates/report.html",
        analysis=analysis,
        case=case,
        cohort_url=f"../{cohort_page.FILE_NAME}" if in_cohort else None,
        review=review,
        findings_html=render_findings(analysis),
        methods_html=render_methods(analysis),
    )


def render_notebook_html(body_html: str) -> str:
    """Wrap a rendered fragment for a notebook cell, with styles that are scoped to that cell."""
    return render_template("export/templates/notebook.html", body_html=body_html)


def render_findings(analysis: Analysis) -> str:
    """Render the verdict, flags, key images and measurements as an HTML fragment."""
    images = _draw_key_images(analysis)
    return render_template("export/templates/findings.html", analysis=analysis, images=images, summary=summary)


def render_methods(analysis: Analysis) -> str:
    """Render the methods paragraph, its references and the weights' checksums as an HTML fragment."""
    return render_template(
        "export/templates/methods.html",
        paragraph=build_methods_paragraph(analysis),
        references=list_references(analysis),
        provenance=analysis.provenance,
    )


def _draw_key_images(analysis: Analysis) -> dict[str, RgbImage]:
    if not analysis.scan.is_volume:
        return {"Lungs and lesions": views.draw_axial_view(analysis, 0, side=IMAGE_SIDE)}
    images = {
        f"Slice {index + 1} of {analysis.slices}": views.draw_axial_view(analysis, index, side=IMAGE_SIDE)
        for index in analysis.measurements.find_most_affected_slices(KEY_SLICE_COUNT)
    }
    return images | {
        "Coronal": views.draw_coronal_view(analysis, views.find_most_affected_row(analysis), side=IMAGE_SIDE)
    }
