"""The Python API."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LESIONS, LOBES, LUNGS
from covidapp.core.threads import ProgressCallback
from covidapp.errors import OptionError
from covidapp.models.evaluation_results import DEFAULT_METHOD
from covidapp.models.weights import ModelRegistry, WeightsSource, load_weights
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.follow_up import FollowUp, compare_analyses
from covidapp.pipeline.options import Options
from covidapp.pipeline.run import analyze_scan, segment_scan_lungs
from covidapp.pipeline.user_masks import read_user_masks
from covidapp.readers.memory import convert_to_scan

if TYPE_CHECKING:
    from covidapp.cohort.run import CohortResult
    from covidapp.validation.benchmark import Benchmark
    from covidapp.validation.study import Validation

StrPath = str | os.PathLike[str]


def analyze(
    scan_or_path: object,
    *,
    spacing: Sequence[float] | None = None,
    lung_mask: object = None,
    lesion_mask: object = None,
    lobe_mask: object = None,
    probabilities: bool = False,
    modality: str | None = None,
    stack: bool = False,
    sampled: bool = False,
    series: int | None = None,
    segmenter: str = Options.segmenter,
    classifier: str = Options.classifier,
    lungs: str = Options.lungs,
    weights: WeightsSource | ModelRegistry = None,
    progress: ProgressCallback | None = None,
) -> Analysis:
    """Classify, segment and measure one case.

    Parameters
    ----------
    scan_or_path
        A file, archive or directory that holds one case; a `Scan`; an array of (slices, rows, columns) or (rows,
        columns); a SimpleITK, nibabel or Pillow image; or a pydicom dataset, or a list of them.
    spacing
        In mm, for each axis of the image's array, in its order. It overrides the image's own spacing.
    lung_mask, lesion_mask, lobe_mask
        Masks to measure instead of the predicted ones: files, arrays or images.
    probabilities
        Keep the U-Net's probability of a lesion in each voxel, as `lesion_probability`.
    modality
        "ct" or "xray" skips the check that it is a chest.
    stack, series
        As for `read`.
    sampled
        Declares that the slices are a sample of a study. They can then be `normal`, and get no volumes or lobes.
    segmenter, classifier, lungs
        The methods for the lesions, the class and the lungs, by name.
    weights
        A directory or `hf://OWNER/REPO[@REVISION]`. The default is COVIDAPP_WEIGHTS, or else the bundled weights.
    progress
        Called with the completed fraction.

    Returns
    -------
    The verdict, masks, measurements and flags.

    Raises
    ------
    ScanError
        If the input is rejected. The message gives the reason.
    OptionError, WeightsError
        If a name is unknown, or the weights cannot be used.
    """
    options, models = Options(modality, segmenter, classifier, lungs, sampled), load_weights(weights)
    options.validate_names(models)
    scan = convert_to_scan(scan_or_path, spacing=spacing, stack=stack, series=series)
    user_masks = read_user_masks(scan, {LUNGS: lung_mask, LESIONS: lesion_mask, LOBES: lobe_mask})
    return analyze_scan(scan, options, models, progress, user_masks, probabilities=probabilities)


def segment_lungs(
    image: object,
    *,
    spacing: Sequence[float] | None = None,
    modality: str | None = None,
    weights: WeightsSource | ModelRegistry = None,
) -> LabelMap:
    """Segment only the lungs. The mask equals that of `analyze`.

    Parameters
    ----------
    image
        Any input that `analyze` takes.
    spacing, modality, weights
        As for `analyze`.

    Returns
    -------
    A mask with the input array's shape: 1 for the right lung and 2 for the left, as in lungmask.

    Raises
    ------
    ScanError, OptionError, WeightsError
        As for `analyze`.
    """
    options, models = Options(modality), load_weights(weights)
    options.validate_names(models)
    scan = convert_to_scan(image, spacing=spacing)
    return scan.to_input_layout(segment_scan_lungs(scan, options, models))


def compare(earlier: object, later: object, **options: Any) -> FollowUp:
    """Measure the change between two scans of one patient, for each lung, lobe and type of lesion.

    Parameters
    ----------
    earlier, later
        Analyses, or anything that `analyze` takes. They are swapped if their study dates say so.
    options
        Keyword arguments for `analyze`.

    Returns
    -------
    Both analyses, the changes in their measurements, and warnings.

    Raises
    ------
    ScanError
        If a scan is rejected, the modalities differ, or only one scan is a volume.
    """
    analyses = [case if isinstance(case, Analysis) else analyze(case, **options) for case in (earlier, later)]
    return compare_analyses(*analyses, is_ordered=True)


def analyze_cohort(
    inputs: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    lung_mask: StrPath | None = None,
    lesion_mask: StrPath | None = None,
    lobe_mask: StrPath | None = None,
    modality: str | None = None,
    stack: bool = False,
    sampled: bool = False,
    series: int | None = None,
    segmenter: str = Options.segmenter,
    classifier: str = Options.classifier,
    lungs: str = Options.lungs,
    weights: WeightsSource | ModelRegistry = None,
    identify: bool = False,
    seg: bool = False,
    stages: bool = False,
    probabilities: bool = False,
    jobs: int | None = None,
) -> "CohortResult":
    """Analyse every case in `inputs`, and write the files of `covidapp analyze`. Finished cases are reused.

    Parameters
    ----------
    inputs
        One or more files, archives or directories.
    out
        The output directory.
    lung_mask, lesion_mask, lobe_mask
        A mask file for a single case, or a directory of masks named as the cases.
    modality, stack, sampled, series, segmenter, classifier, lungs, weights
        As for `analyze`.
    identify, seg, stages, probabilities
        As the command's options of these names.
    jobs
        The number of worker processes, for which a script needs an `if __name__ == "__main__"` guard. The default
        analyses one case at a time in this process.

    Returns
    -------
    The output directory and the case counts. `to_pandas` gives results.csv, where a rejected case has its reason.

    Raises
    ------
    OptionError, WeightsError, DataError
        If an option is invalid, the weights cannot be used, or a directory of masks has none.
    """
    from covidapp.cohort.run import run_cohort
    from covidapp.cohort.tasks import CohortJob

    options, models = Options(modality, segmenter, classifier, lungs, sampled), load_weights(weights)
    options.validate_names(models)
    job = CohortJob(Path(out).resolve(), models.directory, options, series, seg, stages, identify, probabilities)
    paths = {LUNGS: lung_mask, LESIONS: lesion_mask, LOBES: lobe_mask}
    masks = {name: Path(path) for name, path in paths.items() if path}
    return run_cohort(job, _list_paths(inputs), masks, stack=stack, worker_count=jobs)


def score(
    predicted: StrPath,
    reference: StrPath | None = None,
    *,
    labels: StrPath | None = None,
    mask: str | None = None,
    group_by: str | None = None,
    out: StrPath | None = None,
) -> "Validation":
    """Validate results against reference masks, classes and severity grades, as `covidapp score` does.

    Parameters
    ----------
    predicted
        The result of `analyze_cohort`, a directory that `analyze` wrote, a mask file, or a directory of masks.
    reference
        A reference mask, or a directory of them named as the cases.
    labels
        A CSV file with a row for each case: its name, and any of its class, patient, grades and other columns.
    mask
        What the references show: "lungs", "lesions", "lobes" or "effusion". The default is inferred from them.
    group_by
        A column of `labels` or of results.csv, whose values define subgroups.
    out
        The directory for report.html, with its tables and figures. The default writes nothing.

    Returns
    -------
    The metrics and the joined cases, which `to_pandas` gives, and `warnings` on what could not be used.

    Raises
    ------
    DataError
        If a path does not exist, or the label table is invalid or matches no case.
    OptionError
        If there is neither `reference` nor `labels`, or `mask` or `group_by` is unknown.
    """
    from covidapp.validation.study import score_study

    validation = score_study(
        Path(predicted), _convert_path(reference), _convert_path(labels), requested_map=mask, group_column=group_by
    )
    if out is not None:
        from covidapp.validation.report import write_report  # Slow to import.

        write_report(validation, Path(out), load_weights())
    return validation


def benchmark(
    inputs: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    reference: StrPath | None = None,
    labels: StrPath | None = None,
    mask: str | None = None,
    group_by: str | None = None,
    methods: Sequence[str] = (),
    compare_weights: Sequence[WeightsSource] = (),
    modality: str | None = None,
    stack: bool = False,
    sampled: bool = False,
    series: int | None = None,
    weights: WeightsSource | ModelRegistry = None,
    jobs: int | None = None,
) -> "Benchmark":
    """Run every method on the same cases, and compare each with the default one, as `covidapp benchmark` does.

    Parameters
    ----------
    inputs, modality, stack, sampled, series, weights, jobs
        As for `analyze_cohort`.
    out
        The directory for report.html, and for a subdirectory with each method's results and validation report.
    reference, labels, mask, group_by
        As for `score`.
    methods
        The names of the methods to compare, such as "two-path" or "chain". The default is all.
    compare_weights
        Other weights to run the default method with. Then no other method runs, unless `methods` names it.

    Returns
    -------
    Each method's validation. `to_pandas` gives their metrics, with the paired differences from the default method.

    Raises
    ------
    OptionError, WeightsError, DataError
        As for `analyze_cohort` and `score`, and `DataError` if the cases are not of one modality.
    """
    from covidapp.cohort.run import run_cohort
    from covidapp.cohort.tasks import CohortJob
    from covidapp.validation.benchmark import Method, run_benchmark  # Slow to import.
    from covidapp.validation.benchmark_report import write_benchmark_report

    paths, directory = _list_paths(inputs), Path(out).resolve()

    def analyze_method(method: Method) -> Path:
        job = CohortJob(directory / method.name / "results", method.weights.directory, method.options, series)
        return run_cohort(job, paths, {}, stack=stack, worker_count=jobs, excluded_directory=directory).directory

    baseline = Method(DEFAULT_METHOD, Options(modality, sampled=sampled), load_weights(weights))
    baseline.options.validate_names(baseline.weights)
    result = run_benchmark(
        analyze_method,
        baseline,
        list(
            map(load_weights, [compare_weights] if isinstance(compare_weights, str | os.PathLike) else compare_weights)
        ),
        [methods] if isinstance(methods, str) else methods,
        _convert_path(reference),
        _convert_path(labels),
        requested_map=mask,
        group_column=group_by,
    )
    write_benchmark_report(result, directory)
    return result


def _list_paths(inputs: StrPath | Iterable[StrPath]) -> list[Path]:
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(Path, inputs))
    if not paths:
        raise OptionError("inputs is empty. Give at least one file or directory.")
    return paths


def _convert_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
