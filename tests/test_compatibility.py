"""Weights and results of earlier releases can still be read."""

import csv
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

import covidapp
from covidapp.cli import main
from covidapp.export import table
from covidapp.export.record import read_record
from covidapp.models.manifest import FORMAT_VERSION, Manifest
from covidapp.render.evidence import LEGACY_NOTE, describe_classifier_validation
from covidapp.render.evidence_tables import build_tables, format_markdown
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets
from train import report

# The commits whose weights have format 1 (release 0.2.0) and format 2 (release 0.4.0).
FORMAT_1_COMMIT, FORMAT_2_COMMIT = "7554037", "5058f55"
# Written by release 0.2.0, for a phantom and an empty file.
RESULTS_0_2_0 = Path(__file__).parent / "stored/results-0.2.0"
parametrize_formats = pytest.mark.parametrize("commit", [FORMAT_1_COMMIT, FORMAT_2_COMMIT])


def extract_weights(commit, directory, *file_names):
    """Extract the weights of `commit`, or only `file_names`, and return their directory."""
    command = ["git", "archive", commit, *([f"weights/{name}" for name in file_names] or ["weights"])]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if process.returncode:
        pytest.skip(f"the git history lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory / "weights"


def assert_contains(actual, expected):
    """Assert equality, except that dicts in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


def convert_calibration(stored, format_version):
    """Return the values that a migrated calibration must have. A threshold above 1 disabled its class."""
    rule = {
        "etiology_coefficients": stored["type"] + [0] * (4 + (format_version == 1)),
        "normal_threshold": stored["normal_below"],
        "opacity_threshold": stored["pattern_from"],
        "class_thresholds": {name: value for name, value in stored["named_from"].items() if value <= 1},
    }
    return {
        "image": rule | {"opacity_coefficients": stored["pattern"] and [*stored["pattern"], 0]},
        "volume": rule | {"opacity_coefficients": stored["study_pattern"] and [*stored["study_pattern"], 0]},
        "segmenter": stored.get("segmenter", "unet"),
        "min_pneumonia_logit": stored.get("named_from_ill"),
    }


@pytest.mark.slow
def test_format_1_weights_reproduce_their_release(tmp_path, scans):
    weights = extract_weights(FORMAT_1_COMMIT, tmp_path)
    analysis = covidapp.analyze(scans / "ct-slices/covid-patient1-date2.dcm", weights=weights)
    assert analysis.verdict == "abnormal"
    assert analysis.involvement_pct == pytest.approx(49.8782, abs=0.05)
    assert analysis.p_covid == pytest.approx(0.76, abs=0.005)
    description = describe_classifier_validation(analysis)
    assert "balanced accuracy of 84%" in description
    assert "Of 179 COVID-19 images from held-out sets" in description
    assert description.endswith(LEGACY_NOTE)


@parametrize_formats
def test_migrated_manifest_keeps_every_stored_value(tmp_path, commit):
    path = extract_weights(commit, tmp_path, "manifest.json") / "manifest.json"
    original = json.loads(path.read_text())
    Manifest.load(path).save(path)
    migrated = json.loads(path.read_text())
    if original["format"] == 1:
        original["limits"] = original["figures"].pop("limits")
    assert migrated["format"] == FORMAT_VERSION
    assert migrated["limits"] == original["limits"]
    assert migrated["figures"]["legacy"] == original["figures"]
    for migrated_model, original_model in zip(migrated["models"], original["models"], strict=True):
        calibration, low_threshold = original_model.pop("calibration"), original_model.pop("faint_edge", 0)
        assert_contains(migrated_model, original_model)
        assert migrated_model["logit_thresholds"].get("lesion", [0, 0]) == [low_threshold, 0]
        if calibration:
            assert_contains(migrated_model["calibration"], convert_calibration(calibration, original["format"]))
        else:
            assert migrated_model["calibration"] is None


@parametrize_formats
def test_migrated_tables_are_all_shown_but_not_as_external(tmp_path, commit):
    manifest = Manifest.load(extract_weights(commit, tmp_path, "manifest.json") / "manifest.json")
    tables = build_tables(manifest)
    for key, legacy_table in manifest.evaluation_results.legacy.tables.items():
        text = format_markdown(tables[key]).replace(LEGACY_NOTE, "")
        assert re.findall(r"\d+", text) == re.findall(r"\d+", format_markdown(legacy_table))
        assert not re.search("other hospital|unseen source|external", tables[key].title + text, re.IGNORECASE)


def test_report_keeps_the_content_of_a_format_1_model_card(tmp_path):
    weights = extract_weights(FORMAT_1_COMMIT, tmp_path, "manifest.json", "README.md")
    original = (weights / "README.md").read_text()
    report.update_documents(weights, [])
    updated = (weights / "README.md").read_text()
    assert updated.partition("## Known")[2] == original.partition("## Known")[2]
    assert "| CT lung Dice | 0.981 |" in updated


def test_result_of_0_2_0_rebuilds_its_csv_row(tmp_path):
    stored = next(csv.DictReader((RESULTS_0_2_0 / "results.csv").read_text().splitlines()))
    table.write_csv(
        [table.build_row(read_record(RESULTS_0_2_0 / stored["case"]))], table.list_columns(), tmp_path / "rebuilt.csv"
    )
    rebuilt = next(csv.DictReader((tmp_path / "rebuilt.csv").read_text().splitlines()))
    assert list(rebuilt)[: len(stored)] == list(stored)
    assert {name: rebuilt[name] for name in stored} == stored | {"input": ""}


def test_new_run_preserves_results_directory_of_0_2_0(tmp_path):
    output_directory = shutil.copytree(RESULTS_0_2_0, tmp_path / "out")
    phantom = save_datasets(create_ct_datasets(create_chest_phantom(8, 96, 128)), tmp_path / "phantom")
    assert (
        main(["analyze", str(phantom), "--out", str(output_directory), "--modality", "ct", "--lungs", "watershed"]) == 0
    )
    assert (output_directory / "results.1.csv").read_bytes() == (RESULTS_0_2_0 / "results.csv").read_bytes()
    for file in RESULTS_0_2_0.glob("*/*"):
        assert (output_directory / file.relative_to(RESULTS_0_2_0)).read_bytes() == file.read_bytes()
