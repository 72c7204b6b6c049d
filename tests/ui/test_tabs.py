"""The first screen and the tabs."""

import re
import shutil

import pydicom
import pytest
from PIL import Image
from playwright.sync_api import expect

from covidapp.readers.mask import ASSUMED_ORIENTATION_MESSAGE
from tests.support.browser import (
    DownloadedResults,
    choose_from_menu,
    expect_slice,
    list_central_slice_files,
    open_example,
    open_options,
    open_tab,
    paint_stroke,
    upload_files,
    wait_for_view,
    wait_until,
)

pytestmark = pytest.mark.browser

# Lists the visible texts whose contrast ratio with their background is below WCAG's 4.5.
FIND_LOW_CONTRAST_SCRIPT = """() => {
  const parseChannels = color => color.match(/[\\d.]+/g).map(Number);
  const computeLuminance = color => parseChannels(color).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const getBackground = element => { const color = getComputedStyle(element).backgroundColor;
    return (parseChannels(color)[3] ?? 1) > 0.5
      ? color : element.parentElement ? getBackground(element.parentElement) : "rgb(255,255,255)"; };
  return [...document.querySelectorAll("body *")]
    .filter(element => element.checkVisibility() && !element.disabled)
    .filter(element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
    .filter(element => {
      const ratio = computeLuminance(getComputedStyle(element).color) / computeLuminance(getBackground(element));
      return Math.max(ratio, 1 / ratio) < 4.5; })
    .map(element => element.textContent.slice(0, 40));
}"""


def read_image(page, locator):
    return page.request.get(locator.get_attribute("src")).body()


def test_first_screen_shows_answer_viewer_and_chain(page, example_study):
    expect(page.locator("#privacy")).to_contain_text(re.compile("For research only.*It is deleted", re.DOTALL))
    expect(page.locator("#privacy")).to_be_in_viewport()
    expect(page.locator("#examples b").first).to_contain_text("CT study")
    open_example(page, "CT study")
    expect(page.locator(".answer")).to_have_attribute("data-verdict", example_study.verdict)
    expect(page.locator(".answer")).to_contain_text("Known diagnosis: COVID-19")
    expect(page.locator(".tiles")).to_contain_text(f"{example_study.lesion_ml:,.0f} mL")
    expect(page.locator("#announcement")).to_contain_text(example_study.wording)
    expect_slice(page, example_study.most_affected_slice + 1)
    stages = wait_for_view(page, "chain").get_by_role("img")
    assert [stage.get_attribute("alt").partition(":")[0] for stage in stages.all()] == [
        "Input",
        "1. Watershed lungs",
        "2. Classifier",
        "3. Level set",
        "4. Two-path CNN",
        "Result",
    ]
    for locator in (page.locator(".answer"), page.locator("#planes"), *stages.all()):
        expect(locator).to_be_in_viewport(ratio=1)
    expect(page.locator("#findings")).to_contain_text("CT-0 to CT-4")
    assert DownloadedResults(page).record["lesion_ml"] == pytest.approx(example_study.lesion_ml, abs=1e-3)
    assert "CANARY" not in page.content()
    open_tab(page, "3D")
    expect(page.locator("#surface .annotation-text")).to_have_text(["Head", "R", "L"])


def test_opened_stage_has_explanation_and_level_set_plays(page):
    open_example(page, "CT slice: consolidation")
    open_tab(page, "Stages")
    gallery, details = wait_for_view(page, "tab-stages").locator("#stages-2"), page.locator(".stage-details")
    names = [image.get_attribute("alt") for image in gallery.get_by_role("img").all()]
    gallery.get_by_role("button").first.press("Enter")
    for name in names:
        expect(details.locator("h3")).to_have_text(name)
        explanation, legend, citation = details.locator("p").all_inner_texts()
        assert explanation.endswith(".")
        assert legend
        assert "“" in citation
        page.keyboard.press("ArrowRight")
    assert gallery.get_by_test_id("detailed-image").bounding_box()["height"] > 500
    page.keyboard.press("Escape")
    expect(details).to_have_count(0)
    gallery.get_by_alt_text("Contour, step 0").click()
    details.get_by_role("button", name="Play").click()
    expect(details.locator("output")).to_have_text(re.compile("Step [1-9]"))
    wait_until(page, lambda: details.locator("img").evaluate("image => image.naturalHeight > 3 * image.naturalWidth"))


