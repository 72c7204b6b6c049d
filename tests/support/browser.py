"""User actions on the web page, for Playwright tests. `page` may also be the frame of an embedded app."""

import csv
import io
import json
import time
import zipfile

import pydicom
from playwright.sync_api import expect

MAIN_CANVAS_SELECTOR = ".plane.large canvas"
STROKE_IN_LUNG = {"start": (0.33, 0.5), "end": (0.33, 0.62)}


def get_top_page(page):
    return getattr(page, "page", page)


def wait_until(page, condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)


def wait_for_connection(page):
    page.wait_for_selector("body[data-phase] #uploader [data-ready]", state="attached")


def upload_files(page, *files):
    wait_for_connection(page)
    page.set_input_files("#scan-files", files)


def upload_directory(page, directory):
    wait_for_connection(page)
    page.set_input_files("#scan-directory", directory)


def drop_files(page, *paths):
    wait_for_connection(page)
    session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 300, "y": 100, "data": drag_data})


def open_example(page, title):
    wait_for_connection(page)
    if not page.locator("#examples b").first.is_visible():
        page.click("#examples > button")
    page.locator("#examples").get_by_role("button", name=title).click()
    expect(page.locator(".answer .name")).to_contain_text(title)


def log_in(page):
    page.get_by_label("username").fill("me")
    page.get_by_label("password").fill("secret")
    page.get_by_role("button", name="Login").click()
    return page


def choose_from_menu(page, menu_id, label):
    page.click(f"#{menu_id} input")
    page.get_by_role("option", name=label).click()


def open_options(page):
    wait_for_connection(page)
    if not page.locator("#option-modality").is_visible():
        page.click("#options > button")


def set_option(page, name, label):
    open_options(page)
    choose_from_menu(page, f"option-{name}", label)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def wait_for_view(page, container_id):
    """Wait until the lazy view in the container is up to date, and return the container."""
    expect(page.locator(f"#{container_id} .view-status")).to_have_attribute("data-state", "current")
    return page.locator(f"#{container_id}")


def get_column(page, index):
    """Return the locator of the case table's rendered cells in column `index`."""
    return page.locator(f"#cases [role=gridcell][data-col='{index}']")


def open_case(page, name):
    page.locator("#cases [role=gridcell]", has_text=name).click()


def expect_slice(page, number):
    expect(page.locator(".plane[data-plane=axial] .title")).to_contain_text(f"Slice {number} of ")


def go_to_slice(page, number):
    page.fill("#slice", str(number))
    page.locator("#planes").focus()
    expect_slice(page, number)


def to_page_coordinates(page, x, y):
    """Convert (x, y), as fractions of a square scan's width and height, to page coordinates."""
    expect(page.locator(MAIN_CANVAS_SELECTOR)).to_have_attribute("aria-busy", "false")
    page.locator(MAIN_CANVAS_SELECTOR).scroll_into_view_if_needed()
    box = page.locator(MAIN_CANVAS_SELECTOR).bounding_box()
    side = min(box["width"], box["height"])
    return box["x"] + box["width"] / 2 + (x - 0.5) * side, box["y"] + box["height"] / 2 + (y - 0.5) * side


def drag_mouse(page, start=(0.3, 0.42), end=(0.3, 0.6), **button_options):
    start, end, mouse = to_page_coordinates(page, *start), to_page_coordinates(page, *end), get_top_page(page).mouse
    mouse.move(*start)
    mouse.down(**button_options)
    mouse.move(*end, steps=2)
    mouse.up(**button_options)


def paint_stroke(page, brush="Consolidation", **endpoints):
    page.locator("#tools").get_by_role("button", name=brush, exact=True).click()
    drag_mouse(page, **endpoints)


def edit_mask(page):
    page.locator("[data-tool^='lesions:']").first.click()
    drag_mouse(page, **STROKE_IN_LUNG)
    expect(page.locator("#edited")).to_be_visible()


def capture_canvas(page):
    """Return the main canvas as a data URL, once it is drawn."""
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator(MAIN_CANVAS_SELECTOR)).to_have_attribute("aria-busy", "false")
    return page.locator(MAIN_CANVAS_SELECTOR).evaluate("canvas => canvas.toDataURL()")


class DownloadedResults:
    def __init__(self, page):
        with get_top_page(page).expect_download() as download_info:
            page.click("#download")
        with zipfile.ZipFile(download_info.value.path()) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.rows = list(csv.DictReader(io.StringIO(self.files["results.csv"].decode("utf-8-sig"))))

    def read_file(self, name, row=0):
        return self.files[f"{self.rows[row]['case']}/{name}"]

    @property
    def record(self):
        return json.loads(self.read_file("result.json"))


def list_central_slice_files(study_directory):
    """Return the files of six consecutive slices through the lungs, which are analyzed faster than the study."""
    files = sorted(
        study_directory.iterdir(),
        key=lambda file: pydicom.dcmread(file, stop_before_pixels=True).ImagePositionPatient[2],
    )
    return files[len(files) // 2 - 3 :][:6]
