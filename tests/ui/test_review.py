import csv
import shutil
import sys
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from covidapp.cli import main
from tests.support.app import run_app
from tests.support.browser import edit_mask, get_column, open_case


def read_decisions(directory):
    with (directory / "results.csv").open(encoding="utf-8-sig") as file:
        return {row["input"].rpartition("/")[2]: row["review_status"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("arguments", [["--share"], ["--host", "0.0.0.0"]])
def test_review_requires_login_beyond_loopback(tmp_path, capsys, arguments):
    assert main(["review", str(tmp_path), *arguments]) == 2
    assert "--auth" in capsys.readouterr().err


def test_review_rejects_directory_without_results(tmp_path, capsys):
    assert main(["review", str(tmp_path)]) == 2
    assert "has no results.csv" in capsys.readouterr().err


@pytest.mark.browser
def test_review_keys_store_each_decision_and_open_next_case(open_page, scans, tmp_path):
    (tmp_path / "scans").mkdir()
    for name, source in (
        ("a.dcm", "ct-clear-lung-slice-cancer-patient.dcm"),
        ("b.png", "cxr-covid.png"),
        ("c.png", "cxr-covid-01.png"),
    ):
        shutil.copy(scans / "examples" / source, tmp_path / "scans" / name)
    directory = tmp_path / "out"
    assert main(["analyze", str(tmp_path / "scans"), "--out", str(directory), "--jobs", "1"]) == 0
    (tmp_path / "scans/c.png").unlink()
    with run_app([sys.executable, "-m", "covidapp", "review", directory, "--reviewer", "Reader 1"]) as app:
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(urllib.request.Request(app.url, headers={"Host": "other-site.invalid"}))
        page = open_page(app.url)
        expect(page.locator("#review-position")).to_contain_text("Case 1 of 3: no decision 3 to decide")
        page.click("#case-list > button")
        open_case(page, "a.dcm")
        expect(page.locator(".answer")).to_contain_text("a.dcm")
        edit_mask(page)
        expect(page.locator("#review-position")).to_contain_text("not saved yet")
        page.keyboard.press("y")
        expect(page.locator("#review-position")).to_contain_text("no decision 2 to decide")
        assert read_decisions(directory) == {"a.dcm": "corrected", "b.png": "", "c.png": ""}

        open_case(page, "c.png")
        expect(page.get_by_role("alert")).to_contain_text("The scan is not at the path")
        page.keyboard.press("x")
        expect(page.locator(".answer")).to_contain_text("b.png")
        page.keyboard.press("y")
        expect(page.locator("#notices")).to_contain_text("Every case has a decision")
        assert read_decisions(directory) == {"a.dcm": "corrected", "b.png": "accepted", "c.png": "excluded"}
        expect(get_column(page, 3)).to_have_text(["Reader 1"] * 3)
        page.keyboard.press("n")
        expect(page.locator("#review-position")).not_to_contain_text("accepted")

        new_page = open_page(app.url)
        new_page.click("#case-list > button")
        open_case(new_page, "a.dcm")
        expect(new_page.locator("#edited button")).to_have_text(["1"])
        new_page.click("#restore")
        expect(new_page.locator("#review-position")).to_contain_text("not saved yet")
        new_page.keyboard.press("y")
        expect(new_page.locator("#review-position")).to_contain_text("accepted by Reader 1")
        for tab in (page, new_page):
            tab.close()
