"""Every worker process imports this module, so it imports no slow library."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from covidapp.cohort import workers
from covidapp.cohort.workers import run_isolated


def double_or_exit(number):
    return os._exit(1) if number == 3 else 2 * number


@pytest.mark.slow
def test_worker_crash_fails_only_its_item():
    results = run_isolated(double_or_exit, iter(range(8)), 2, lambda _: "crashed")
    assert list(results) == [0, 2, 4, "crashed", 8, 10, 12, 14]


def record_interval(_):
    start = time.monotonic()
    time.sleep(0.05)
    return start, time.monotonic()


def test_items_run_in_parallel_only_if_they_fit_in_memory(monkeypatch):
    monkeypatch.setattr(workers, "_create_pool", ThreadPoolExecutor)
    monkeypatch.setattr(workers, "_get_usable_bytes", lambda: 2 * workers.BYTES_PER_WORKER + 100)
    sizes = [10, 10, 60, 60, 500, 10]
    intervals = list(run_isolated(record_interval, iter(sizes), 2, pytest.fail, lambda size: size))
    parallel_sizes = [
        sizes[first] + sizes[second]
        for first, second in combinations(range(len(sizes)), 2)
        if intervals[second][0] < intervals[first][1]
    ]
    assert parallel_sizes
    assert max(parallel_sizes) <= 100
