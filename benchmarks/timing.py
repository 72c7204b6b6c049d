"""Measurement of wall time and memory, and formatting of the results."""

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

COVIDAPP_COMMAND = [sys.executable, "-m", "covidapp"]
TABLE_HEADER = "| Task | Time | Baseline | Speed-up | Peak memory |\n| --- | --- | --- | --- | --- |"


@dataclass(frozen=True)
class Timing:
    """One row of the results table. `baseline` names what covidapp is compared with, if anything."""

    description: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    peak_memory_mb: float | None = None

    def __str__(self) -> str:
        comparison = f"{self.baseline}: {_format_duration(self.baseline_seconds)}" if self.baseline_seconds else ""
        speedup = _format_ratio(self.baseline_seconds / self.seconds) if self.baseline_seconds else ""
        memory = f"{self.peak_memory_mb:,.0f} MB" if self.peak_memory_mb else ""
        return f"| {self.description} | {_format_duration(self.seconds)} | {comparison} | {speedup} | {memory} |"


@dataclass(frozen=True)
class BenchmarkContext:
    """The data directory, and a directory for the files that the benchmarks generate."""

    data_directory: Path
    work_directory: Path

    @property
    def scans_directory(self) -> Path:
        return self.data_directory / "scans"


def measure_median_seconds(function: Callable[[], object], repeats: int = 5, *, warm_up: bool = True) -> float:
    """Return the median wall time of `function` in seconds, after an untimed call if `warm_up` is set."""
    if warm_up:
        function()
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


@contextmanager
def sample_memory(pid: int) -> Iterator[list[float]]:
    """Yield a growing list of the total resident memory of a process and its children, sampled in MB."""
    samples, stop_event = [0.0], threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(0.05):
            with suppress(psutil.Error):
                parent = psutil.Process(pid)
                samples.append(sum(process.memory_info().rss for process in (parent, *parent.children(True))) / 1e6)

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()


def time_command(*arguments: object, allow_rejected: bool = False) -> tuple[float, float]:
    """Run covidapp in a subprocess, and return its wall time in seconds and its peak memory in MB.

    A rejected case takes almost no time, so it raises `RuntimeError` unless `allow_rejected` is set.
    """
    start = time.perf_counter()
    with (
        subprocess.Popen([*COVIDAPP_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL) as process,
        sample_memory(process.pid) as samples,
    ):
        if process.wait() not in ((0, 1) if allow_rejected else (0,)):
            raise RuntimeError(f"covidapp {arguments[0]} exited with status {process.returncode}")
    return time.perf_counter() - start, max(samples)


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2g}×" if ratio < 10 else f"{ratio:.0f}×"


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
