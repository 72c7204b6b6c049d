import importlib.metadata
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.app import run_app

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_installed_wheel_runs_outside_checkout_with_bundled_weights(scans, tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", ROOT], check=True
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    command = [sys.executable, tmp_path / "site/bin/covidapp"]
    subprocess.run([*command, "analyze", scans / "xrays/plain.dcm", "--out", "out"], check=True)
    assert '"ok"' in Path("out/results.csv").read_text()
    with run_app([*command, "serve"]) as (url, _):
        page = urllib.request.urlopen(url).read().decode()
        script_path = re.search(r"gradio_api/file=[^\"\\]+/upload\.js", page)[0]
        page += urllib.request.urlopen(f"{url}/{script_path}").read().decode()
    # One string each from a template, the style sheets of two directories, and the script.
    for content in ("Choose a folder", "table.figures", "#drop", "webkitGetAsEntry"):
        assert content in page
    shutil.rmtree(tmp_path / "site/covidapp/weights")
    assert subprocess.run([*command, "analyze", "scan", "--out", "out"], capture_output=True).returncode == 2


def test_space_requirements_do_not_need_package_metadata(tmp_path, monkeypatch):
    from covidapp.cli import hub

    find_distribution = importlib.metadata.distribution
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda name: find_distribution(name.replace("covidapp", "absent"))
    )
    hub._assemble_space(tmp_path, None)
    expected = [*(ROOT / "requirements.txt").read_text().splitlines(), "spaces"]
    assert (tmp_path / "requirements.txt").read_text().splitlines() == expected
