import hashlib
import os
import threading
from collections import defaultdict
from pathlib import Path
from statistics import mean

import cachetools
import pytest
from hypothesis import settings

import covidapp
from covidapp.models.network import Network

# The xdist workers inherit this. They occupy the cores, so idle OpenMP and BLAS threads would only busy-wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Each analyzes a whole study, which takes seconds.
STUDY_FIXTURES = {"covid_study", "healthy_study", "pneumonia_study", "subsampled_covid_study"}
MARKER_COSTS = {"slow": 1, "browser": 2}
MAX_INFERENCE_CACHE_BYTES = 2**30


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests that use `STUDY_FIXTURES` as slow, and group tests so that no two workers start the same server.

    Groups run in descending order of `MARKER_COSTS`, so that the quick ones balance the workers at the end.
    """
    groups = defaultdict(list)
    for item in items:
        if not STUDY_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        group_name = "browser" if "browser" in item.fixturenames else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group_name))
        groups[group_name].append(item)

    def compute_cost(group):
        return mean(max(MARKER_COSTS.get(marker.name, 0) for marker in item.iter_markers()) for item in group)

    items[:] = [item for group in sorted(groups.values(), key=compute_cost, reverse=True) for item in group]


@pytest.fixture(scope="session", autouse=True)
def cache_inference():
    """Run each model once per distinct input. Inference is most of an analysis, and many tests reuse a scan."""
    cache = cachetools.LRUCache(MAX_INFERENCE_CACHE_BYTES, lambda outputs: sum(output.nbytes for output in outputs))

    def compute_key(network, image):
        return network.entry.sha256, image.shape, image.dtype, hashlib.sha256(image.tobytes()).digest()

    run_cached = cachetools.cached(cache, compute_key, threading.Lock())(Network.run_inference)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Network, "run_inference", lambda *arguments: [output.copy() for output in run_cached(*arguments)])
        yield


@pytest.fixture(scope="session")
def data():
    directory = os.environ.get("COVIDAPP_DATA")
    if not directory:
        if os.environ.get("CI"):
            pytest.fail("CI must set COVIDAPP_DATA")
        pytest.skip("set COVIDAPP_DATA to the directory of real scans")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def scans(data):
    return data / "scans"


@pytest.fixture(scope="session")
def covid_study(scans):
    return covidapp.analyze(scans / "studies/ct-covid")


@pytest.fixture(scope="session")
def subsampled_covid_study(scans):
    """Every second slice of `covid_study`, for tests that analyze it again."""
    scan = covidapp.read(scans / "studies/ct-covid")
    return covidapp.analyze(scan.grid.to_sitk_image(scan.grid.to_stored(scan.pixels))[:, :, ::2])


@pytest.fixture(scope="session")
def healthy_study(scans):
    return covidapp.analyze(scans / "studies/ct-normal")


@pytest.fixture(scope="session")
def pneumonia_study(scans):
    return covidapp.analyze(scans / "studies/ct-pneumonia")


@pytest.fixture(scope="session")
def covid_slice(scans):
    return covidapp.analyze(scans / "ct-slices/covid-patient1-date2.dcm")
