"""Uploads, the case table, options, and what a session keeps across them."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pydicom
import pytest
import skimage.data
from gradio_client import Client, handle_file
from PIL import Image
from playwright.sync_api import expect

import covidapp
from covidapp.ui.server.limits import MAX_UPLOAD_BYTES
from tests.support.browser import (
    DownloadedResults,
    choose_from_menu,
    drop_files,
    edit_mask,
    expect_slice,
    get_column,
    go_to_slice,
    list_central_slice_files,
    open_case,
    open_example,
    open_tab,
    set_option,
    upload_directory,
    upload_files,
)

pytestmark = pytest.mark.browser


@pytest.fixture
def two_series_directory(scans, tmp_path):
    (directory := tmp_path / "two-series").mkdir()
    for file in list_central_slice_files(scans / "studies/ct-normal"):
        dataset = pydicom.dcmread(file)
        for number in (2, 3):
            dataset.update({"SeriesNumber": number, "SeriesInstanceUID": f"1.2.3.{number}"})
            dataset.SOPInstanceUID = pydicom.uid.generate_uid()
            dataset.save_as(directory / f"{number}-{file.name}")
    return directory


def test_edits_and_selection_persist_across_options_series_and_reload(page, scans, two_series_directory):
    drop_files(page, scans / "examples/cxr-covid.png", two_series_directory)
    open_case(page, "two-series")
    expect(page.locator(".answer")).to_contain_text("two-series")
    default_series = page.input_value("#series input")[:8]
    other_series = "Series 2" if default_series == "Series 3" else "Series 3"
    choose_from_menu(page, "series", other_series)
    expect(page.locator(".answer")).to_contain_text(f"This is {other_series.lower()}")
    go_to_slice(page, 3)
    edit_mask(page)
    tiles_text = page.locator(".tiles").inner_text()

    def assert_state_unchanged():
        expect(page.locator("#edited button")).to_have_text(["3"])
        expect(page.locator("#series input")).to_have_value(re.compile(other_series))
        expect(page.locator(".tiles")).to_have_text(tiles_text, use_inner_text=True)
        expect_slice(page, 3)

    page.select_option("#window", label="Bone")
    page.get_by_label("DICOM SEG").check()
    set_option(page, "classifier", "Light CNN")
    expect(page.locator(".methods")).to_contain_text("Light CNN")
    expect(page.locator("#probe")).to_contain_text("W 1800")
    expect(page.get_by_label("DICOM SEG")).to_be_checked()
    assert_state_unchanged()
    choose_from_menu(page, "series", default_series)
    expect(page.locator("#edits")).to_contain_text("are kept")
    choose_from_menu(page, "series", other_series)
    assert_state_unchanged()
    set_option(page, "segmenter", "Saliency level set")
    expect(page.locator("#confirmation")).to_contain_text("replaces the masks")
    expect(page.get_by_role("button", name="Go back")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#option-segmenter input")).to_have_value("U-Net")
    set_option(page, "segmenter", "Saliency level set")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".methods")).to_contain_text("Saliency level set")
    expect(page.locator("#edited")).to_have_count(0)
    set_option(page, "segmenter", "U-Net")
    assert_state_unchanged()
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.reload()
    assert dialog_types == ["beforeunload"]
    assert_state_unchanged()
    expect(page.locator("#undo")).to_be_enabled()


def test_upload_keeps_edits_until_they_are_downloaded_or_given_up(page, scans, tmp_path):
    open_example(page, "CT slice: clear lungs")
    edit_mask(page)
    with (tmp_path / "huge.zip").open("wb") as file:
        file.truncate(MAX_UPLOAD_BYTES + 1)
    upload_files(page, tmp_path / "huge.zip")
    expect(page.get_by_role("alert")).to_contain_text("at most 1.5 GiB")
    upload_files(page, scans / "examples/cxr-covid.png")
    page.get_by_role("button", name="Go back").click()
    assert DownloadedResults(page).rows[0]["edited"] == "yes"

    open_tab(page, "Evidence")
    drop_files(page, scans / "examples/cxr-covid.png")
    expect(page.locator(".answer")).to_contain_text("cxr-covid.png")
    expect(page.get_by_text("have replaced the previous upload")).to_be_visible()
    edit_mask(page)
    upload_files(page, scans / "examples/cxr-child-normal.jpeg")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".answer")).to_contain_text("cxr-child-normal.jpeg")
    assert [row["input"] for row in DownloadedResults(page).rows] == ["cxr-child-normal.jpeg"]
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#notices")).to_contain_text("were deleted")
    expect(page.locator(".answer")).to_be_hidden()


def test_cancel_keeps_results_and_only_latest_request_is_shown(page, scans, pause_decoders):
    upload_files(page, scans / "examples/cxr-covid.png")
    expect(page.locator(".answer")).to_be_visible()
    with pause_decoders():
        set_option(page, "segmenter", "Saliency level set")
        expect(page.locator("#working")).to_contain_text("Analysing")
        page.get_by_role("button", name="Cancel").press("Enter")
        expect(page.locator("#notices")).to_contain_text("Cancelled")
    expect(page.locator(".answer")).to_be_visible()
    expect(page.locator("#option-segmenter input")).to_have_value("U-Net")
    expect(page.locator("#planes")).to_be_focused()

    with pause_decoders():
        set_option(page, "lungs", "Watershed")
        expect(page.locator("#working")).to_be_visible()
        set_option(page, "segmenter", "Two-path CNN (CT only)")
    expect(page.get_by_role("alert")).to_contain_text(
        "Two-path CNN does not work on X-ray. Under Options, set Lesions to U-Net or Saliency level set."
    )
    expect(page.locator(".answer")).to_be_hidden()


@pytest.mark.parametrize("upload_method", [drop_files, upload_directory])
def test_directory_upload_matches_cli_cases(page, scans, tmp_path, upload_method):
    cohort_directory = tmp_path / "cohort"
    for name, source in (("1", "cxr-child-normal.jpeg"), ("2", "cxr-child-viral.jpeg")):
        (cohort_directory / name).mkdir(parents=True)
        shutil.copy(scans / "examples" / source, cohort_directory / name / "chest.jpg")
    (study_directory := cohort_directory / "Ärztin <b>ct").mkdir()
    for file in list_central_slice_files(scans / "studies/ct-pneumonia"):
        shutil.copy(file, study_directory)
    (cohort_directory / "notes.txt").write_text("hello")
    upload_method(page, cohort_directory)
    cases = list(covidapp.find_cases(cohort_directory))
    names = [case.input.relative_to(tmp_path).as_posix() for case in cases]
    expect(get_column(page, 2)).to_have_text(names)
    expect(page.get_by_text("1 file passed over")).to_be_in_viewport()
    page.get_by_label("DICOM SEG").check()
    results = DownloadedResults(page)
    assert [(row["input"], int(row["slices"])) for row in results.rows] == [
        (name, len(case.files)) for name, case in zip(names, cases, strict=True)
    ]
    index = names.index("cohort/2/chest.jpg")
    assert float(results.rows[index]["involvement_pct"]) == pytest.approx(
        covidapp.analyze(cohort_directory / "2").involvement_pct, abs=1e-3
    )
    assert b"cohort/notes.txt" in results.files["passed-over.csv"]
    expect(page.locator("#notices")).to_contain_text("UIDs are missing or invalid")


def test_case_table_shows_rows_sorts_and_sets_modality_of_one_case(page, scans, tmp_path):
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    for number in range(4):
        (tmp_path / f"empty-{number}.png").touch()
    upload_files(page, *tmp_path.iterdir(), *scans.glob("examples/ct-covid*"))
    expect(page.locator("#totals")).to_contain_text("7 cases")
    expect(get_column(page, 2).nth(6)).to_be_in_viewport(ratio=1)
    expect(get_column(page, 9).last).to_contain_text("The file is empty")
    expect(page.locator("#cases [role=gridcell] img")).to_have_count(2)

    open_case(page, "cat.png")
    expect(page.get_by_role("alert")).to_contain_text("does not look like")
    expect(page.locator(".answer")).to_be_hidden()
    expect(page.locator("#download")).to_be_visible()
    page.get_by_role("button", name="Read as X-ray").click()
    expect(page.get_by_role("button", name="Read as X-ray")).to_be_hidden()
    open_case(page, "ct-covid-1.dcm")
    expect(page.locator(".answer h2 small")).to_have_text("CT")
    set_option(page, "modality", "X-ray")
    expect(page.locator(".answer")).to_contain_text("X-ray, set by you")
    rows = {row["input"]: row for row in DownloadedResults(page).rows}
    assert "check_overridden" in rows["ct-covid-1.dcm"]["flags"]
    assert rows["ct-covid-2-severe.dcm"]["modality"] == "ct"

    page.get_by_role("columnheader", name="Involved").hover()
    page.get_by_role("columnheader", name="Involved").get_by_role("button").click()
    page.get_by_role("menuitem", name="Sort descending").click()
    expect(get_column(page, 2).first).not_to_have_text("cat.png")
    open_case(page, "severe")
    expect(page.locator(".answer")).to_contain_text("severe")
    expect(page.locator("#option-modality input")).to_have_value("Detect")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_duplicated_tab_has_own_session(page, open_page, app_url):
    open_example(page, "CT slice: clear lungs")
    storage = page.evaluate("JSON.stringify(sessionStorage)")
    duplicate = open_page(
        app_url, before_load=lambda tab: tab.add_init_script(f"Object.assign(sessionStorage, {storage})")
    )
    expect(duplicate.locator("#notices")).to_contain_text("This tab starts empty")
    open_example(duplicate, "X-ray: nearly clear")
    assert DownloadedResults(page).rows[0]["modality"] == "ct"


def test_api_calls_do_not_affect_session(page, app_url, tmp_path):
    open_example(page, "CT slice: clear lungs")
    edit_mask(page)
    (tmp_path / "empty.png").touch()

    def call_api(call_count):
        # One client per thread: a shared client can close its event stream early, which cancels concurrent calls.
        with closing(Client(app_url, verbose=False, analytics_enabled=False, download_files=tmp_path)) as client:
            responses = [
                client.predict([handle_file(tmp_path / "empty.png")], api_name="/analyze") for _ in range(call_count)
            ]
        return {rows[0]["case"] for rows, _ in responses}

    with ThreadPoolExecutor(6) as pool:
        assert len(set().union(*pool.map(call_api, [4] * 6))) == 24
    assert DownloadedResults(page).record["edited_slices"] == [0]
