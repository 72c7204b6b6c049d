"""The tutorial's workflow, from a directory of scans to its metrics."""

import csv
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from playwright.sync_api import expect

import covidapp
from covidapp.cli import main
from covidapp.export.cohort_page import write_cohort_page
from covidapp.export.results_directory import write_results
from covidapp.export.table import build_row
from covidapp.review.directory import ReviewDirectory
from tests.support.app import launch_chromium
from tests.support.results import create_box_mask, save_mask

pytestmark = pytest.mark.slow

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_printed_tables(capsys):
    return [list(csv.DictReader(io.StringIO(table))) for table in capsys.readouterr().out.split("\n\n")]


def review_cohort(directory):
    """Stand in for the reader: erase the first case's lesions, accept the second, and exclude the third."""
    review = ReviewDirectory(directory)
    first, second, third, _ = (row["case"] for row in read_csv_rows(directory / "results.csv"))
    analysis = review.open_case(first).current
    review.save_decision(first, "corrected", analysis=analysis.with_lesions(0, np.zeros_like(analysis.lesions[0])))
    review.save_decision(second, "accepted")
    review.save_decision(third, "excluded")


@pytest.fixture(scope="module")
def tutorial_directory(scans, tmp_path_factory):
    """The directory in which the tutorial's commands have run, on studies of one slice each."""
    directory = tmp_path_factory.mktemp("study")
    sources = {"p1-day1": "1-date2", "p1-day9": "1-date1", "p2": "2-date1", "p3": "3-date1"}
    for name, source in sources.items():
        (directory / "scans" / name).mkdir(parents=True)
        shutil.copy(scans / f"ct-slices/covid-patient{source}.dcm", directory / "scans" / name)
        save_mask(np.pad(create_box_mask(20), (300, 172)), directory / f"references/{name}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("covidapp.evaluation.bootstrap.RESAMPLE_COUNT", 20)
        patch.setattr("covidapp.validation.plots.DPI", 50)
        for command in ("analyze", "benchmark"):
            # Without worker processes, which would take longer to start than to analyze.
            patch.setattr(f"covidapp.cli.{command}.get_default_worker_count", lambda: None)
        for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL):
            if language == "csv":
                (directory / "labels.csv").write_text(code)
            elif code == "covidapp review results\n":
                review_cohort(directory / "results")
            else:
                # The last case stays unreviewed, and so has no reference.
                assert main(shlex.split(code)[1:]) == int("results results" in code), code
    return directory


