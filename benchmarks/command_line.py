"""End-to-end benchmarks of the command line, from process start to written files."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks import inputs, peers
from benchmarks.timing import BenchmarkContext, Timing, time_command
from covidapp.core.resources import get_cpu_count
from covidapp.readers import limits

CHAIN_OPTIONS = "--lungs", "watershed", "--segmenter", "two-path", "--classifier", "four-block"
RADIOGRAPH_COUNT = 500


def _analyze(context: BenchmarkContext, path: Path, *options: str, allow_rejected: bool = False) -> tuple[float, float]:
    """Time `covidapp analyze` with a new output directory, because it skips the cases that already have results."""
    output_directory = tempfile.mkdtemp(dir=context.work_directory, prefix=f"results-{path.name}-")
    return time_command("analyze", path, "--out", output_directory, *options, allow_rejected=allow_rejected)


def _time_repeatedly(description: str, run: Callable[[], tuple[float, float]], repeats: int) -> Timing:
    times, memory = zip(*(run() for _ in range(repeats)), strict=True)
    return Timing(description, statistics.median(times), peak_memory_mb=max(memory))


def benchmark_study(context: BenchmarkContext) -> Iterator[Timing]:
    thin_study = inputs.create_dicom_study(context.scans_directory, context.work_directory / "300", 300)
    thick_study = context.scans_directory / "studies/ct-covid"
    default = peers.time_against_lungmask("300 slices, uncompressed", lambda: _analyze(context, thin_study), 300)
    yield default
    yield peers.time_against_lungmask("67 slices, JPEG Lossless", lambda: _analyze(context, thick_study), 67)

    def time_against_default(description: str, run: Callable[[], tuple[float, float]]) -> Timing:
        seconds, memory = run()
        return Timing(description, seconds, "`analyze` with the default methods", default.seconds, memory)

    lungs = next(context.work_directory.glob("results-300-*/*/lungs.nii.gz"))
    yield time_against_default("The published chain, 300 slices", lambda: _analyze(context, thin_study, *CHAIN_OPTIONS))
    for difference, swap_sides in (("3 pixels apart", False), ("sides swapped", True)):
        reference = inputs.create_reference_lungs(lungs, context.work_directory, swap_sides=swap_sides)
        yield time_against_default(
            f"`score`, lung masks of 300 slices, {difference}",
            partial(time_command, "score", lungs, reference, "--mask", "lungs"),
        )


def benchmark_large_study(context: BenchmarkContext) -> Iterator[Timing]:
    """Time the largest study that the limits allow."""
    slice_count, side = limits.MAX_SLICES, math.isqrt(limits.MAX_VOXELS // limits.MAX_SLICES)
    directory = inputs.create_dicom_study(context.scans_directory, context.work_directory / "large", slice_count, side)
    yield _time_repeatedly(f"{slice_count:,} slices of {side}²", lambda: _analyze(context, directory), 1)


def benchmark_images(context: BenchmarkContext) -> Iterator[Timing]:
    for description, name in (("One X-ray, PNG", "cxr-covid.png"), ("One CT slice, DICOM", "ct-covid-1.dcm")):
        yield _time_repeatedly(description, partial(_analyze, context, context.scans_directory / "examples" / name), 3)
    directory = inputs.create_radiographs(context.data_directory, context.work_directory / "xrays", RADIOGRAPH_COUNT)
    timer = peers.create_torchxrayvision_timer()
    before, (seconds, memory), after = timer(), _analyze(context, directory, allow_rejected=True), timer()
    yield Timing(
        f"{RADIOGRAPH_COUNT} X-rays of 1024²",
        seconds,
        "torchxrayvision's DenseNet-121 and PSPNet, extrapolated from their forward passes",
        RADIOGRAPH_COUNT * (before + after) / 2,
        memory,
    )


def benchmark_cohort(context: BenchmarkContext) -> Iterator[Timing]:
    """Time cohorts of two sizes, whose peak memory should be equal, and the commands that read their results."""
    for count in (10, 50):
        directory = inputs.create_cohort(context.scans_directory, context.work_directory / f"cohort-{count}", count)
        output_directory = context.work_directory / f"out-{count}"
        initial_cpu_times = psutil.cpu_times()
        seconds, memory = time_command("analyze", directory, "--out", output_directory)
        cpu_utilization = 1 - (psutil.cpu_times().idle - initial_cpu_times.idle) / seconds / get_cpu_count()
        yield Timing(f"{count} studies of 67 slices, cores {cpu_utilization:.0%} busy", seconds, peak_memory_mb=memory)
    small_cohort_results = context.work_directory / "out-10"
    yield Timing(
        "`score` on 10 of them, lungs",
        time_command("score", small_cohort_results, small_cohort_results, "--mask", "lungs")[0],
    )
    yield Timing(
        "`score` on 10 of them, lesions",
        time_command("score", small_cohort_results, small_cohort_results, "--mask", "lesions")[0],
    )
    yield Timing(
        "`compare` on two of them",
        time_command("compare", directory / "0", directory / "1", "--out", output_directory / "change")[0],
    )
