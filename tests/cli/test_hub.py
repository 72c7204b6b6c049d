import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from huggingface_hub import RepoCard

from covidapp.models.weights import load_weights
from tests.support.app import find_free_port, run_app
from tests.support.servers import run_mock_hub

pytestmark = pytest.mark.slow

LOAD_WEIGHTS_CODE = (
    "import sys; from covidapp.models.weights import load_weights; w = load_weights(sys.argv[1]); "
    "w.verify_checksums(); print(w.directory)"
)


@pytest.fixture(scope="module")
def hub():
    with run_mock_hub() as server:
        yield server


@pytest.fixture
def run_python(hub, tmp_path):
    def run(*arguments, **overrides):
        # The host's Hub settings, such as its token and timeouts, are not meant for the mock.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN": "hf_mock",
            "HF_HUB_DISABLE_XET": "1",
        }
        return subprocess.run([sys.executable, *arguments], env=environment | overrides, capture_output=True, text=True)

    return run


def test_published_weights_load_online_and_from_cache(hub, run_python):
    address = run_python("-m", "covidapp", "publish", "me/weights").stdout.strip()
    assert address.startswith("hf://me/weights@")
    assert {"README.md", "manifest.json", "ct-unet.onnx"} < set(hub.repos["me/weights"])
    directory = run_python("-c", LOAD_WEIGHTS_CODE, "hf://me/weights").stdout
    assert (Path(directory.strip()) / "scout.onnx").read_bytes() == (
        load_weights().directory / "scout.onnx"
    ).read_bytes()
    for cached in (address, "hf://me/weights"):
        assert (
            run_python("-c", LOAD_WEIGHTS_CODE, cached, HF_ENDPOINT=f"http://127.0.0.1:{find_free_port()}").stdout
            == directory
        )


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("me/none", "no repository"),
        ("me/tampered@v9", "no revision"),
        ("me/tampered", "SHA-256"),
        ("a/b/c", "not of the form"),
    ],
)
def test_hub_errors_state_cause_without_fallback(hub, run_python, tmp_path, address, cause):
    hub.repos["me/tampered"] = {
        file.name: file.read_bytes()[: 10 if file.suffix == ".onnx" else None]
        for file in load_weights().directory.iterdir()
    }
    process = run_python(
        "-m", "covidapp", "analyze", "scan", "--out", str(tmp_path / "out"), COVIDAPP_WEIGHTS=f"hf://{address}"
    )
    assert process.returncode == 2
    assert cause in process.stderr
    assert "Traceback" not in process.stderr


def test_invalid_token_error_suggests_login(run_python):
    assert "hf auth login" in run_python("-m", "covidapp", "publish", "me/weights", HF_TOKEN="wrong").stderr


def write_files(files, directory):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def test_deployed_space_runs_in_clean_environment(hub, run_python, tmp_path, scans, covid_slice):
    process = run_python("-m", "covidapp", "deploy", "me/space")
    assert process.stdout.strip() == f"{hub.url}/spaces/me/space", process.stderr
    write_files(hub.repos["me/space"], tmp_path / "space")
    card = RepoCard((tmp_path / "space/README.md").read_text()).data.to_dict()
    assert card["sdk"] == "gradio"
    assert card["app_file"] == "app.py"
    assert card["python_version"] == "3.12"
    interpreter = tmp_path / "venv/bin/python"
    venv.create(tmp_path / "venv", symlinks=True)
    # uv is several times faster than pip.
    install_command = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", interpreter]
    subprocess.run([*install_command, "-r", tmp_path / "space/requirements.txt"], check=True)
    assert not list((tmp_path / "venv").glob("lib/*/site-packages/torch"))
    with run_app([interpreter, "app.py"], cwd=tmp_path / "space", PYTHONPATH="") as (url, _):
        client = Client(url, verbose=False, analytics_enabled=False, download_files=False)
        rows, _ = client.predict([handle_file(scans / "ct-slices/covid-patient1-date2.dcm")], api_name="/analyze")
        client.close()
    assert rows[0]["involvement_pct"] == pytest.approx(covid_slice.involvement_pct, abs=0.01)


def test_zerogpu_space_references_hub_weights(hub, run_python):
    run_python("-m", "covidapp", "publish", "me/weights")
    run_python("-m", "covidapp", "deploy", "me/free")
    run_python("-m", "covidapp", "deploy", "me/free", "--hardware", "zerogpu", "--weights", "hf://me/weights")
    files = hub.repos["me/free"]
    assert hub.settings["me/free"]["flavor"] == "zero-a10g"
    assert b"hf://me/weights" in files["app.py"]
    assert b"spaces" in files["requirements.txt"]
    assert not [name for name in files if name.endswith(".onnx")]


def test_redeploy_keeps_hardware(hub, run_python):
    run_python("-m", "covidapp", "deploy", "me/redeployed", "--hardware", "zerogpu")
    assert run_python("-m", "covidapp", "deploy", "me/redeployed").returncode == 0
    assert hub.settings["me/redeployed"]["flavor"] == "zero-a10g"


def test_free_account_is_told_to_use_zerogpu(run_python):
    assert "--hardware zerogpu" in run_python("-m", "covidapp", "deploy", "free-account/space").stderr
