import os
import shutil
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pydicom
import pytest
from playwright.sync_api import expect

import covidapp
from tests.support.app import launch_chromium, run_app
from tests.support.browser import open_example
from tests.support.servers import Proxy

ROOT = Path(__file__).parents[2]
# Long enough for the analysis of a study while another worker uses the CPUs.
TIMEOUT_MS = 90_000
DEFAULT_VIEWPORT = {"width": 1280, "height": 800}
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="package")
def examples_directory(scans, tmp_path_factory):
    """The server analyses each example once for all tests. The study has every second slice of ct-covid."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(scans / "examples", directory, dirs_exist_ok=True)
    (directory / "example-study").mkdir()
    files = sorted(
        (scans / "studies/ct-covid").iterdir(),
        key=lambda file: pydicom.dcmread(file, stop_before_pixels=True).ImagePositionPatient[2],
    )
    for file in files[::2]:
        shutil.copy(file, directory / "example-study")
    return directory


@pytest.fixture(scope="package")
def example_study(examples_directory):
    return covidapp.analyze(examples_directory / "example-study")


@pytest.fixture(scope="package")
def app(examples_directory, tmp_path_factory):
    environment = {"COVIDAPP_EXAMPLES": str(examples_directory), "TMPDIR": str(tmp_path_factory.mktemp("tmp"))}
    with run_app([sys.executable, ROOT / "app.py"], **environment) as process:
        yield process


@pytest.fixture(scope="package")
def app_url(app):
    return app.url


@pytest.fixture
def pause_decoders(app):
    """Return a context manager in which the server's analyses wait, since its decoder processes are stopped."""

    @contextmanager
    def pause():
        pids = [
            int(pid) for path in Path(f"/proc/{app.pid}/task").glob("*/children") for pid in path.read_text().split()
        ]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    return pause


@pytest.fixture(scope="package")
def browser(scans):
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="package")
def shared_context(browser):
    """Its cache spares each test the loading of Gradio's scripts. Each page in it has a session of its own."""
    return browser.new_context(viewport=DEFAULT_VIEWPORT)


@pytest.fixture
def open_page(browser, shared_context):
    """Return a function that opens a URL, in a new context if it is given options for one.

    A script error or a request to another host fails the test.
    """
    contexts, external_urls, errors = [], [], []

    def record_request(request):
        url = urlsplit(request.url)
        if url.scheme.startswith("http") and url.hostname not in ("127.0.0.1", "localhost"):
            external_urls.append(request.url)

    def open_url(url, *, context=None, before_load=lambda page: None, **context_options):
        if context_options:
            contexts.append(context := browser.new_context(**{"viewport": DEFAULT_VIEWPORT} | context_options))
        page = (context or shared_context).new_page()
        page.context.set_default_timeout(TIMEOUT_MS)
        page.on("request", record_request)
        page.on("pageerror", errors.append)
        # Gradio catches and logs the errors of a component's scripts.
        page.on("console", lambda message: message.text.startswith("Error ") and errors.append(message.text))
        before_load(page)
        page.goto(url)
        return page

    yield open_url
    for item in (*shared_context.pages, *contexts):
        item.close()
    assert external_urls == []
    assert errors == []


@pytest.fixture
def page(open_page, app_url):
    return open_page(app_url)


@pytest.fixture
def study_page(page):
    open_example(page, "CT study")
    return page


@pytest.fixture(scope="package")
def shared_proxy(app_url):
    with closing(Proxy(urlsplit(app_url).port)) as app_proxy:
        yield app_proxy


@pytest.fixture
def proxy(shared_proxy):
    yield shared_proxy
    shared_proxy.bytes_per_second = None
    shared_proxy.reconnect()
