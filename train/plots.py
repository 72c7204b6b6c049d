"""The plots of training runs and experiments."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay

from covidapp.models.evaluation_results import ReliabilityCurve
from covidapp.render.evidence import format_cohort_title


def plot_curves(history: Sequence[dict[str, float]], score_name: str, path: Path) -> None:
    """Write the loss and the score of both splits, by epoch, to the image `path`."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    epochs = range(1, len(history) + 1)
    for index, (measure, title) in enumerate((("loss", "loss"), ("score", score_name)), start=1):
        axes = figure.add_subplot(1, 2, index)
        for split in ("train", "val"):
            axes.plot(epochs, [record[f"{split}_{measure}"] for record in history], marker=".", label=split)
        axes.set(xlabel="epoch", title=title)
        axes.legend()
    figure.savefig(path)


def plot_confusion_matrices(matrices: dict[str, list[list[int]]], classes: Sequence[str], path: Path) -> None:
    """Write one titled panel for each matrix of counts to the image `path`."""
    columns = min(len(matrices), 5)
    rows = -(-len(matrices) // columns)
    figure = Figure(figsize=(3.3 * columns, 3.1 * rows), layout="constrained")
    for index, (name, matrix) in enumerate(matrices.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=name)
        display = ConfusionMatrixDisplay(np.array(matrix), display_labels=classes)
        display.plot(ax=axes, cmap="Blues", colorbar=False)
    figure.savefig(path, dpi=80)


def plot_bars(values: dict[str, float], label: str, path: Path) -> None:
    """Write a bar chart of `values`, which are from 0 to 1, to the image `path`."""
    figure = Figure(figsize=(7, 1 + 0.4 * len(values)), layout="constrained")
    axes = figure.add_subplot(xlabel=label, xlim=(0, 1))
    axes.bar_label(axes.barh(list(values), list(values.values())), fmt="%.3f", padding=3)
    axes.invert_yaxis()
    figure.savefig(path, dpi=80)


def plot_reliability_curves(curves: Sequence[ReliabilityCurve], path: Path) -> None:
    """Write all curves, in one plot, to the image `path`."""
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted probability", ylabel="observed frequency")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for curve in curves:
        axes.plot(curve.mean_confidence, curve.observed_frequency, marker="o", label=format_cohort_title(curve))
    axes.legend()
    figure.savefig(path, dpi=80)
