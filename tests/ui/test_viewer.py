import gzip
import re

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    MAIN_CANVAS_SELECTOR,
    STROKE_IN_LUNG,
    DownloadedResults,
    capture_canvas,
    drag_mouse,
    drop_files,
    edit_mask,
    expect_slice,
    get_column,
    go_to_slice,
    open_example,
    open_options,
    open_tab,
    paint_stroke,
    set_option,
    to_page_coordinates,
    wait_for_view,
)

pytestmark = pytest.mark.browser


def test_viewer_navigates_without_requests(study_page, example_study):
    expect(study_page.locator(".plane[data-plane=coronal] canvas")).to_have_attribute("aria-busy", "false")
    go_to_slice(study_page, 15)
    study_page.route("**/gradio_api/**", lambda route: None)
    study_page.mouse.move(*to_page_coordinates(study_page, 150.5 / 512, 260.5 / 512))
    study_page.mouse.wheel(0, 100)
    expect_slice(study_page, 16)
    expect(study_page.locator("#probe")).to_contain_text(" HU")
    value = int(study_page.locator("#probe").inner_text().split(" HU")[0])
    assert value in example_study.scan.pixels[15, 259:262, 149:152]
    for key, number in (("ArrowDown", 17), ("PageUp", 7), ("End", 34), ("ArrowRight", 34), ("Home", 1)):
        study_page.keyboard.press(key)
        expect_slice(study_page, number)
    for text, number in (("", None), ("-", None), ("999", 34), ("0", 1), ("14.6", 15)):
        study_page.locator("#slice").clear()
        study_page.locator("#slice").press_sequentially(text)
        if number:
            expect_slice(study_page, number)
    study_page.locator("#planes").focus()
    initial_canvas = capture_canvas(study_page)
    for change_key, revert_key in (("o", "o"), ("+", "0")):
        study_page.keyboard.press(change_key)
        assert capture_canvas(study_page) != initial_canvas
        study_page.keyboard.press(revert_key)
        assert capture_canvas(study_page) == initial_canvas
    drag_mouse(study_page, button="middle")
    assert capture_canvas(study_page) != initial_canvas
    study_page.select_option("#window", label="Soft tissue")
    expect(study_page.locator("#probe")).to_contain_text("L 40 W 400")
    drag_mouse(study_page, button="right")
    expect(study_page.locator("#probe")).to_contain_text(re.compile(r"L 1\d\d W 400"))
    study_page.unroute_all(behavior="ignoreErrors")


def test_click_on_view_profile_lobe_or_lesion_moves_cursor(study_page, example_study):
    cursor, bar = study_page.locator("#profile-cursor"), study_page.locator("#profile rect").nth(9)
    expect(cursor).to_be_visible()
    bar.click()
    expect_slice(study_page, 10)
    assert 0 < cursor.bounding_box()["x"] - bar.bounding_box()["x"] < bar.bounding_box()["width"]
    study_page.locator("#lesions button").nth(1).press("Enter")
    expect_slice(study_page, example_study.measurements.largest_lesions[1].voxel[0] + 1)
    go_to_slice(study_page, 1)
    study_page.locator(".regions").get_by_role("button", name="Left lower lobe").click()
    expect(study_page.locator("#slice")).not_to_have_value("1")
    assert (example_study.masks["lobes"][int(study_page.input_value("#slice")) - 1] == 5).any()
    study_page.keyboard.press("c")
    expect(study_page.locator(MAIN_CANVAS_SELECTOR)).to_have_attribute("aria-label", "Coronal")
    study_page.mouse.click(*to_page_coordinates(study_page, 0.3, 0.51))
    expect_slice(study_page, 18)


def test_loading_slices_say_so_and_lobes_are_tinted_and_named(open_page, app_url):
    held_routes = []

    def hold_chunks(page):
        page.route("**/chunk.bin", lambda route: held_routes.append(route))
        page.add_init_script(
            "window.drawnTexts = new Set(); const { fillText } = CanvasRenderingContext2D.prototype;"
            "CanvasRenderingContext2D.prototype.fillText = function (...values) {"
            "drawnTexts.add(values[0]); fillText.apply(this, values); };"
        )

    page = open_page(app_url, before_load=hold_chunks)
    open_example(page, "CT study")
    expect(page.locator(".plane .loading:visible")).to_have_count(3)
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator(".plane .loading:visible")).to_have_count(0)
    go_to_slice(page, 13)
    page.get_by_text("Layers").click()
    for name in ("lungs", "lesions", "effusion"):
        page.locator(f"[data-layer={name}]").uncheck()
    capture_canvas(page)
    assert {"RUL", "LUL"} <= set(page.evaluate("[...drawnTexts]"))
    tinted_fraction = page.locator(MAIN_CANVAS_SELECTOR).evaluate(
        """canvas => { const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return 4 * data.filter((red, index) => index % 4 === 0 && red > data[index + 1] + 5).length / data.length; }"""
    )
    assert tinted_fraction > 0.05