@pytest.fixture(scope="module")
def study_results(covid_study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    row = build_row(covidapp.write_case(covid_study, directory / "case", in_cohort=True))
    write_results([{"input": "scans/p1"} | row, {"input": "scans/p2"} | row], [], directory)
    return directory


def test_tutorial_commands_produce_documented_outputs(tutorial_directory):
    table_rows = re.findall(
        r"^\| [A-Z][^|]* \| (`[^|]*) \|([^|]*)\|$", TUTORIAL.read_text(encoding="utf-8"), re.MULTILINE
    )
    tables, figures = (set(re.findall(r"`([\w-]+)`", " ".join(column))) for column in zip(*table_rows, strict=True))
    assert {path.stem for path in tutorial_directory.glob("validation/tables/*.csv")} == tables
    assert {path.stem for path in tutorial_directory.glob("validation/figures/*.pdf")} == figures - {"grades"}
    page = (tutorial_directory / "validation/report.html").read_text(encoding="utf-8")
    assert "4 cases of 3 patients" in page
    assert "CC-CCII" in page
    assert "CANARY" not in page
    assert {row["method"] for row in read_csv_rows(tutorial_directory / "benchmark/metrics.csv")} == {
        "default",
        "chain",
    }
    assert "involvement_pct" in {row["figure"] for row in read_csv_rows(tutorial_directory / "change/change.csv")}


def test_reviewed_directory_is_scored_by_its_original_results(tutorial_directory):
    corrected, accepted, unreviewed = read_csv_rows(tutorial_directory / "corrections/cases.csv")
    assert float(read_csv_rows(tutorial_directory / "results/results.csv")[0]["involvement_pct"]) == 0
    assert float(corrected["involvement_pct"]) > 0
    assert [row["lesions_dice"] for row in (corrected, accepted, unreviewed)] == ["0.0", "1.0", ""]
    flow = read_csv_rows(tutorial_directory / "corrections/tables/cohort.csv")
    assert list(flow[0].values())[:2] == ["Excluded in review", "1"]


def test_study_output_has_its_acquisition_and_methods(study_results):
    row, _ = read_csv_rows(study_results / "results.csv")
    assert row["kernel"] == "D40s"
    assert row["series_number"] != ""
    assert float(row["slice_mm"]) > 2
    assert "patient_id" not in row
    page = (study_results / "case/report.html").read_text(encoding="utf-8")
    for text in ("covidapp 0.", "trained on", "CC-CCII", "Pan et al.", "Dice"):
        assert text in page


def test_studies_in_one_directory_get_distinct_inputs_and_escaped_cells(scans, tmp_path):
    (tmp_path / "pacs").mkdir()
    for name in ("ct-normal", "ct-pneumonia"):
        for index, file in enumerate(sorted((scans / "studies" / name).iterdir())):
            dataset = pydicom.dcmread(file)
            dataset.PatientID, dataset.ConvolutionKernel = f"={name}", "B70f" if name == "ct-normal" else "+1"
            dataset.save_as(tmp_path / "pacs" / f"{name}-{index}")
    assert main(["analyze", str(tmp_path / "pacs"), "--out", str(tmp_path / "out"), "--identify", "--jobs", "1"]) == 0
    rows = read_csv_rows(tmp_path / "out/results.csv")
    assert [Path(row["input"]).name for row in rows] == ["ct-normal-0", "ct-pneumonia-0"]
    assert [(row["patient_id"], row["kernel"]) for row in rows] == [("'=ct-normal", "B70f"), ("'=ct-pneumonia", "'+1")]
    assert "=ct-normal" not in (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert "sharp_kernel" in rows[0]["flags"]
    assert "sharp_kernel" not in rows[1]["flags"]


def test_masks_are_paired_by_name_and_unpaired_case_is_rejected(scans, covid_slice, tmp_path):
    (tmp_path / "in").mkdir()
    for patient, name in enumerate("ab", 1):
        shutil.copy(scans / f"ct-slices/covid-patient{patient}-date2.dcm", tmp_path / f"in/{name}.dcm")
    half = covid_slice.lesions[0] * (np.arange(512) < 256)
    Image.fromarray(255 * (half > 0).astype(np.uint8)).save(tmp_path / "in/A_mask.png")
    assert (
        main(["analyze", str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--lesion-mask", str(tmp_path / "in")])
        == 1
    )
    paired, unpaired = read_csv_rows(tmp_path / "out/results.csv")
    assert float(paired["involvement_pct"]) == pytest.approx(
        100 * np.count_nonzero(half) / np.count_nonzero(covid_slice.lungs), abs=1e-3
    )
    assert unpaired["message"] == "There is no lesion mask of this name."


def test_swapped_lung_labels_score_zero_per_label(study_results, covid_study, tmp_path, capsys):
    (tmp_path / "lungs").mkdir()
    sitk.WriteImage(sitk.ChangeLabel(covid_study.to_sitk("lungs"), {1: 2, 2: 1}), tmp_path / "lungs/p1.nrrd")
    assert main(["score", str(study_results), str(tmp_path / "lungs")]) == 1
    (rows,) = read_printed_tables(capsys)
    assert [(row["mask"], row["label"], row["dice"]) for row in rows[:3]] == [
        ("lungs", "all", "1.0"),
        ("lungs", "1", "0.0"),
        ("lungs", "2", "0.0"),
    ]
    assert "no reference" in rows[3]["message"]


@pytest.mark.browser
def test_cohort_page_backs_up_existing_index_and_sorts_and_filters(study_results, tmp_path):
    (tmp_path / "index.html").write_text("existing page")
    common = {"case": "x", "status": "ok", "message": "It is not normal.", "slices": 9, "verdict": "abnormal"}
    rows = [
        common | {"input": f"<b>p{index}", "involvement_pct": index / 20, "flags": "no_hu"} for index in range(2000)
    ]
    rows[700] |= {"flags": "no_hu;heavy_noise", "review": "yes"}
    rows[9] |= {"verdict": "normal"}
    rows[5] = {"input": "broken", "case": "y", "status": "refused", "message": "It is empty."}
    write_cohort_page(rows, tmp_path)
    assert (tmp_path / "index.1.html").read_text() == "existing page"
    with launch_chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "index.html").as_uri())
        names = page.locator("#cases tbody td:nth-child(2)")
        assert names.all_inner_texts()[:3] == ["<b>p700", "broken", "<b>p0"]
        for first in ("<b>p0", "<b>p1999"):
            page.get_by_role("button", name="Involved").press("Enter")
            expect(names.first).to_have_text(first)
        page.fill("#search", "normal")
        expect(names).to_have_text(["<b>p9"])
        page.fill("#search", "")
        page.select_option("#flag", label="Heavy noise")
        expect(names).to_have_text(["<b>p700"])
        page.goto((study_results / "index.html").as_uri())
        page.wait_for_function("[...document.images].filter(image => image.naturalWidth).length === 4")
        page.get_by_role("link", name="scans/p2").click()
        expect(page.locator("#methods")).to_be_visible()
        page.get_by_role("link", name="All cases").click()
        expect(page.locator("#cases")).to_be_visible()


def test_score_uses_cropped_correction_in_case_directory(study_results, tmp_path, capsys):
    corrected = shutil.copytree(study_results, tmp_path / "corrected")
    case = corrected / read_csv_rows(corrected / "results.csv")[0]["case"]
    mask = sitk.ReadImage(case / "lesions.nii.gz")
    half = mask[:, :, : mask.GetDepth() // 2]
    sitk.WriteImage(half, case / "Segmentation.seg.nrrd")
    assert main(["score", str(study_results), str(corrected)]) == 2
    assert "Put lesions or lungs in its name" in capsys.readouterr().err
    (case / "Segmentation.seg.nrrd").rename(case / "lesions_corrected.seg.nrrd")
    assert main(["score", str(corrected), str(study_results), "--mask", "lesions"]) == 0
    expected_recall = np.count_nonzero(sitk.GetArrayViewFromImage(half)) / np.count_nonzero(
        sitk.GetArrayViewFromImage(mask)
    )
    assert float(read_printed_tables(capsys)[0][0]["recall"]) == pytest.approx(expected_recall, abs=1e-5)
