import hashlib
import http.client
import json
import re
import shutil
import socket
import sys
import urllib.error
import urllib.request
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx2
import pytest
from gradio_client import Client, handle_file

from covidapp import ScanError
from covidapp.models.weights import load_weights
from covidapp.ui.examples import Download, Example, list_examples
from tests.support.app import run_app
from tests.support.servers import run_server

SERVE_COMMAND = [sys.executable, "-m", "covidapp", "serve"]


@pytest.fixture(scope="module")
def server_url():
    with run_app([*SERVE_COMMAND, "--auth", "me:secret"]) as app:
        yield app.url


@pytest.fixture(scope="module")
def client(server_url):
    client = Client(server_url, auth=("me", "secret"), verbose=False, analytics_enabled=False)
    yield client
    client.close()


def send_get_request(url, client=None):
    """Return the status code and the body. With `client`, send its login cookies."""
    cookies = "; ".join(f"{name}={value}" for name, value in client.cookies.items()) if client else ""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers={"Cookie": cookies})) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, b""


@pytest.mark.slow
def test_server_listens_on_loopback_only(server_url):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", int(server_url.rpartition(":")[2])), timeout=2)


@pytest.mark.slow
def test_auth_protects_app(server_url, client):
    assert send_get_request(f"{server_url}/config")[0] == 401
    assert send_get_request(f"{server_url}/config", client)[0] == 200


@pytest.mark.slow
def test_server_has_one_public_endpoint_and_no_analytics(server_url, client):
    config = json.loads(send_get_request(f"{server_url}/config", client)[1])
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/analyze"]
    assert not config["analytics_enabled"]
    assert config["max_file_size"] > 0
    assert send_get_request(f"{server_url}/gradio_api/runs", client)[0] == 404


@pytest.mark.slow
def test_endpoint_matches_python_api(client, scans, covid_slice):
    rows, archive = client.predict([handle_file(scans / "ct-slices/covid-patient1-date2.dcm")], api_name="/analyze")
    assert rows[0]["involvement_pct"] == pytest.approx(covid_slice.involvement_pct, abs=1e-3)
    with zipfile.ZipFile(archive) as results:
        assert f"{rows[0]['case']}/lesions.png" in results.namelist()
        assert b'"covid-patient1-date2.dcm"' in results.read("results.csv")


@pytest.mark.slow
def test_endpoint_rows_use_uploaded_file_names(client, scans, tmp_path):
    for directory, source in (("a", "cxr-child-viral.jpeg"), ("b", "cxr-child-normal.jpeg")):
        (tmp_path / directory).mkdir()
        shutil.copy(scans / "examples" / source, tmp_path / directory / "chest.jpg")
    rows, _ = client.predict(
        [handle_file(tmp_path / directory / "chest.jpg") for directory in "ab"], api_name="/analyze"
    )
    assert [row["input"] for row in rows] == ["1/chest.jpg", "2/chest.jpg"]
    assert rows[0]["involvement_pct"] > 5
    assert rows[1]["involvement_pct"] <= 5


@pytest.mark.slow
def test_file_route_rejects_paths_outside_cache(server_url, client):
    for path in ("", "/tmp", "app.py", str(load_weights().directory / "manifest.json")):
        assert send_get_request(f"{server_url}/gradio_api/file={path}", client)[0] in (403, 404)


@pytest.mark.slow
def test_oversized_upload_is_rejected_by_content_length(server_url):
    connection = http.client.HTTPConnection(server_url.removeprefix("http://"))
    connection.request("POST", "/gradio_api/upload", headers={"Content-Length": str(10**10)})
    assert connection.getresponse().status == 413


@pytest.mark.slow
def test_public_files_require_login_and_cannot_be_listed_or_cached(server_url, client):
    config = send_get_request(f"{server_url}/config", client)[1].decode()
    script_url = f"{server_url}/" + re.search(r"gradio_api/file=[^\"\\]+/page\.js", config)[0]
    assert send_get_request(script_url)[0] == 401
    assert send_get_request(script_url.rpartition("/")[0], client)[0] == 403
    assert httpx2.get(script_url, cookies=client.cookies).headers["Cache-Control"] == "no-store"


def test_examples_are_cached_and_verified_by_checksum(tmp_path):
    class FileHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nscan")

    with run_server(FileHandler) as server:
        download = Download(tmp_path / "cache/a", server.url, hashlib.sha256(b"scan").hexdigest())
        example = Example(download.path, "A", downloads=(download,))
        example.fetch()
        with pytest.raises(ScanError, match="SHA-256"):
            Example(tmp_path, "B", downloads=(download._replace(sha256="0"),)).fetch()
    assert example.fetch().read_bytes() == b"scan"


def test_example_checksums_match_files(scans, monkeypatch):
    monkeypatch.delenv("COVIDAPP_EXAMPLES", raising=False)
    examples = list_examples()
    assert [len(example.downloads) for example in examples] == [64] + [1] * 8
    for example, directory in zip(examples, ["example-study/files"] + ["examples"] * 8, strict=True):
        for download in example.downloads:
            assert hashlib.sha256((scans / directory / download.path.name).read_bytes()).hexdigest() == download.sha256


def test_docker_image_runs_in_home_directory_of_its_user():
    """`--share` writes into the working directory, and /app belongs to root."""
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    last_arguments = dict(re.findall(r"^(USER|WORKDIR) (\S+)$", dockerfile, re.MULTILINE))
    assert last_arguments["WORKDIR"] == f"/home/{last_arguments['USER']}"
    assert re.search(rf"useradd --create-home .*{last_arguments['USER']}$", dockerfile, re.MULTILINE)
