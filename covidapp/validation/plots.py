"""The figures of a validation report, drawn with Matplotlib at the size of a journal's column."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from sklearn.metrics import roc_curve

from covidapp.core.labels import LESIONS
from covidapp.evaluation.classification_metrics import compute_balanced_calibration_bins
from covidapp.evaluation.estimators import Cases, has_reference
from covidapp.evaluation.targets import Target
from covidapp.render import palette
from covidapp.validation.endpoints import TARGET_TITLES, EndpointResult, get_percent_pair
from covidapp.validation.study import CohortResults
from covidapp.validation.tables import format_band, format_estimate

PANEL_INCHES, DPI = 3.4, 300
# A scale with more distinct reference grades is drawn as a scatter plot.
MAX_BOXES = 10
_COLORS = [
    palette.format_css_color(color)
    for color in (
        palette.BLUE,
        palette.VERMILION,
        palette.GREEN,
        palette.PURPLE,
        palette.ORANGE,
        palette.SKY_BLUE,
        (0, 0, 0),
        palette.GRAY,
    )
]
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=_COLORS),
    # Journals reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    # A dollar sign in a case's name is text.
    "text.parse_math": False,
}
_GUIDE_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 0.7, "linestyle": ":"}

Panel = Callable[[Axes], None]


class Plot(NamedTuple):
    """A figure of one or more panels. `name` is the stem of its files."""

    name: str
    title: str
    note: str
    panels: Sequence[Panel]
    max_column_count: int = 2
    panel_inches: tuple[float, float] = (PANEL_INCHES, PANEL_INCHES)

    @property
    def column_count(self) -> int:
        return min(len(self.panels), self.max_column_count)

    @property
    def width_inches(self) -> float:
        return self.column_count * self.panel_inches[0]

    def save_figure(self, paths: Sequence[Path]) -> None:
        """Draw the figure, and write it in the format of each path's suffix."""
        row_count = -(-len(self.panels) // self.column_count)
        with matplotlib.rc_context(_STYLE):
            figure = Figure((self.width_inches, row_count * self.panel_inches[1]), layout="constrained")
            for index, draw_panel in enumerate(self.panels, 1):
                draw_panel(figure.add_subplot(row_count, self.column_count, index))
            for path in paths:
                figure.savefig(path, dpi=DPI)
                # Solving the layout again would take as long as drawing.
                figure.set_layout_engine("none")


def list_roc_panels(targets: Sequence[Target], cohorts: Mapping[str, CohortResults]) -> Iterator[Panel]:
    """Yield a panel for each of `targets` that has an AUC, with a curve for each of `cohorts`."""
    for target in targets:
        if any(_find_result(cohort, target.name, "auc") for cohort in cohorts.values()):
            yield partial(_draw_roc, target=target, cohorts=cohorts)


def list_calibration_panels(targets: Sequence[Target], cohort: CohortResults) -> Iterator[Panel]:
    for target in targets:
        if result := _find_result(cohort, target.name, "calibration_error"):
            yield partial(
                _draw_calibration, target=target, cases=[cohort.cases[index] for index in result.case_indices]
            )


def draw_dice_histogram(axes: Axes, *, name: str, cases: Cases) -> None:
    axes.hist(
        [case.overlaps[name].dice for case in cases if has_reference(case, name)], 20, range=(0, 1), edgecolor="white"
    )
    axes.set(title=name.capitalize(), xlabel="Dice", ylabel="Cases")
    axes.locator_params("y", integer=True)


def draw_dice_by_involvement(axes: Axes, *, cases: Cases) -> None:
    points = [(size, case.overlaps[LESIONS].dice) for case in cases if (size := case.reference_involvement_pct)]
    sizes, dice = np.transpose(points)
    axes.scatter(sizes, dice, 12, alpha=0.6, linewidths=0, clip_on=False)
    axes.set(title="Lesions by extent", xscale="log", xlabel="Reference involvement, %", ylabel="Dice", ylim=(0, 1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def draw_bland_altman(axes: Axes, *, target: str, cohort: CohortResults) -> None:
    reference, predicted = np.array([pair for case in cohort.cases if (pair := get_percent_pair(case, target))]).T
    axes.scatter((reference + predicted) / 2, predicted - reference, 12, alpha=0.6, linewidths=0)
    for metric, title in (("upper_limit", "+1.96 SD"), ("bias", "Bias"), ("lower_limit", "−1.96 SD")):
        if result := _find_result(cohort, target, metric):
            estimate = result.estimate
            axes.axhspan(estimate.low, estimate.high, color="0.92", zorder=0)
            axes.axhline(estimate.value, color="0.2", linewidth=0.8, linestyle="-" if metric == "bias" else "--")
            label = f" {title}\n {estimate.value:z.1f}"
            axes.text(1, estimate.value, label, transform=axes.get_yaxis_transform(), va="center", size=7)
    axes.set(title=TARGET_TITLES[target], xlabel="Mean of predicted and reference, %")
    axes.set_ylabel("Predicted − reference, percentage points")


def draw_involvement_by_grade(axes: Axes, *, scale: str, cases: Cases) -> None:
    values = defaultdict(list)
    for case in cases:
        if case.verdict and scale in case.reference.grades:
            values[case.reference.grades[scale]].append(case.involvement_pct)
    bands, rng = sorted(values), np.random.default_rng(0)
    has_boxes = len(bands) <= MAX_BOXES
    if has_boxes:
        labels = [f"{format_band(band)}\nn = {len(values[band])}" for band in bands]
        axes.boxplot([values[band] for band in bands], tick_labels=labels, widths=0.6, showfliers=False)
    for position, band in enumerate(bands, 1):
        offsets = rng.uniform(-0.2, 0.2, len(values[band]))
        positions = position + offsets if has_boxes else np.full_like(offsets, sum(band) / 2)
        axes.scatter(positions, values[band], 8, _COLORS[0], alpha=0.5, linewidths=0)
    axes.set(title=TARGET_TITLES[scale], xlabel="Reference grade", ylabel="Predicted involvement, %")


def draw_intervals(
    axes: Axes, *, results: Mapping[str, EndpointResult], title: str, axis_label: str, scale: float
) -> None:
    """Draw a forest plot of one endpoint by method, with a guide line at the first method's value."""
    for position, result in enumerate(results.values()):
        estimate = result.estimate
        axes.hlines(position, scale * estimate.low, scale * estimate.high, _COLORS[0], linewidth=1.2)
        axes.plot(scale * estimate.value, position, "o", color=_COLORS[0], markersize=4)
    axes.axvline(scale * next(iter(results.values())).estimate.value, **_GUIDE_LINE)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(title=title, xlabel=axis_label, ylim=(len(results) - 0.5, -0.5))


def _find_result(cohort: CohortResults, target: str, metric: str) -> EndpointResult | None:
    return next((result for result in cohort.results if result.endpoint.key == (target, metric)), None)


def _draw_roc(axes: Axes, *, target: Target, cohorts: Mapping[str, CohortResults]) -> None:
    axes.plot([0, 1], [0, 1], **_GUIDE_LINE)
    for color, (name, cohort) in zip(cycle(_COLORS), cohorts.items()):
        if result := _find_result(cohort, target.name, "auc"):
            cases = [cohort.cases[index] for index in result.case_indices]
            curve = roc_curve(list(map(target.is_positive, cases)), list(map(target.get_probability, cases)))
            label = f"{name}: {' '.join(format_estimate(result.estimate, 'auc'))}"
            axes.plot(*curve[:2], color=color, label=label, linewidth=1.2, clip_on=False)
            true_rate, false_rate = (
                np.mean([case.verdict in target.positive_verdicts for case in cases if has_class(case)])
                for has_class in (target.is_positive, target.is_negative)
            )
            axes.plot(false_rate, true_rate, "o", color=color, markersize=4.5, clip_on=False)
    axes.set(title=TARGET_TITLES[target.name], xlabel="False positive rate", ylabel="Sensitivity")
    axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    axes.legend(loc="lower right", title="AUC (95% CI)", title_fontsize=7, alignment="left")


def _draw_calibration(axes: Axes, *, target: Target, cases: Cases) -> None:
    bins = compute_balanced_calibration_bins(
        list(map(target.is_positive, cases)), list(map(target.get_probability, cases)), target.prevalence
    )
    axes.plot([0, 1], [0, 1], **_GUIDE_LINE)
    points = [(item.mean_confidence, item.observed_frequency) for item in bins]
    axes.plot(*zip(*points, strict=True), "o-", linewidth=1, markersize=4, clip_on=False)
    for item, point in zip(bins, points, strict=True):
        axes.annotate(str(item.case_count), point, (4, -8), textcoords="offset points", size=6, color="0.35")
    axes.set(title=TARGET_TITLES[target.name], xlabel="Predicted probability")
    axes.set_ylabel(f"Observed frequency at {target.prevalence:.0%} prevalence")
    axes.set(xlim=(0, 1), ylim=(0, 1.03), aspect="equal")
