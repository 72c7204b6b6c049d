from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import skimage.data
from PIL import Image

import covidapp
from covidapp import Scan, ScanError
from covidapp.core.box import Box
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory


@pytest.mark.parametrize(
    "image",
    [
        np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8),
        np.tile(np.arange(256, dtype=np.uint8), (256, 1)),
        skimage.data.chelsea()[..., 1],
        skimage.data.rocket()[..., 1],
        skimage.data.coins(),
        skimage.data.clock(),
    ],
    ids=["noise", "ramp", "cat", "rocket", "coins", "clock"],
)
def test_analyze_rejects_non_chest_image(image):
    with pytest.raises(ScanError, match="does not look like"):
        covidapp.analyze(Scan(image[None]))


def test_covid_study_has_bilateral_lesions_within_lungs(covid_study):
    measurements = covid_study.measurements
    assert covid_study.verdict in ("covid", "abnormal")
    assert min(measurements.right.lesion_ml, measurements.left.lesion_ml) > 5
    assert 3000 < covid_study.lung_ml < 5000
    assert not covid_study.lesions[covid_study.lungs == 0].any()
    assert np.nonzero(covid_study.lungs == 1)[2].mean() < np.nonzero(covid_study.lungs == 2)[2].mean()


def test_healthy_study_is_normal(healthy_study):
    assert healthy_study.verdict == "normal"
    assert str(healthy_study.measurements.severity) == "CT-0"
    assert healthy_study.involvement_pct < 0.5
    assert covidapp.analyze(healthy_study.scan, segmenter="saliency").involvement_pct < 3


def test_pneumonia_study_is_positive(pneumonia_study):
    assert pneumonia_study.verdict in ("pneumonia", "abnormal")


@pytest.mark.slow
@pytest.mark.parametrize(("directory", "modality"), [("ct-slices", "ct"), ("xrays", "xray")])
def test_modality_is_detected_from_pixels(scans, directory, modality):
    assert {covidapp.analyze(case.read()).modality for case in covidapp.find_cases(scans / directory)} == {modality}


def test_analyze_rejects_single_slice_without_lung(covid_study):
    empty_index = np.flatnonzero(~covid_study.lungs.any(axis=(1, 2)))[-1]
    with pytest.raises(ScanError, match="through the lungs"):
        covidapp.analyze(Scan(covid_study.scan.get_windowed_slice(empty_index)[None]))


def test_result_is_independent_of_file_format_and_axis_order(subsampled_covid_study, tmp_path):
    scan = subsampled_covid_study.scan
    image = sitk.GetImageFromArray(scan.grid.to_stored(scan.pixels))
    image.SetSpacing(scan.grid.spacing)
    images_by_name = {
        "a.nii": sitk.DICOMOrient(image, "RAS"),
        "b.nrrd": sitk.DICOMOrient(image, "ASL"),
        "c.mha": image + 1024,
    }
    for name, stored in images_by_name.items():
        sitk.WriteImage(stored, tmp_path / name)
        actual = covidapp.analyze(tmp_path / name)
        np.testing.assert_array_equal(actual.lesions, subsampled_covid_study.lesions)
        assert actual.verdict == subsampled_covid_study.verdict
        assert actual.lung_ml == pytest.approx(subsampled_covid_study.lung_ml, rel=0.001)


@pytest.mark.parametrize("name", ["ct-slices/covid-patient4-date2.dcm", "examples/cxr-covid.png"])
@pytest.mark.parametrize(("rotation_count", "is_inverted"), [(0, True), (1, False), (2, False), (3, True)])
def test_result_is_invariant_to_rotation_and_inversion(scans, tmp_path, name, rotation_count, is_inverted):
    grayscale = covidapp.read(scans / name).get_windowed_slice(0)
    Image.fromarray(np.rot90(255 - grayscale if is_inverted else grayscale, rotation_count)).save(tmp_path / "a.png")
    expected, actual = covidapp.analyze(Scan(grayscale[None])), covidapp.analyze(tmp_path / "a.png")
    np.testing.assert_array_equal(actual.lungs[0], np.rot90(expected.lungs[0], rotation_count))
    assert actual.classification == expected.classification
    assert actual.measurements == expected.measurements


