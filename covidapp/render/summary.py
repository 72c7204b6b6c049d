"""An analysis as HTML fragments, which the report and the web app share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape

from covidapp.core.labels import CLASS_DISPLAY_NAMES, REGION_MAPS
from covidapp.measure.regions import DENSITY_BANDS, RegionMeasurements
from covidapp.measure.thirds import THIRDS
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.verdict import ClassificationResult
from covidapp.render import glossary
from covidapp.render.evidence import describe_classifier_validation
from covidapp.render.palette import LEGENDS, Color, Legend
from covidapp.render.templating import format_number as format_number
from covidapp.render.templating import render_fragment

REGION_COLUMNS = ("Volume", "Lesion", "Involved")
_BAND_RANGES = ("below −950", "−950 to −750", "−750 to −400", "−400 to 0", "from 0")


def render_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    align_left: bool = False,
    row_attributes: Sequence[str] = (),
) -> str:
    """Render a table with escaped cells.

    Parameters
    ----------
    columns, rows
        The column titles, and the cells of each row.
    align_left
        Align every column left, for text. By default only the first is.
    row_attributes
        Each row's HTML attributes, which the caller must escape. A row that has any gets a button in its first cell.
    """
    return render_fragment("table", columns, rows, align_left, row_attributes)


def render_probability_bars(classification: ClassificationResult) -> str:
    """Render a bar for each class. Probabilities are not rounded to 0% or 100%."""
    bars = []
    for name, probability in classification.probabilities.items():
        text = ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"
        bars.append((CLASS_DISPLAY_NAMES[name], f"{probability:.1%}", text))
    return render_fragment("bar_chart", bars)


def render_measurements_table(analysis: Analysis) -> str:
    """Render the measurements of the right, the left and both lungs, omitting those that are unknown."""
    measurements = analysis.measurements
    columns = [
        _format_region_measurements(region) for region in (measurements.right, measurements.left, measurements.both)
    ]
    rows = [
        (name, *(column[name] for column in columns)) for name in columns[2] if columns[2][name] != format_number(None)
    ]
    largest = (
        format_number(measurements.largest_lesion_ml, 1, " mL")
        if measurements.largest_lesion_ml is not None
        else format_number(measurements.largest_lesion_pct, 1, "%")
    )
    rows += [("Lesions", "", "", str(measurements.lesion_count)), ("Largest lesion", "", "", largest)]
    for name, volume in measurements.findings_ml.items():
        if volume is not None:
            rows.append((LEGENDS[name].title, "", "", format_number(volume, 0, " mL")))
    return render_table(("", "Right", "Left", "Both"), rows)


def get_legend(analysis: Analysis, name: str) -> Legend:
    """Return the legend of the label map `name`. One that the user supplied is not called estimated."""
    if LEGENDS[name].qualifier and analysis.provenance.is_user_mask(name):
        return replace(LEGENDS[name], title=name.capitalize(), qualifier="own")
    return LEGENDS[name]


def render_region_tables(analysis: Analysis) -> str:
    """Render a table for each label map that subdivides the lungs, such as the lobes."""
    names = [name for name in REGION_MAPS if name in analysis.masks]
    return "".join(
        render_table((get_legend(analysis, name).title, *REGION_COLUMNS), format_region_rows(analysis, name))
        for name in names
    )


def format_region_rows(analysis: Analysis, name: str) -> Iterator[tuple[str, ...]]:
    """Yield the name and the `REGION_COLUMNS` of each measured region of the label map `name`."""
    for label in analysis.label_sets[name]:
        if region := analysis.measurements.regions.get(label.key):
            volumes = (format_number(volume, 0, " mL") for volume in (region.lung_ml, region.lesion_ml))
            yield LEGENDS[name].names[label], *volumes, format_number(region.involvement_pct, 1, "%")


def describe_scales(analysis: Analysis) -> str:
    """Return the definitions of the severity scores of `analysis`, as plain text."""
    return " ".join(glossary.SCALE_DESCRIPTIONS[name] for name in list_scale_names(analysis))


def list_scale_names(analysis: Analysis) -> list[str]:
    """Return the keys in `glossary.SCALE_DESCRIPTIONS` of the scores that `analysis` has."""
    severity = analysis.measurements.severity
    names = [severity.scale] if severity else []
    if analysis.severity_25 is not None:
        names.append("25")
    return names


def render_warning_list(analysis: Analysis) -> str:
    """Render the flags of `analysis`, after a note on any edited slices."""
    return render_fragment("warning_list", analysis.flags, len(analysis.edited_slices))


def render_analysis_legend(analysis: Analysis) -> str:
    """Render one legend for the label maps, and a separate one for each map with a qualifier, such as "estimated"."""
    filled: dict[str, Color] = {}
    outlined: dict[str, Color] = {}
    qualified_legends = []
    for name, labels in analysis.label_sets.items():
        legend = get_legend(analysis, name)
        if legend.qualifier:
            colors = {label.key.upper(): legend.colors[label] for label in labels}
            qualified_legends.append(render_legend({}, outlined=colors, title=f"{legend.title}:"))
        else:
            (filled if legend.is_filled else outlined).update(
                {legend.names[label]: legend.colors[label] for label in labels}
            )
    return render_legend(filled, outlined=outlined) + "".join(qualified_legends)


def render_legend(filled: Mapping[str, Color], *, outlined: Mapping[str, Color] | None = None, title: str = "") -> str:
    """Render color swatches by name: the `outlined` ones, then the `filled` ones."""
    return render_fragment("legend", filled, outlined or {}, title)


def render_classifier_validation(analysis: Analysis) -> str:
    """Return the classifier's measured accuracy from the weights manifest, as escaped text."""
    return escape(
        describe_classifier_validation(analysis) or "These weights have no measured accuracy for this classifier."
    )


def _format_region_measurements(region: RegionMeasurements) -> dict[str, str]:
    thirds, density = region.thirds_pct or {}, region.density_pct or {}
    return {
        "Involved": format_number(region.involvement_pct, 1, "%"),
        "Lung volume": format_number(region.lung_ml, 0, " mL"),
        "Lesion volume": format_number(region.lesion_ml, 0, " mL"),
        "Ground glass": format_number(region.ground_glass_pct, 1, "%"),
        "Consolidation": format_number(region.consolidation_pct, 1, "%"),
        **{f"Involved, {name} third": format_number(thirds.get(name), 1, "%") for name in THIRDS},
        "Mean density": format_number(region.mean_hu, 0, " HU"),
        "Mean density of lesions": format_number(region.lesion_mean_hu, 0, " HU"),
        **{
            f"{band.capitalize()} band, {hu_range} HU": format_number(density.get(band), 1, "%")
            for band, hu_range in zip(DENSITY_BANDS, _BAND_RANGES, strict=True)
        },
    }