def test_keys_reach_viewer_after_menu_or_slider_and_stroke_is_downloaded(study_page, example_study):
    go_to_slice(study_page, 12)
    study_page.get_by_role("button", name="Consolidation", exact=True).click()
    mouse_actions = (
        lambda: study_page.locator("#brush-size").click(position={"x": 20, "y": 8}),
        lambda: study_page.locator("#window").focus(),
        lambda: set_option(study_page, "classifier", "Default classifier"),
    )
    for number, use_control in enumerate(mouse_actions, 13):
        use_control()
        study_page.keyboard.press("ArrowRight")
        expect_slice(study_page, number)
    drag_mouse(study_page)
    expect(study_page.locator("#edited button")).to_have_text(["15"])
    expect(wait_for_view(study_page, "chain")).to_contain_text("Slice 15 of 34")
    for title, tab_id in (("Compare methods", "compare"), ("Stages", "stages")):
        open_tab(study_page, title)
        expect(wait_for_view(study_page, f"tab-{tab_id}")).to_contain_text("Slice 15 of 34")
    study_page.locator("#setting-clusters input[type=range]").click()
    study_page.keyboard.press("Control+z")
    expect(study_page.locator("#edited")).to_have_count(0)
    study_page.keyboard.press("Control+y")
    results = DownloadedResults(study_page)
    downloaded_image = nibabel.Nifti1Image.from_bytes(gzip.decompress(results.read_file("lesions.nii.gz")))
    lesions = example_study.scan.grid.to_canonical(np.asarray(downloaded_image.dataobj).T)
    indices, rows, columns = np.nonzero(lesions != example_study.lesions)
    assert set(indices) == {14}
    assert (rows.mean() / 512, columns.mean() / 512) == pytest.approx((0.51, 0.3), abs=0.03)


def test_undo_redo_and_restore_update_image_result_and_download(page):
    open_example(page, "CT slice: clear lungs")
    original_canvas = capture_canvas(page)
    edit_mask(page)
    expect(page.locator(".answer")).to_contain_text("Edited")
    edited_canvas = capture_canvas(page)
    assert edited_canvas != original_canvas
    assert DownloadedResults(page).record["involvement_pct"] > 1
    for perform_action, is_edited in (
        (lambda: page.keyboard.press("Control+z"), False),
        (lambda: page.click("#redo"), True),
        (lambda: page.click("#restore"), False),
        (lambda: page.click("#undo"), True),
    ):
        perform_action()
        expect(page.locator("#edited")).to_have_count(int(is_edited))
        assert capture_canvas(page) == (edited_canvas if is_edited else original_canvas)
        assert DownloadedResults(page).record["edited_slices"] == [0] * is_edited
    paint_stroke(page, "Erase lung", **STROKE_IN_LUNG)
    expect(page.locator(".tiles b").first).to_have_text("0.0%")


def test_lung_can_be_erased_and_repainted(page):
    open_example(page, "CT slice: consolidation")
    page.get_by_label("Brush").fill("80")
    get_viewer_top = "planes => planes.getBoundingClientRect().top + scrollY"
    initial_top = page.locator("#planes").evaluate(get_viewer_top)
    for x in np.arange(0.15, 0.9, 0.14):
        paint_stroke(page, "Erase lung", start=(x, 0.1), end=(x, 0.9))
    expect(page.locator(".tiles b").first).to_have_text("–")
    paint_stroke(page)
    expect(page.locator("#viewer-message")).to_contain_text("paint the lung first")
    assert page.locator("#planes").evaluate(get_viewer_top) == initial_top
    paint_stroke(page, "Right lung")
    expect(page.locator(".tiles b").first).to_have_text("0.0%")
    assert "one_lung" in DownloadedResults(page).rows[0]["flags"]


def test_touch_input_scrolls_zooms_and_paints(open_page, app_url):
    page = open_page(app_url, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    open_example(page, "CT study")
    go_to_slice(page, 10)
    session = page.context.new_cdp_session(page)

    def dispatch_touch(*paths):
        for event_type, point_index in (("touchStart", 0), ("touchMove", 1)):
            points = [
                {"x": path[point_index][0], "y": path[point_index][1], "id": touch_id}
                for touch_id, path in enumerate(paths)
            ]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    x, y = to_page_coordinates(page, 0.3, 0.5)
    dispatch_touch([(x, y), (x, y + 45)])
    expect_slice(page, 17)
    page.get_by_role("button", name="Consolidation").click()
    before, (x, y) = capture_canvas(page), to_page_coordinates(page, 0.3, 0.5)
    dispatch_touch([(x - 10, y), (x - 30, y)], [(x + 10, y), (x + 30, y)])
    assert capture_canvas(page) != before
    dispatch_touch([(x, y), (x, y + 30)])
    expect(page.locator("#edited button")).to_have_text(["17"])
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#edited")).to_have_count(0)
    wait_for_view(page, "chain")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_image_directories_are_stacks_and_feet_first_stack_is_shown_head_first(page, example_study, tmp_path):
    for name, indices in (("a", range(32, 0, -3)), ("b", range(10, 22, 2))):
        (tmp_path / name).mkdir()
        for number, index in enumerate(indices):
            image = Image.fromarray(example_study.scan.get_windowed_slice(index)[::2, ::2])
            image.save(tmp_path / name / f"{number}.png")
    open_options(page)
    page.get_by_label("Pictures are the slices").check()
    drop_files(page, tmp_path / "a", tmp_path / "b")
    expect(get_column(page, 2)).to_have_text(["a", "b"])
    expect(page.locator(".answer")).to_contain_text("11 slices")
    page.locator("#planes").press("c")
    page.mouse.click(*to_page_coordinates(page, 0.3, 0.3))
    expect(page.locator("#slice")).to_have_value(re.compile(r"^[789]$"))
    page.get_by_label("The slices are a sample").check()
    expect(page.locator(".answer")).to_contain_text("declared a sample of a study")
