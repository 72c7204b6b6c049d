"""Flags for the segmenter's uncertainty and for gaps, and their update after an edit."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest

import covidapp
from covidapp import OptionError, Scan
from covidapp.core.labels import PredictedLabel
from covidapp.pipeline.verdict import ClassificationResult


@pytest.fixture(scope="module")
def xray(scans):
    return covidapp.analyze(scans / "examples/cxr-covid-01.png")


@pytest.fixture(scope="module")
def healthy_scan(scans):
    return covidapp.read(scans / "studies/ct-normal")


def get_flag_codes(analysis):
    return {flag.code for flag in analysis.flags}


def test_fully_segmented_xray_is_flagged_until_lesions_are_erased(xray):
    filled = xray.with_lesions(0, xray.lungs[0] > 0)
    assert filled.involvement_pct == 100
    assert filled.review
    assert "Nearly all of both lungs is marked" in filled.message
    erased = filled.with_lesions(0, np.zeros_like(xray.lesions[0]))
    assert erased.involvement_pct == 0
    assert "Nearly all of both lungs is marked" not in erased.message


@pytest.mark.parametrize(
    ("classification", "is_flag_expected"),
    [
        (ClassificationResult(PredictedLabel.ABNORMAL, {"normal": 0.2, "pneumonia": 0.4, "covid": 0.4}), True),
        (ClassificationResult(PredictedLabel.NORMAL, {"normal": 0.8, "pneumonia": 0.1, "covid": 0.1}), False),
        (ClassificationResult(PredictedLabel.UNCERTAIN, {"covid": 0.1}), False),
    ],
)
def test_empty_xray_mask_is_flagged_unless_classified_negative(scans, classification, is_flag_expected):
    analysis = replace(covidapp.analyze(scans / "examples/cxr-child-normal.jpeg"), classification=classification)
    assert not analysis.lesions.any()
    assert ("unsure_model" in get_flag_codes(analysis)) == is_flag_expected


@pytest.mark.parametrize("label", [1, 2, 4])
def test_with_lesions_rejects_label_not_in_xray_label_set(xray, label):
    with pytest.raises(OptionError, match="only the values 0, 3"):
        xray.with_lesions(0, np.full_like(xray.lesions[0], label))


def test_with_lesions_normalizes_and_validates_index(covid_study):
    assert covid_study.with_lesions(-1, covid_study.lesions[-1]).edited_slices == (covid_study.slices - 1,)
    with pytest.raises(OptionError, match="no slice"):
        covid_study.with_lesions(covid_study.slices, covid_study.lesions[-1])


def test_with_lesions_uses_input_orientation(covid_slice):
    rotated = covidapp.analyze(np.rot90(covid_slice.scan.get_windowed_slice(0)[:, 20:]))
    assert "turned" in get_flag_codes(rotated)
    lesions = np.triu(rotated.lesions[0])
    np.testing.assert_array_equal(rotated.with_lesions(0, lesions).lesions[0], lesions)
    assert not np.array_equal(rotated.lesions[0], lesions)


@pytest.mark.slow
@pytest.mark.parametrize(("deleted_count", "expected_verdict"), [(1, "normal"), (12, "uncertain")])
def test_missing_files_prevent_normal_verdict_if_gap_is_large(scans, tmp_path, deleted_count, expected_verdict):
    directory = shutil.copytree(scans / "studies/ct-normal", tmp_path / "study", copy_function=shutil.copyfile)
    directory.chmod(0o700)
    files = sorted(directory.iterdir(), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])
    for file in files[11 : 11 + deleted_count]:
        file.unlink()
    analysis = covidapp.analyze(directory)
    assert analysis.verdict == expected_verdict
    assert ("lung_gap" in get_flag_codes(analysis)) == (expected_verdict == "uncertain")


@pytest.mark.slow
def test_blank_slices_prevent_normal_verdict(healthy_scan):
    pixels = healthy_scan.pixels.copy()
    pixels[13:19] = -1024
    analysis = covidapp.analyze(replace(healthy_scan, pixels=pixels))
    assert "lung_gap" in get_flag_codes(analysis)
    assert analysis.verdict != "normal"


@pytest.mark.parametrize("has_spacing", [True, False])
def test_sparse_stack_is_normal_only_if_declared_sampled(healthy_scan, has_spacing):
    pixels = healthy_scan.pixels[8:26:3]
    scan = replace(healthy_scan, pixels=pixels, slice_mm=(30.0,) * len(pixels), dicom_frames=())
    if not has_spacing:
        scan = Scan(np.stack([scan.get_windowed_slice(index) for index in range(scan.slice_count)]))
    assert covidapp.analyze(scan).verdict == "uncertain"
    analysis = covidapp.analyze(scan, sampled=True)
    assert analysis.verdict == "normal"
    assert "sampled_slices" in get_flag_codes(analysis)
    assert not analysis.review
    assert analysis.lung_ml is None
    assert analysis.severity_25 is None
    assert "lobes" not in analysis.masks
