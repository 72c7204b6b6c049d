"""The app behind relays and proxies, in an iframe, with a login, mounted, and with server-side rendering."""

import os
import re
import sys
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest
from playwright.sync_api import expect

from covidapp.ui.state.store import EXPIRY_WARNING_SECONDS, GRACE_PERIOD_SECONDS, IDLE_TIMEOUT_SECONDS
from tests.support.app import run_app
from tests.support.browser import (
    STROKE_IN_LUNG,
    DownloadedResults,
    edit_mask,
    expect_slice,
    go_to_slice,
    log_in,
    open_example,
    paint_stroke,
    set_option,
    upload_files,
    wait_for_connection,
    wait_for_view,
    wait_until,
)
from tests.support.servers import Proxy, run_server

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
CLEAR_SLICE = "examples/ct-clear-lung-slice-cancer-patient.dcm"
# That of page.js.
POLL_INTERVAL_MS = 10_000
DENY_STORAGE_SCRIPT = """for (const name of ["sessionStorage", "localStorage"])
  Object.defineProperty(window, name, { get() { throw new DOMException("Access is denied", "SecurityError"); } });"""


def check_main_path(page, scans):
    """Upload a slice, wait for its chain, edit it and download it."""
    upload_files(page, scans / CLEAR_SLICE)
    stage = wait_for_view(page, "chain").get_by_role("img").first
    wait_until(page, lambda: stage.evaluate("image => image.naturalWidth"))
    edit_mask(page)
    assert DownloadedResults(page).record["edited_slices"] == [0]


def test_stroke_option_and_upload_are_retried_after_outage(open_page, proxy, scans):
    page = open_page(proxy.url)
    open_example(page, "CT slice: clear lungs")
    wait_for_view(page, "chain")
    set_option(page, "classifier", "Default classifier")
    proxy.disconnect(answer_not_found=True)
    paint_stroke(page, **STROKE_IN_LUNG)
    set_option(page, "classifier", "Light CNN")
    expect(page.locator("#offline")).to_be_visible()
    page.wait_for_timeout(2000)
    proxy.reconnect()
    expect(page.locator(".methods")).to_contain_text("Light CNN")
    expect(page.locator("#offline")).to_be_hidden()
    assert DownloadedResults(page).record["edited_slices"] == [0]

    proxy.bytes_per_second = 2e5
    upload_files(page, *scans.glob("examples/ct-*"))
    expect(page.locator("#upload-progress")).to_be_visible()
    proxy.disconnect()
    expect(page.locator("#offline")).to_be_visible()
    proxy.bytes_per_second = None
    proxy.reconnect()
    expect(page.locator("#totals")).to_contain_text("3 cases")
    expect(page.get_by_text(re.compile("No interface|Error"))).to_have_count(0)


def test_analysis_continues_through_relay_outage(open_page, proxy, scans, pause_decoders):
    page = open_page(proxy.url)
    with pause_decoders():
        upload_files(page, scans / CLEAR_SLICE)
        expect(page.locator("#working")).to_contain_text("Analysing")
        proxy.disconnect(answer_not_found=True)
    page.wait_for_timeout(2000)
    proxy.reconnect()
    expect(page.locator(".answer")).to_be_visible()
    expect(page.get_by_text("No interface")).to_have_count(0)


