import csv
import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image

import covidapp
from covidapp.cli import main
from covidapp.core.flags import FlagCode

FIXED_COLUMNS = (
    "input,case,status,message,modality,slices,verdict,p_normal,p_pneumonia,p_covid,involvement_pct,lung_ml,lesion_ml,"
)


def run_analyze(*arguments, output_directory):
    status = main(["analyze", *map(str, arguments), "--out", str(output_directory)])
    return status, list(csv.DictReader((output_directory / "results.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def cohort_run(scans, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("out")
    inputs = [
        scans / "studies/ct-covid",
        output_directory / "missing",
        scans / "xrays/exif-rotated.jpg",
        scans / "studies/ct-pneumonia",
        scans / "studies/ct-tumour-two-series.zip",
        scans / "ct-slices/covid-patient1-date2.dcm",
    ]
    process = subprocess.run(
        [sys.executable, "-m", "covidapp", "analyze", *inputs, "--out", output_directory, "--seg"],
        capture_output=True,
        text=True,
    )
    return (
        output_directory,
        inputs,
        process,
        list(csv.DictReader((output_directory / "results.csv").read_text().splitlines())),
    )


def test_analyze_writes_rows_in_order_and_continues_after_rejection(cohort_run, covid_study):
    output_directory, inputs, process, rows = cohort_run
    assert process.returncode == 1
    assert process.stderr == ""
    assert (output_directory / "results.csv").read_text().startswith(FIXED_COLUMNS)
    assert [row["input"] for row in rows] == list(map(str, inputs))
    assert [row["status"] for row in rows] == ["ok", "refused", "ok", "ok", "ok", "ok"]
    assert float(rows[0]["lesion_ml"]) == pytest.approx(covid_study.lesion_ml, abs=1e-3)
    assert rows[2]["modality"] == "xray"
    assert rows[2]["lung_ml"] == ""
    assert rows[5]["severity"] == ""
    assert "This is series 2" in rows[4]["message"]
    assert "other_series" in rows[4]["flags"].split(";")
    assert rows[5]["flags"] == "single_slice;shallow_breath"
    assert rows[5]["review"] == "yes"


@pytest.mark.slow
def test_masks_have_input_geometry(cohort_run):
    output_directory, inputs, _, rows = cohort_run
    study = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(inputs[0])))
    lungs = sitk.ReadImage(output_directory / rows[0]["case"] / "lungs.nii.gz")
    assert lungs.IsSameImageGeometryAs(study, 1e-3, 1e-5)
    assert sitk.GetArrayFromImage(study)[sitk.GetArrayFromImage(lungs) > 0].mean() < -700
    with Image.open(output_directory / rows[2]["case"] / "lungs.png") as image:
        assert image.mode == "P"
        assert image.size == (921, 978)
        assert np.unique(image).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_outputs_other_than_seg_contain_no_identity(cohort_run):
    output_directory, _, process, _ = cohort_run
    texts = [
        gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        for file in output_directory.glob("*/*")
        if file.name != "seg.dcm"
    ]
    for text in (*texts, (process.stdout + process.stderr).encode()):
        assert not re.search(rb"CANARY|19010203|ct-covid|exif-rotated", text)
    assert b"CANARY" not in (output_directory / "results.csv").read_bytes()


def test_seg_round_trips_by_source_instance(cohort_run, covid_study):
    output_directory, _, _, rows = cohort_run
    scan = covid_study.scan
    uids = [pydicom.dcmread(file, stop_before_pixels=True).SOPInstanceUID for file, _ in scan.dicom_frames]
    layers = highdicom.seg.segread(output_directory / rows[0]["case"] / "seg.dcm").get_pixels_by_source_instance(
        uids, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(layers[..., :2] @ [1, 2], scan.grid.to_stored(covid_study.lungs))
    np.testing.assert_array_equal(layers[..., 2:5] @ [1, 2, 3], scan.grid.to_stored(covid_study.lesions))
    np.testing.assert_array_equal(layers[..., -5:] @ [1, 2, 3, 4, 5], scan.grid.to_stored(covid_study.masks["lobes"]))
    assert (output_directory / rows[5]["case"] / "seg.dcm").exists()
    assert "UIDs are missing or invalid" in rows[3]["message"]
    assert "needs DICOM input" in rows[2]["message"]


def test_report_is_self_contained_and_lists_checksums(cohort_run, covid_study):
    output_directory, _, _, rows = cohort_run
    report = (output_directory / rows[0]["case"] / "report.html").read_text()
    assert not re.search(r"https?://|<script", report)
    assert report.count("data:image/jpeg") == 4
    assert covid_study.provenance.checksums["ct-unet"] in report


@pytest.mark.slow
def test_every_record_key_is_documented(cohort_run):
    output_directory, _, _, rows = cohort_run
    record = json.loads((output_directory / rows[0]["case"] / "result.json").read_text())
    documentation = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    keys = {*record, *record["measurements"], *record["measurements"]["both"], *record["scan"], *rows[0], *FlagCode}
    assert record["format"] == 1
    # The docs list the columns of one lobe only.
    keys = {re.sub("^(rml|rll|lul|lll)_", "rul_", key) for key in keys}
    assert [key for key in keys if f"`{key}`" not in documentation] == []


@pytest.mark.slow
def test_rerun_skips_complete_cases_and_redoes_incomplete_ones(scans, tmp_path):
    shutil.copytree(scans / "examples", tmp_path / "in")
    output_directory = tmp_path / "in/out"
    _, first = run_analyze(tmp_path / "in", output_directory=output_directory)
    complete_record, truncated_record = (output_directory / row["case"] / "result.json" for row in first[:2])
    modified_ns = complete_record.stat().st_mtime_ns
    truncated_record.write_text(truncated_record.read_text()[:100])
    assert run_analyze(tmp_path / "in", output_directory=output_directory) == (0, first)
    assert complete_record.stat().st_mtime_ns == modified_ns
    assert json.loads(truncated_record.read_text())["status"] == "ok"
    assert sorted(file.name for file in output_directory.glob("*.csv")) == [
        "lesions.csv",
        "passed-over.csv",
        "results.csv",
    ]
    assert str(output_directory) not in (output_directory / "passed-over.csv").read_text()


@pytest.mark.slow
def test_case_id_changes_with_content_and_options(scans, tmp_path):
    scan, output_directory = tmp_path / "scan", tmp_path / "out"
    shutil.copyfile(scans / "examples/ct-covid-1.dcm", scan)
    rows = (
        run_analyze(scan, output_directory=output_directory)[1]
        + run_analyze(scan, "--segmenter", "saliency", "--stages", output_directory=output_directory)[1]
    )
    shutil.copyfile(scans / "examples/ct-covid-2-severe.dcm", scan)
    rows += run_analyze(scan, output_directory=output_directory)[1]
    assert len({row["involvement_pct"] for row in rows}) == len(list(output_directory.glob("*/result.json"))) == 3
    assert rows[0]["case"] in (output_directory / "results.1.csv").read_text()
    assert (output_directory / rows[1]["case"] / "stages/two-path-cnn/5-ldn.png").exists()


def test_csv_escapes_formula_in_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('=SUM(1;"2").png').touch()
    status, rows = run_analyze('=SUM(1;"2").png', output_directory=tmp_path / "out")
    assert status == 1
    assert rows[0]["input"] == './=SUM(1;"2").png'
    assert rows[0]["message"] == "The file is empty."


@pytest.mark.parametrize("arguments", [["--segmenter", "magic"], ["--weights", "nowhere"]])
def test_invalid_option_exits_with_usage_error(tmp_path, arguments, capsys):
    assert main(["analyze", "a", "--out", str(tmp_path), *arguments]) == 2
    assert arguments[1] in capsys.readouterr().err


def test_rerun_detects_changed_raw_file(covid_study, scans, tmp_path):
    healthy = covidapp.read(scans / "studies/ct-normal").pixels
    sitk.WriteImage(sitk.GetImageFromArray(healthy), tmp_path / "ct.mhd")
    before = run_analyze(tmp_path / "ct.mhd", output_directory=tmp_path / "out")[1][0]
    covid_study.scan.pixels[::2].tofile(tmp_path / "ct.raw")
    after = run_analyze(tmp_path / "ct.mhd", output_directory=tmp_path / "out")[1][0]
    assert float(before["involvement_pct"]) < 1 < float(after["involvement_pct"])


def test_rerun_restores_deleted_mask_and_keeps_edited_mask(scans, tmp_path):
    case_directory = tmp_path / run_analyze(scans / "xrays/plain.dcm", output_directory=tmp_path)[1][0]["case"]
    lungs = (case_directory / "lungs.png").read_bytes()
    (case_directory / "lungs.png").unlink()
    (case_directory / "lesions.png").write_bytes(b"edited")
    assert run_analyze(scans / "xrays/plain.dcm", output_directory=tmp_path)[0] == 0
    assert (case_directory / "lungs.png").read_bytes() == lungs
    assert (case_directory / "lesions.png").read_bytes() == b"edited"


@pytest.mark.slow
def test_skipped_files_are_counted_and_listed(scans, tmp_path, capsys):
    (tmp_path / "loop").symlink_to("loop")
    status, rows = run_analyze(
        tmp_path / "loop", scans / "studies/ct-tumour-two-series.zip", output_directory=tmp_path / "out"
    )
    assert status == 1
    assert [row["status"] for row in rows] == ["refused", "ok"]
    (skipped,) = csv.DictReader((tmp_path / "out/passed-over.csv").read_text().splitlines())
    assert skipped["input"].endswith(".txt")
    assert skipped["reason"] == "No scan."
    assert "1 file skipped" in capsys.readouterr().out


@pytest.mark.slow
def test_seg_segments_have_distinct_codes(cohort_run):
    output_directory, _, _, rows = cohort_run
    types = [
        item.SegmentedPropertyTypeCodeSequence[0]
        for item in pydicom.dcmread(output_directory / rows[0]["case"] / "seg.dcm").SegmentSequence
    ]
    meanings = [
        (item.CodeMeaning, *(side.CodeMeaning for side in item.get("SegmentedPropertyTypeModifierCodeSequence", [])))
        for item in types
    ]
    assert meanings[:3] == [("Lung", "Right"), ("Lung", "Left"), ("Ground glass opacity",)]
    assert len(set(meanings)) == len(meanings)


@pytest.mark.slow
def test_sampled_option_changes_case_id_and_omits_volumes(scans, tmp_path):
    (default_row,), (sampled_row,) = (
        run_analyze(scans / "studies/ct-normal", *arguments, output_directory=tmp_path)[1]
        for arguments in ([], ["--sampled"])
    )
    assert sampled_row["case"] != default_row["case"]
    assert "sampled_slices" in sampled_row["flags"].split(";")
    assert default_row["lung_ml"]
    assert not sampled_row["lung_ml"]
