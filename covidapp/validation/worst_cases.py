"""The figure of the cases with the lowest Dice, each with the outlines of both masks."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from covidapp.core.arrays import Image, LabelMap
from covidapp.core.resample import fit_size, get_image_size, resize_image, resize_labels
from covidapp.core.scan import Scan
from covidapp.errors import ScanError
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.readers.mask import read_aligned_labels
from covidapp.render.palette import ORANGE, SKY_BLUE, format_css_color
from covidapp.review.scans import read_case_scan
from covidapp.validation.mask_pairs import MaskPair
from covidapp.validation.mask_scores import ALL_LABELS, ScoredPair, read_mask_pair
from covidapp.validation.plots import Panel
from covidapp.validation.study import Validation

MAX_CASE_COUNT, MAX_IMAGE_SIDE, MAX_TITLE_LENGTH = 6, 512, 36
NOTE = (
    "Blue: reference. Orange: prediction. A volume is shown at the slice where the masks differ most. "
    "The background is black if the scan is no longer at its path in results.csv."
)


def list_worst_case_panels(validation: Validation, name: str) -> Iterator[Panel]:
    """Yield a panel for each of the worst pairs of the label map `name` that have a non-empty reference."""
    candidates = [
        (scored.overlap.dice, -scored.overlap.reference_count, index)
        for index, scored in enumerate(validation.scored_pairs)
        if scored.map_key == name and scored.overlap and scored.overlap.reference_count
    ]
    # Of equal scores, such as 0, the larger reference is the more serious error.
    for *_, index in sorted(candidates)[:MAX_CASE_COUNT]:
        yield partial(_draw_case, scored=validation.scored_pairs[index], results_directory=validation.predicted)


def _draw_case(axes: Axes, *, scored: ScoredPair, results_directory: Path) -> None:
    scan, predicted, reference = _read_pair(scored.pair, results_directory)
    index = int(
        np.argmax(
            [np.count_nonzero((first > 0) != (second > 0)) for first, second in zip(predicted, reference, strict=True)]
        )
    )
    image: Image = scan.get_windowed_slice(index) if scan else np.zeros_like(reference[index])
    size = fit_size(get_image_size(image), MAX_IMAGE_SIDE)
    row_mm, column_mm = (scan and scan.pixel_mm) or (1, 1)
    axes.imshow(resize_image(image, size), "gray", vmin=0, vmax=255, aspect=row_mm / column_mm)
    for mask, color in ((reference, SKY_BLUE), (predicted, ORANGE)):
        foreground = resize_labels(np.ascontiguousarray(mask[index]), size) > 0
        if foreground.any() and not foreground.all():
            axes.contour(foreground, [0.5], colors=format_css_color(color), linewidths=0.7)
    slice_text = f", slice {index + 1} of {len(reference)}" if len(reference) > 1 else ""
    name = scored.pair.name if len(scored.pair.name) <= MAX_TITLE_LENGTH else f"…{scored.pair.name[-MAX_TITLE_LENGTH:]}"
    axes.set_title(f"{name}\nDice {scored.scores[ALL_LABELS].dice:.2f}{slice_text}", size=7)
    axes.set_axis_off()


def _read_pair(pair: MaskPair, results_directory: Path) -> tuple[Scan | None, LabelMap, LabelMap]:
    """Return the scan, if it can still be read, and both masks on one grid."""
    assert pair.reference
    name = pair.map_name or None
    if pair.case and pair.predicted:
        with suppress(ScanError, OSError, *MALFORMED_RECORD_ERRORS):
            record = read_record(results_directory / pair.case.row["case"])
            scan = read_case_scan(results_directory, pair.case.row, record)
            return (
                scan,
                read_aligned_labels(scan, pair.predicted, name),
                read_aligned_labels(scan, pair.reference, name),
            )
    return None, *read_mask_pair(pair.predicted, pair.reference, (pair.map_name,) * 2)[:2]