def test_lesions_are_robust_to_min_max_normalization(covid_slice):
    scan = covid_slice.scan
    actual = covidapp.analyze(Scan(scan.get_windowed_slice(0, (scan.pixels.min(), scan.pixels.max()))[None]))
    assert compute_dice(actual.lesions, covid_slice.lesions) > 0.9


def test_result_is_invariant_to_constant_padding(covid_slice):
    grayscale = np.ascontiguousarray(Box.from_mask(covid_slice.lungs > 0).crop(covid_slice.scan.get_windowed_slice(0)))
    expected, padded = (
        covidapp.analyze(Scan(image[None])) for image in (grayscale, np.pad(grayscale, ((20, 60), (150, 90))))
    )
    np.testing.assert_array_equal(padded.lesions[0, 20:-60, 150:-90], expected.lesions[0])
    assert padded.classification == expected.classification


def test_soft_tissue_window_prevents_normal_verdict(scans):
    scan = covidapp.read(scans / "examples/ct-clear-lung-slice-cancer-patient.dcm")
    analysis = covidapp.analyze(Scan(scan.get_windowed_slice(0, (-160, 240))[None]), modality="ct")
    assert analysis.verdict != "normal"
    assert "soft-tissue window" in analysis.message
    assert analysis.flags[0].code == "soft_tissue_window"
    assert analysis.review


def test_uncalibrated_default_classifier_raises_weights_error(covid_slice):
    weights = ModelRegistry(get_bundled_weights_directory())
    weights.manifest.models["ct-default"] = replace(weights.manifest.models["ct-default"], calibration=None)
    with pytest.raises(covidapp.WeightsError, match="not calibrated"):
        covidapp.analyze(covid_slice.scan, weights=weights)


def test_binary_classifier_sets_only_p_covid(covid_slice):
    analysis = covidapp.analyze(covid_slice.scan, classifier="light")
    assert analysis.p_normal is None
    assert analysis.p_pneumonia is None
    is_covid = analysis.p_covid > 0.5
    assert analysis.verdict == ("covid" if is_covid else "uncertain")
    assert analysis.title == ("COVID-19" if is_covid else "Not COVID-19")


def test_with_lesions_returns_remeasured_copy(covid_slice):
    filled = covid_slice.with_lesions(0, np.full((512, 512), 2))
    assert filled.measurements.both.consolidation_pct == 100
    assert filled.edited_slices == (0,)
    assert covid_slice.involvement_pct < 100


def test_informational_flags_do_not_require_review(scans):
    analysis = covidapp.analyze(scans / "examples/ct-clear-lung-slice-cancer-patient.dcm")
    assert [flag.code for flag in analysis.flags] == ["single_slice", "sharp_kernel"]
    assert not analysis.review


@pytest.mark.parametrize("code", ["shallow_breath", "implausible_lungs"])
def test_lung_quality_flags_require_review(subsampled_covid_study, code):
    scan = subsampled_covid_study.scan
    changes = {
        "shallow_breath": lambda: {"pixels": scan.pixels + np.int16(200) * (subsampled_covid_study.lungs > 0)},
        "implausible_lungs": lambda: {"pixel_mm": (0.4, 0.4), "slice_mm": (4.8,) * scan.slice_count},
    }
    analysis = covidapp.analyze(replace(scan, **changes[code]()))
    assert not subsampled_covid_study.review
    assert code in {flag.code for flag in analysis.flags if flag.review}


@pytest.mark.slow
def test_sharp_kernel_flag_depends_on_series(scans):
    path = scans / "studies/ct-tumour-two-series.zip"
    rows = [covidapp.analyze(path, series=number).to_row() for number in (2, 3)]
    assert [row["kernel"] for row in rows] == ["B70f", "B40f"]
    assert "sharp_kernel" in rows[0]["flags"]
    assert "sharp_kernel" not in rows[1]["flags"]


@pytest.mark.slow
def test_pericardial_fat_is_not_segmented_as_consolidation(scans):
    analysis = covidapp.analyze(scans / "example-study/files")
    values = analysis.scan.pixels[44][analysis.lesions[44] > 0]
    assert np.count_nonzero((values > -145) & (values < -60)) < 300
