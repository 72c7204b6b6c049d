import contextlib
import shutil

import numpy as np
import pytest

from covidapp.cli import main
from covidapp.core.labels import LESIONS
from covidapp.review.directory import ReviewDirectory


def run_analyze(project_directory, *arguments):
    """Analyse the project with relative paths."""
    with contextlib.chdir(project_directory):
        return main(["analyze", "scans", "--out", "results", *arguments])


def erase_right_lesions(analysis):
    return analysis.with_lesions(0, analysis.masks[LESIONS][0] * (analysis.lungs[0] == 2).astype(np.uint8))


@pytest.fixture(scope="package")
def analysed_project(scans, tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "scans").mkdir()
    shutil.copy(scans / "ct-slices/covid-patient1-date2.dcm", directory / "scans/CANARY-name.dcm")
    assert run_analyze(directory, "--identify") == 0
    return directory


@pytest.fixture
def project(analysed_project, tmp_path):
    """A moved copy of a directory with `scans`, which has one CT slice, and `results`."""
    return shutil.copytree(analysed_project, tmp_path / "project")


@pytest.fixture
def review(project):
    return ReviewDirectory(project / "results")


@pytest.fixture
def case_id(review):
    return review.list_cases()[0]["case"]
