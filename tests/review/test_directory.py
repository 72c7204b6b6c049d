import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import covidapp
from covidapp.errors import DataError, OptionError, ScanError, WeightsError
from covidapp.export.cohort_page import sort_for_review
from covidapp.export.record import build_record, read_record
from covidapp.export.results_directory import read_results
from covidapp.review.directory import ReviewDirectory
from covidapp.review.scans import read_case_scan
from tests.review.conftest import erase_right_lesions, run_analyze
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets


def read_row(project):
    (row,) = read_results(project / "results")
    return row


def save_correction(review, case_id):
    corrected = erase_right_lesions(review.open_case(case_id).current)
    review.save_decision(case_id, "corrected", "Ada", corrected)
    return corrected


def test_reopened_case_equals_its_analysis(review, case_id, covid_slice):
    assert build_record(review.open_case(case_id).current, "") == build_record(covid_slice, "")


def test_reopened_study_equals_its_analysis(covid_study, scans, tmp_path):
    covidapp.write_case(covid_study, tmp_path / "a")
    (tmp_path / "results.csv").write_text(f"input,case,status\n{scans / 'studies/ct-covid'},a,ok\n")
    assert build_record(ReviewDirectory(tmp_path).open_case("a").current, "") == build_record(covid_study, "")


def test_correction_updates_every_file_and_keeps_original_mask(project, review, case_id):
    directory, before = project / "results" / case_id, read_row(project)
    original_mask = (directory / "lesions.png").read_bytes()
    corrected = save_correction(review, case_id)
    row = read_row(project)
    assert (row["review_status"], row["reviewer"], row["edited"]) == ("corrected", "Ada", "yes")
    assert float(row["right_involvement_pct"]) == 0
    assert row["patient_id"] == before["patient_id"] != ""
    assert (directory / "original/lesions.png").read_bytes() == original_mask
    assert "<b>Corrected</b> in review by Ada" in (directory / "report.html").read_text()
    assert "corrected by Ada" in (project / "results/index.html").read_text()
    assert '"right"' not in (project / "results/lesions.csv").read_text()
    reopened = ReviewDirectory(project / "results").open_case(case_id)
    np.testing.assert_array_equal(reopened.current.lesions, corrected.lesions)
    assert reopened.original.involvement_pct == pytest.approx(float(before["involvement_pct"]), abs=1e-4)
    assert not [path for path in directory.rglob("*.*") if b"CANARY" in path.read_bytes()]


def test_status_follows_masks(review, case_id):
    original = review.open_case(case_id).original
    unchanged = original.with_lesions(0, original.lesions[0])
    assert review.save_decision(case_id, "corrected", analysis=unchanged)["review_status"] == "accepted"
    save_correction(review, case_id)
    assert review.save_decision(case_id, "accepted")["review_status"] == "corrected"
    assert review.save_decision(case_id, "excluded")["right_involvement_pct"] == 0
    row = review.save_decision(case_id, "accepted", "=1+1", original)
    assert (row["review_status"], row["reviewer"], row["edited"]) == ("accepted", "'=1+1", "no")


@pytest.mark.parametrize("completed_moves", [1, 4, 8])
def test_interrupted_decision_is_applied_wholly_or_not_at_all(project, review, case_id, monkeypatch, completed_moves):
    corrected, replace, moves = erase_right_lesions(review.open_case(case_id).current), Path.replace, []

    def replace_until_interrupted(path, target):
        moves.append(path)
        if len(moves) > completed_moves:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            review.save_decision(case_id, "corrected", "Ada", corrected)
    reopened, is_committed = ReviewDirectory(project / "results").open_case(case_id), completed_moves > 1
    assert read_row(project)["review_status"] == ("corrected" if is_committed else "")
    np.testing.assert_array_equal(reopened.current.lesions, (corrected if is_committed else reopened.original).lesions)


def test_added_mask_file_is_a_correction_and_is_kept(project, review, case_id):
    directory = project / "results" / case_id
    for name in ("my lesions.png", "other lesions.png"):
        Image.new("L", (512, 512)).save(directory / name)
    with pytest.raises(ScanError, match="several added masks"):
        review.open_case(case_id)
    (directory / "other lesions.png").unlink()
    assert review.save_decision(case_id, "accepted")["involvement_pct"] == 0
    assert read_row(project)["review_status"] == "corrected"
    assert (directory / "imported/my lesions.png").exists()


def test_overwritten_mask_file_is_a_correction(project, review, case_id):
    Image.new("L", (512, 512)).save(project / "results" / case_id / "lesions.png")
    assert review.save_decision(case_id, "accepted")["review_status"] == "corrected"


def test_tables_with_other_columns_are_backed_up(project, review, case_id):
    header, row = (project / "results/results.csv").read_text().splitlines()
    (project / "results/results.csv").write_text(f"{header},notes\n{row},my note\n")
    (project / "results/lesions.csv").write_text("my own table")
    review.save_decision(case_id, "accepted")
    assert "my note" in (project / "results/results.1.csv").read_text()
    assert (project / "results/lesions.1.csv").read_text() == "my own table"


