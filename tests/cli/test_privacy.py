"""Telemetry is off, and temporary files are deleted."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from tests.support.app import run_app
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets

pytestmark = pytest.mark.slow

COVIDAPP_COMMAND = [sys.executable, "-m", "covidapp"]


@pytest.fixture
def environment(tmp_path):
    """An environment with empty HOME and TMPDIR, and without the variables that this process has set."""
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "HF_", "GRADIO_"))
    }
    return variables | {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}


@pytest.fixture
def archive_directory(tmp_path):
    files = list(save_datasets(create_ct_datasets(create_chest_phantom(40, 256, 256)), tmp_path / "study").iterdir())
    (tmp_path / "zips").mkdir()
    for number in range(12):
        with zipfile.ZipFile(tmp_path / f"zips/{number}.zip", "w") as archive:
            for file in files:
                archive.write(file, file.name)
    return tmp_path / "zips"


def start_cohort_run(archive_directory, environment):
    command = [
        *COVIDAPP_COMMAND,
        "analyze",
        archive_directory,
        "--out",
        archive_directory.parent / "out",
        "--modality",
        "ct",
        "--jobs",
        "2",
    ]

    def reset_signal_handlers():
        # A test run in the background would otherwise pass on its ignored signals.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    process = subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=reset_signal_handlers,
    )
    # Once the first case is complete, the workers have extracted the next archives.
    while not list(archive_directory.parent.glob("out/*/result.json")) and process.poll() is None:
        time.sleep(0.02)
    assert process.poll() is None
    return process


def test_workers_leave_no_files_in_home_or_tmp(scans, tmp_path, environment):
    inputs = [scans / "xrays/plain.dcm", scans / "examples/ct-covid-1.dcm"]
    subprocess.run(
        [*COVIDAPP_COMMAND, "analyze", *inputs, "--out", tmp_path / "out", "--seg"], env=environment, check=True
    )
    assert [*(tmp_path / "home").iterdir(), *(tmp_path / "tmp").iterdir()] == []


def test_train_disables_telemetry_before_importing_onnxruntime(tmp_path, environment):
    code = "import train.export, onnxruntime, sys; onnxruntime.InferenceSession('weights/scout.onnx')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list((tmp_path / "home").iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_termination_signal_deletes_temporary_files(archive_directory, tmp_path, environment, number):
    process = start_cohort_run(archive_directory, environment)
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert errors == ""
    assert list((tmp_path / "tmp").iterdir()) == []


def test_startup_deletes_temporary_files_of_dead_runs_only(archive_directory, tmp_path, environment):
    process, other_command = start_cohort_run(archive_directory, environment), [*COVIDAPP_COMMAND, "score", "a", "b"]
    process.send_signal(signal.SIGSTOP)
    subprocess.run(other_command, env=environment, capture_output=True)
    process.kill()
    process.communicate()
    assert list((tmp_path / "tmp").rglob("IM*"))
    subprocess.run(other_command, env=environment, capture_output=True)
    assert list((tmp_path / "tmp").iterdir()) == []


def test_server_deletes_temporary_files_on_sighup(tmp_path, environment):
    with run_app([*COVIDAPP_COMMAND, "serve"], HOME=environment["HOME"], TMPDIR=environment["TMPDIR"]) as (_, pid):
        assert list((tmp_path / "tmp").iterdir())
        os.kill(pid, signal.SIGHUP)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert [*(tmp_path / "home").iterdir(), *(tmp_path / "tmp").iterdir()] == []