def test_slow_upload_clears_previous_result_and_can_be_cancelled(open_page, proxy, scans):
    page = open_page(proxy.url)
    open_example(page, "CT slice: consolidation")
    proxy.bytes_per_second = 2e5
    upload_files(page, *(scans / "studies/ct-covid").iterdir())
    expect(page.locator("#upload-progress")).to_contain_text(re.compile(r"Uploading [\d.]+ of"))
    expect(page.locator(".answer")).to_be_hidden()
    page.get_by_role("button", name="Cancel").press("Enter")
    expect(page.get_by_role("status").filter(has_text="Cancelled")).to_be_visible()
    expect(page.locator("#choose-files")).to_be_focused()
    proxy.bytes_per_second = None
    upload_files(page, scans / CLEAR_SLICE)
    expect(page.locator(".answer")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.fixture(scope="module")
def build_embedding_url():
    """Return a function from an app's URL to that of a page on another site, which embeds it as a Space does."""

    class EmbeddingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            iframe = f'<iframe src="{unquote(self.path[2:])}" style="width:100%;height:3000px;border:0"></iframe>'
            self.wfile.write(
                f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<body style=margin:0>{iframe}".encode()
            )

    with run_server(EmbeddingHandler) as server:
        yield lambda url: f"http://localhost:{server.server_port}/?{quote(url)}"


def test_app_works_in_growing_cross_site_iframe_without_storage(open_page, app_url, build_embedding_url):
    page = open_page(build_embedding_url(app_url), before_load=lambda tab: tab.add_init_script(DENY_STORAGE_SCRIPT))
    frame = page.locator("iframe").element_handle().content_frame()
    open_example(frame, "CT study")
    wait_for_view(frame, "chain")
    content_height = frame.locator("#workspace").bounding_box()["height"]
    page.locator("iframe").evaluate("iframe => iframe.style.height = '5000px'")
    wait_until(frame, lambda: frame.evaluate("innerHeight") == 5000)
    assert frame.locator("#workspace").bounding_box()["height"] == content_height
    expect(frame.locator("#planes")).to_be_in_viewport(ratio=1)
    frame.get_by_alt_text("3. Level set").click()
    expect(frame.locator(".stage-details")).to_be_visible()
    assert frame.get_by_test_id("detailed-image").bounding_box()["y"] < page.viewport_size["height"] - 200
    go_to_slice(frame, 15)
    edit_mask(frame)
    assert DownloadedResults(frame).record["edited_slices"] == [14]
    with frame.expect_navigation():
        frame.evaluate("location.reload()")
    expect(frame.locator("#edited button")).to_have_text(["15"])
    expect_slice(frame, 15)


def test_demo_works_when_mounted(open_page, scans):
    with run_app([sys.executable, "-m", "tests.support.mounted_app"], cwd=ROOT) as app:
        page = open_page(f"{app.url}/mounted")
        check_main_path(page, scans)
        assert not any("run-history" in key for key in page.evaluate("Object.keys(localStorage)"))


def test_gradio_command_serves_demo_with_server_side_rendering(open_page, scans):
    command = [Path(sys.executable).with_name("gradio"), "app.py", "--"]
    with run_app(command, cwd=ROOT, GRADIO_SSR_MODE="true") as app:
        page = open_page(app.url)
        # These are the scripts of the page that Node.js renders.
        assert "_app/immutable" in page.content()
        check_main_path(page, scans)
        page.reload()
        expect(page.locator("#edited")).to_be_visible()
        page.close()


@dataclass
class MockClockApp:
    url: str
    temporary_directory: Path
    offset_file: Path

    def list_stored_files(self):
        """List the files other than the app's scripts. The top level has only the lock file."""
        # os.walk skips directories that the server deletes meanwhile.
        names = [name for _, _, names in list(os.walk(self.temporary_directory))[1:] for name in names]
        return [name for name in names if not name.endswith(".js")]

    def advance_clock(self, seconds):
        new_file = self.offset_file.with_suffix(".new")
        new_file.write_text(str(int(self.offset_file.read_text()) + seconds))
        new_file.replace(self.offset_file)


@pytest.fixture(scope="module")
def mock_clock_app(tmp_path_factory):
    """It has a login, and is behind a proxy at a sub-path."""
    temporary_directory, offset_file = tmp_path_factory.mktemp("tmp"), tmp_path_factory.mktemp("clock") / "offset"
    offset_file.write_text("0")
    with (
        run_app(
            [sys.executable, "-m", "tests.support.mock_clock_app"],
            cwd=ROOT,
            CLOCK_OFFSET_FILE=str(offset_file),
            COVIDAPP_EXAMPLES="",
            GRADIO_ROOT_PATH="/tools/covidapp",
            TMPDIR=str(temporary_directory),
            XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")),
        ) as app,
        closing(Proxy(urlsplit(app.url).port, prefix="/tools/covidapp")) as proxy,
    ):
        yield MockClockApp(proxy.url, temporary_directory, offset_file)


def test_login_from_iframe_and_logout_at_sub_path_delete_all_tabs(
    open_page, mock_clock_app, build_embedding_url, scans
):
    embedding_page = open_page(build_embedding_url(mock_clock_app.url), locale="en-GB")
    with embedding_page.context.expect_page() as page_info:
        embedding_page.frame_locator("iframe").get_by_role("link", name="open the app in its own tab").click()
    first_tab = log_in(page_info.value)
    check_main_path(first_tab, scans)
    second_tab = open_page(mock_clock_app.url, context=first_tab.context)
    upload_files(second_tab, scans / "examples/cxr-covid.png")
    wait_for_view(second_tab, "chain")
    assert "cxr-covid.png" in mock_clock_app.list_stored_files()
    first_tab.get_by_role("button", name="Log out").click()
    expect(first_tab.get_by_label("password")).to_be_visible()
    assert first_tab.url == mock_clock_app.url
    assert mock_clock_app.list_stored_files() == []
    wait_for_connection(log_in(first_tab))
    second_tab.reload()
    expect(second_tab.locator("body")).to_have_attribute("data-phase", "empty")


def test_uploads_expire_with_notice_after_idle_timeout_or_closing(open_page, mock_clock_app, scans):
    active_page = log_in(open_page(mock_clock_app.url, before_load=lambda tab: tab.clock.install(), locale="en-GB"))
    wait_for_connection(active_page)
    active_page.locator("#examples b").first.click()
    expect(active_page.get_by_role("alert")).to_contain_text("cannot be reached")
    idle_page = open_page(mock_clock_app.url, context=active_page.context)
    for page, name in ((active_page, "cxr-covid.png"), (idle_page, "cxr-child-normal.jpeg")):
        upload_files(page, scans / "examples" / name)
        wait_for_view(page, "chain")
    mock_clock_app.advance_clock(IDLE_TIMEOUT_SECONDS - EXPIRY_WARNING_SECONDS)
    active_page.clock.fast_forward(POLL_INTERVAL_MS)
    button = active_page.get_by_role("button", name="Keep working")
    button.click()
    expect(button).to_be_hidden()
    mock_clock_app.advance_clock(EXPIRY_WARNING_SECONDS)
    wait_until(active_page, lambda: "cxr-child-normal.jpeg" not in mock_clock_app.list_stored_files())
    assert "cxr-covid.png" in mock_clock_app.list_stored_files()
    idle_page.clock.fast_forward(POLL_INTERVAL_MS)
    expect(idle_page.locator("#notices")).to_contain_text("without any action")
    expect(idle_page.locator(".answer")).to_be_hidden()

    active_page.goto("about:blank")

    def is_deleted_after_grace_period():
        mock_clock_app.advance_clock(GRACE_PERIOD_SECONDS // 10)
        return not mock_clock_app.list_stored_files()

    # In this time the clock cannot reach the idle timeout.
    wait_until(active_page, is_deleted_after_grace_period, timeout_seconds=60)
    active_page.go_back()
    expect(active_page.locator("#notices")).to_contain_text("since the page was closed")