@pytest.mark.parametrize("arguments", [[], ["--seg"], ["--lungs", "watershed"]])
@pytest.mark.slow
def test_rerun_keeps_decision_and_corrected_masks(project, review, case_id, arguments):
    corrected = save_correction(review, case_id)
    assert run_analyze(project, *arguments) == 0
    row = read_row(project)
    assert (row["review_status"], row["reviewer"]) == ("corrected", "Ada")
    assert float(row["involvement_pct"]) == pytest.approx(corrected.involvement_pct, abs=1e-4)


@pytest.mark.slow
def test_rerun_restores_files_of_corrected_case_from_its_masks(project, review):
    run_analyze(project)
    case_id = read_row(project)["case"]
    corrected, directory = save_correction(review, case_id), project / "results" / case_id
    (directory / "report.html").unlink()
    assert run_analyze(project) == 0
    assert f"{corrected.involvement_pct:.1f}% of the lungs" in (directory / "report.html").read_text()
    corrected_mask = (directory / "lesions.png").read_bytes()
    (directory / "result.json").unlink()
    assert run_analyze(project) == 1
    assert (directory / "lesions.png").read_bytes() == corrected_mask


def test_decision_is_not_carried_over_to_another_scan_of_the_same_name(project, review, case_id, scans):
    review.save_decision(case_id, "excluded")
    shutil.copy(scans / "ct-slices/covid-patient2-date2.dcm", project / "scans/CANARY-name.dcm")
    with pytest.raises(ScanError, match="not the one that was analysed"):
        review.open_case(case_id)
    run_analyze(project)
    assert read_row(project)["review_status"] == ""


def test_case_without_scan_can_only_be_excluded(project, review, case_id):
    shutil.rmtree(project / "scans")
    with pytest.raises(ScanError, match="not at the path"):
        review.save_decision(case_id, "accepted")
    assert review.save_decision(case_id, "excluded")["review_status"] == "excluded"


def test_other_weights_are_rejected_unless_case_is_from_earlier_release(project, review, case_id):
    path = project / "results" / case_id / "result.json"
    record = json.loads(path.read_text())
    record["weights"]["ct-unet"] = "0" * 64
    path.write_text(json.dumps(record))
    with pytest.raises(WeightsError, match="other weights"):
        review.open_case(case_id)
    path.write_text(json.dumps(record | {"version": "0.4.0"}))
    review.save_decision(case_id, "accepted")
    assert read_record(path.parent)["weights"] == record["weights"]
    assert "analysed with covidapp 0.4.0" in (path.parent / "report.html").read_text()


def test_invalid_arguments_are_rejected(project, review, case_id):
    with pytest.raises(OptionError, match="no analysed case"):
        review.open_case(f"../results/{case_id}")
    with pytest.raises(OptionError, match="no review status"):
        review.save_decision(case_id, "fine")
    with pytest.raises(DataError, match="has no results"):
        ReviewDirectory(project)


def test_undecided_and_flagged_cases_come_first():
    rows = [
        {"case": "decided", "status": "ok", "flags": "turned;one_lung", "review_status": "accepted"},
        {"case": "plain", "status": "ok", "flags": "no_hu"},
        {"case": "flagged", "status": "ok", "flags": "turned"},
    ]
    assert [row["case"] for row in sort_for_review(rows)] == ["flagged", "plain", "decided"]


@pytest.mark.parametrize("layout", ["shared directory", "archive", "stack"])
def test_scan_is_found_from_its_input_cell(tmp_path, layout):
    directory, volumes = tmp_path / "data/scans", [create_chest_phantom(4), create_chest_phantom(4) + 5]
    for index, hu in enumerate(volumes):
        if layout == "stack":
            (directory / str(index)).mkdir(parents=True)
            for number, pixels in enumerate(hu):
                Image.fromarray((pixels // 8 + 130).astype(np.uint8)).save(directory / f"{index}/{number}.png")
        else:
            save_datasets(create_ct_datasets(hu), directory, prefix=f"{index}-")
    if layout == "archive":
        with zipfile.ZipFile(tmp_path / "data/scans.zip", "w") as archive:
            for file in directory.iterdir():
                archive.write(file, f"{file.name[0]}/{file.name}")
    _, case = covidapp.find_cases(tmp_path / "data/scans.zip" if layout == "archive" else directory, stack=True)
    expected = case.read()
    scan_record = {"series_number": expected.series_number, "shape": expected.pixels.shape}
    record = {"slices": 4, "scan": scan_record | {"fingerprint": expected.compute_fingerprint()}}
    (tmp_path / "results").mkdir()
    cells = {"input": str(case.input.relative_to(tmp_path / "data")), "working_directory": "../data"}
    np.testing.assert_array_equal(read_case_scan(tmp_path / "results", cells, record).pixels, expected.pixels)