def test_stage_settings_change_result_and_reset(page):
    open_example(page, "CT slice: consolidation")
    open_tab(page, "Stages")
    wait_for_view(page, "tab-stages")
    # As a keyboard user: the sliders then keep their keys.
    page.keyboard.press("Tab")
    for name, key, result_name in (
        ("lung", "Home", "Contours"),
        ("background", "Home", "Contours"),
        ("intensity", "Home", "Mask"),
        ("saliency", "End", "Mask"),
        ("length", "End", "Mask"),
        ("clusters", "Home", "Mask"),
    ):
        row, slider = (
            page.locator(".method", has=page.locator(f"#setting-{name}")),
            page.locator(f"#setting-{name} [type=range]"),
        )
        result = row.get_by_alt_text(result_name, exact=True)
        initial_value, initial_image, source = (
            slider.input_value(),
            read_image(page, result),
            result.get_attribute("src"),
        )
        slider.press(key)
        expect(result).not_to_have_attribute("src", source)
        assert read_image(page, result) != initial_image, name
        expect(slider).to_be_focused()
        source = result.get_attribute("src")
        row.get_by_role("button", name="Reset", exact=True).press("Enter")
        expect(result).not_to_have_attribute("src", source)
        assert read_image(page, result) == initial_image, name
        expect(slider).to_have_value(initial_value)

    box = slider.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + box["height"] / 2)
    source = result.get_attribute("src")
    page.mouse.down()
    expect(result).not_to_have_attribute("src", source)
    page.mouse.move(box["x"] + box["width"], box["y"] + box["height"] / 2)
    page.mouse.up()
    expect(slider).to_have_value("9")

    open_example(page, "X-ray at the bedside")
    expect(page.locator(".method:visible")).to_have_count(2)


def test_compare_tab_matches_answer(page):
    for title in ("X-ray: nearly clear", "Child's X-ray: haze"):
        open_example(page, title)
        open_tab(page, "Compare methods")
        default_card = wait_for_view(page, "tab-compare").locator(".classifiers > div").first
        expect(default_card.locator(".bars")).to_have_text(page.locator(".answer .bars").text_content())
        assert (
            page.locator(".answer h2").inner_text().startswith(default_card.locator("h4").inner_text().split(": ")[1])
        )
        expect(page.locator("#compare-heatmap")).to_contain_text("Evidence for “")


def test_reference_mask_is_scored_apart_from_corrections_and_can_be_removed(page, scans, covid_slice, tmp_path):
    Image.fromarray(covid_slice.lesions[0]).save(tmp_path / "mask.png")
    upload_files(page, scans / "ct-slices/covid-patient1-date2.dcm")
    paint_stroke(page, "Erase lesion", start=(0.2, 0.55), end=(0.8, 0.55))
    open_tab(page, "Reference mask")
    for path in (scans / "examples/sources.csv", tmp_path / "mask.png"):
        with page.expect_file_chooser() as chooser_info:
            page.get_by_role("button", name="Choose a lesion mask").click()
        chooser_info.value.set_files(path)
        expect(page.locator("#tab-reference")).to_contain_text(
            "A mask must be" if path.suffix == ".csv" else "mask.png"
        )
    expect(page.locator("#scores tbody tr").first).to_contain_text("U-Net1.0001.000")
    expect(page.locator("#scores tbody tr").last).to_contain_text("Your correction1.0000.")
    expect(page.locator("#reference-errors img")).to_have_count(4)
    page.get_by_role("button", name="Remove the mask").click()
    expect(page.locator("#scores")).to_be_hidden()
    expect(page.locator("#tab-reference")).to_contain_text("Choose or drop a lesion mask")


def test_stalled_reference_mask_does_not_block_other_visitors(page, open_page, app_url, pause_decoders, tmp_path):
    Image.new("L", (512, 512)).save(tmp_path / "mask.png")
    other_page = open_page(app_url)
    for visitor in (page, other_page):
        open_example(visitor, "CT slice: consolidation")
    open_tab(page, "Reference mask")
    wait_for_view(page, "tab-reference")
    with pause_decoders():
        page.set_input_files("#reference-file", tmp_path / "mask.png")
        expect(page.locator("#tab-reference .view-status")).to_have_attribute("data-state", "stale")
        open_tab(other_page, "Compare methods")
        expect(wait_for_view(other_page, "tab-compare").locator("#compare-masks img")).to_have_count(3)
        expect(page.locator("#tab-reference .view-status")).to_have_attribute("data-state", "stale")
    expect(page.locator("#scores")).to_contain_text("Against mask.png")


