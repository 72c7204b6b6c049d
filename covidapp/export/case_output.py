"""The output directory of one case."""

import re
from pathlib import Path

from PIL import Image

from covidapp.core.case_directory import (
    PROBABILITY_FILE_NAME,
    REPORT_FILE_NAME,
    SCAN_FILE_NAME,
    SEG_FILE_NAME,
    THUMBNAIL_FILE_NAMES,
)
from covidapp.core.flags import Flag, FlagCode
from covidapp.errors import ScanError
from covidapp.export.lesion_table import build_lesion_records
from covidapp.export.masks import write_masks, write_nifti
from covidapp.export.record import build_record, write_record
from covidapp.export.record_types import Record, ReviewRecord
from covidapp.export.report import render_report
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.render import views
from covidapp.render.overlays import encode_jpeg
from covidapp.render.stages import draw_chain, draw_methods

THUMBNAIL_SIDE = 256


def write_case(
    analysis: Analysis,
    folder: Path | str,
    *,
    case: str | None = None,
    seg: bool = False,
    stages: bool = False,
    in_cohort: bool = False,
    review: ReviewRecord | None = None,
) -> Record:
    """Write result.json, a file for each label map, report.html and thumbnails.

    A volume that ITK would read on another grid than its masks' is written too, as scan.nii.gz. An analysis with
    probabilities gets lesion_probability.nii.gz.

    Parameters
    ----------
    analysis, folder
        The analysis, and the output directory, which is created if it does not exist.
    case
        The case's id. The default is the directory's name.
    seg
        Also write seg.dcm, which carries the patient's identity. If that fails, the flag `no_seg` gives the reason.
    stages
        Also write the published methods' images of the most affected slice, into stages/.
    in_cohort
        Link the report to the cohort page in the parent directory.
    review
        A reviewer's decision, for result.json and the report.

    Returns
    -------
    The content of result.json.
    """
    directory = Path(folder)
    directory.mkdir(parents=True, exist_ok=True)
    case = case or directory.name
    files = [*write_masks(analysis, directory), *_write_thumbnails(analysis, directory), directory / REPORT_FILE_NAME]
    report = render_report(analysis, case, in_cohort=in_cohort, review=review)
    (directory / REPORT_FILE_NAME).write_text(report, encoding="utf-8")
    scan = analysis.scan
    if scan.is_volume and scan.grid and not scan.grid.matches_itk:
        files.append(directory / SCAN_FILE_NAME)
        write_nifti(scan.pixels, scan, files[-1])
    if (probability := analysis.lesion_probability) is not None:
        files.append(directory / PROBABILITY_FILE_NAME)
        write_nifti(probability, scan, files[-1])
    if stages:
        files += _write_stages(analysis, directory / "stages")
    flags = []
    if seg:
        from covidapp.export.seg import write_seg  # Slow to import.

        try:
            write_seg(analysis, directory / SEG_FILE_NAME)
            files.append(directory / SEG_FILE_NAME)
        except ScanError as error:
            flags.append(Flag(FlagCode.NO_SEG, str(error)))
    record = build_record(analysis, case, flags)
    record["review"], record["lesions"] = review, build_lesion_records(analysis)
    record["files"] = [file.relative_to(directory).as_posix() for file in files]
    write_record(record, directory)
    return record


def _write_thumbnails(analysis: Analysis, directory: Path) -> list[Path]:
    """Write the thumbnails that the cohort page shows."""
    images = [views.draw_axial_view(analysis, analysis.most_affected_slice, side=THUMBNAIL_SIDE)]
    if analysis.scan.is_volume:
        images.append(views.draw_coronal_view(analysis, views.find_most_affected_row(analysis), side=THUMBNAIL_SIDE))
    for name, image in zip(THUMBNAIL_FILE_NAMES, images, strict=False):
        (directory / name).write_bytes(encode_jpeg(image))
    return [directory / name for name in THUMBNAIL_FILE_NAMES[: len(images)]]


def _write_stages(analysis: Analysis, directory: Path) -> list[Path]:
    def slugify(name: str) -> str:
        return "-".join(re.findall(r"[a-z]+|(?<= )\d+", name.lower().partition(":")[0]))

    files = []
    outputs = BaselineMethodOutputs.from_analysis(analysis, analysis.provenance.reload_weights())
    for row in (*draw_methods(outputs), draw_chain(outputs)):
        (directory / slugify(row.title)).mkdir(parents=True, exist_ok=True)
        for number, (name, image) in enumerate(row.pictures.items(), 1):
            files.append(directory / slugify(row.title) / f"{number}-{slugify(name)}.png")
            Image.fromarray(image).save(files[-1])
    return files