def test_reload_restores_selected_tab(page):
    open_example(page, "CT slice: consolidation")
    open_tab(page, "Compare methods")
    wait_for_view(page, "tab-compare")
    page.reload()
    expect(page.get_by_role("tab", name="Compare methods")).to_have_attribute("aria-selected", "true")
    expect(wait_for_view(page, "tab-compare").locator("#compare-masks img").first).to_be_visible()


def test_reference_mask_without_orientation_has_a_note(page, scans, tmp_path):
    files = list_central_slice_files(scans / "studies/ct-pneumonia")
    first, *others = [Image.new("L", (512, 512)) for _ in files]
    first.save(tmp_path / "mask.tif", save_all=True, append_images=others)
    upload_files(page, *files)
    open_tab(page, "Reference mask")
    with page.expect_file_chooser() as chooser_info:
        page.get_by_role("button", name="Choose a lesion mask").click()
    chooser_info.value.set_files(tmp_path / "mask.tif")
    expect(page.locator("#scores")).to_contain_text(ASSUMED_ORIENTATION_MESSAGE)


def test_follow_up_pairs_same_patient_orders_by_date_and_is_downloaded(page, scans, tmp_path):
    for name, source in (("a-after", "1-date2"), ("b-other", "2-date1"), ("c-before", "1-date1")):
        shutil.copy(scans / f"ct-slices/covid-patient{source}.dcm", tmp_path / f"{name}.dcm")
    dates = [
        pydicom.valuerep.DA(pydicom.dcmread(tmp_path / f"{name}.dcm").StudyDate) for name in ("c-before", "a-after")
    ]
    upload_files(page, *sorted(tmp_path.iterdir()))
    open_tab(page, "Two dates")
    tab = wait_for_view(page, "tab-dates")
    expect(tab.locator("h3")).to_have_text(f"{(dates[1] - dates[0]).days} days apart")
    expect(tab.locator("#date-images button")).to_have_text(["Earlier: c-before.dcm", "Later: a-after.dcm"])
    expect(tab.locator("tbody tr").first).to_contain_text(re.compile(r"\+\d\d\.\d"))
    expect(tab).not_to_contain_text("different patients")
    assert b"involvement_pct" in DownloadedResults(page).files["change/change.csv"]
    choose_from_menu(page, "date-1", "b-other.dcm")
    expect(tab).to_contain_text("different patients")
    choose_from_menu(page, "date-0", "c-before.dcm")
    expect(tab.locator("#date-images")).to_contain_text("c-before.dcm")
    assert [page.input_value(f"#date-{index} input") for index in range(2)] == ["c-before.dcm", "b-other.dcm"]
    assert not re.search("CANARY|" + dates[0].strftime("%Y-?%m-?%d"), page.locator("#workspace").inner_text())

    upload_files(page, scans / "examples/cxr-covid.png", scans / "examples/cxr-covid-01.png")
    expect(tab).to_contain_text("Which is the earlier?")
    expect(tab.locator("table")).to_have_count(0)
    tab.get_by_role("radio", name="cxr-covid-01.png").check()
    expect(tab.locator("tbody tr").first).to_contain_text(re.compile(r"-\d+\.\d"))


def list_low_contrast_texts(page):
    """Check both themes. Gradio selects the dark one with a class of the body."""
    texts = []
    for is_dark in (True, False):
        page.evaluate("isDark => document.body.classList.toggle('dark', isDark)", is_dark)
        texts += page.evaluate(FIND_LOW_CONTRAST_SCRIPT)
    return texts


def test_all_text_has_enough_contrast(page, scans):
    page.add_style_tag(content="* { transition: none !important; }")
    open_options(page)
    assert list_low_contrast_texts(page) == []
    upload_files(page, *scans.glob("examples/ct-covid*"))
    open_tab(page, "Stages")
    wait_for_view(page, "tab-stages")
    assert list_low_contrast_texts(page) == []
    open_tab(page, "Evidence")
    expect(page.locator("#evidence h2").first).to_have_text("What to trust")
    page.get_by_role("button", name="Confusion matrices").click()
    expect(page.locator("#evidence .xtitle").first).to_have_text("Most probable class")
    assert [text for text in list_low_contrast_texts(page) if not text.isdecimal()] == []
