"""The Python interface, as a notebook uses it."""

import pickle

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image

import covidapp
from covidapp import OptionError, ScanError


@pytest.fixture(scope="module")
def image(scans):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(scans / "studies/ct-pneumonia"))
    return sitk.ReadImage(files)


@pytest.fixture(scope="module")
def itk_analysis(image):
    return covidapp.analyze(image)


def test_simpleitk_input_matches_files_and_keeps_geometry(image, itk_analysis, pneumonia_study):
    assert itk_analysis.verdict == pneumonia_study.verdict
    assert itk_analysis.lesion_ml == pytest.approx(pneumonia_study.lesion_ml, rel=0.01)
    mask = itk_analysis.to_sitk("lungs")
    # sitk.Mask raises unless the origin, spacing and direction are equal.
    masked = sitk.GetArrayFromImage(sitk.Mask(image, mask))
    assert np.median(masked[sitk.GetArrayFromImage(mask) > 0]) < -750


@pytest.mark.slow
@pytest.mark.parametrize("orientation", ["RAS", "SPL"])
def test_nibabel_input_is_orientation_invariant(image, itk_analysis, tmp_path, orientation):
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), tmp_path / "scan.nii")
    loaded = nibabel.load(tmp_path / "scan.nii")
    analysis = covidapp.analyze(loaded)
    np.testing.assert_array_equal(analysis.lesions, itk_analysis.lesions)
    lungs = analysis.to_nibabel("lungs")
    np.testing.assert_allclose(lungs.affine, loaded.affine, atol=1e-3)
    np.testing.assert_array_equal(np.asarray(lungs.dataobj), covidapp.segment_lungs(loaded))
    reanalyzed = covidapp.analyze(loaded, lung_mask=analysis.to_numpy("lungs"), lesion_mask=analysis.to_nibabel())
    assert reanalyzed.measurements.right.lesion_ml == analysis.measurements.right.lesion_ml
    assert reanalyzed.review == analysis.review


@pytest.mark.slow
def test_array_input_uses_spacing_and_is_not_modified(image, itk_analysis):
    array = sitk.GetArrayFromImage(image).astype(float)
    array[0, 0, 0], before = np.nan, array[1:].copy()
    analysis = covidapp.analyze(array, spacing=image.GetSpacing()[::-1])
    assert analysis.measurements.right.lesion_ml == pytest.approx(itk_analysis.measurements.right.lesion_ml, rel=0.05)
    assert analysis.to_numpy().shape == array.shape
    assert np.isnan(array[0, 0, 0])
    np.testing.assert_array_equal(array[1:], before)


@pytest.mark.slow
def test_analyze_accepts_every_2d_input_type(scans, covid_slice):
    dataset = pydicom.dcmread(scans / "ct-slices/covid-patient1-date2.dcm")
    grayscale = covid_slice.scan.get_windowed_slice(0)
    color = np.dstack([grayscale] * 3)
    for image in (
        dataset,
        [dataset],
        grayscale,
        color,
        color.transpose(2, 0, 1) / 255,
        Image.fromarray(color),
        sitk.GetImageFromArray(grayscale),
    ):
        analysis = covidapp.analyze(image)
        assert analysis.involvement_pct == pytest.approx(covid_slice.involvement_pct, abs=1)
        assert analysis.to_numpy().shape == (512, 512)


def test_dataset_list_is_read_as_one_study(scans, covid_study):
    datasets = [pydicom.dcmread(file) for file in (scans / "studies/ct-covid").iterdir()]
    assert covidapp.analyze(datasets).measurements == covid_study.measurements


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (None, {}, "NoneType is no image"),
        (["a.dcm"], {}, "list is no image"),
        (np.zeros(99), {}, "rows, columns"),
        (np.zeros((2, 2, 64, 64)), {}, "rows, columns"),
        (np.zeros((64, 64), bool), {}, "must hold numbers"),
        (np.zeros((64, 64, 40)), {}, "slices on the last axis"),
        (np.zeros((64, 64)), {}, "blank"),
        (np.eye(64), {"spacing": (1, -1)}, "spacing must be two sizes"),
        (np.eye(64), {"spacing": 2}, "spacing must be two sizes"),
        (np.eye(64), {"lung_mask": np.eye(32)}, "lung mask cannot be used.*32 × 32"),
        (np.eye(64), {"lung_mask": np.zeros((64, 64))}, "lung mask is empty"),
        (np.eye(64), {"lesion_mask": "nowhere.nii"}, "lesion mask cannot be used.*no such file"),
        (pydicom.Dataset(), {}, "no pixels"),
    ],
)
def test_invalid_input_error_states_cause(image, options, cause):
    with pytest.raises((ScanError, OptionError), match=cause):
        covidapp.analyze(image, **options)


@pytest.mark.slow
def test_unpickled_analysis_supports_html_plot_and_row(itk_analysis):
    copy = pickle.loads(pickle.dumps(itk_analysis))
    assert itk_analysis.wording in copy._repr_html_()
    assert "CANARY" not in copy._repr_html_()
    assert np.ptp(np.asarray(copy.plot())[:512], axis=2).any()
    assert copy.to_row()["lesion_ml"] == pytest.approx(itk_analysis.lesion_ml, abs=1e-3)
    with pytest.raises(OptionError, match="It has: lungs"):
        copy.to_sitk("liver")


def test_user_masks_get_laterality_by_position_and_keep_lesion_types(subsampled_covid_study):
    swapped = np.choose(subsampled_covid_study.to_numpy("lungs"), [0, 2, 1])
    analysis = covidapp.analyze(
        subsampled_covid_study.scan, lung_mask=swapped, lesion_mask=subsampled_covid_study.to_sitk()
    )
    assert analysis.measurements == subsampled_covid_study.measurements
    binary = covidapp.analyze(
        subsampled_covid_study.scan, lung_mask=swapped > 0, lesion_mask=subsampled_covid_study.to_numpy() > 0
    )
    assert binary.to_row()["segmenter"] == "own"
    assert "own_masks" in binary.to_row()["flags"]
    assert not binary.review
    assert binary.measurements.both.ground_glass_pct is None
    assert binary.measurements.left.lesion_ml == pytest.approx(
        subsampled_covid_study.measurements.left.lesion_ml, rel=1e-3
    )


def test_cropped_mask_is_aligned_and_displaced_mask_is_rejected(covid_study, tmp_path):
    cropped = sitk.DICOMOrient(covid_study.to_sitk()[40:-40, 60:-60, 1:-1], "RAS")
    sitk.WriteImage(cropped, tmp_path / "Segmentation.seg.nrrd")
    analysis = covidapp.analyze(covid_study.scan, lesion_mask=tmp_path / "Segmentation.seg.nrrd")
    np.testing.assert_array_equal(analysis.lesions, covid_study.lesions)
    cropped.SetOrigin(np.add(cropped.GetOrigin(), (0, 0, 400)))
    with pytest.raises(ScanError, match="lies elsewhere"):
        covidapp.analyze(covid_study.scan, lesion_mask=cropped)


@pytest.mark.parametrize(("keyword", "name"), [("lung_mask", "lungs"), ("lesion_mask", "lesions")])
@pytest.mark.parametrize("axis", [0, 1])
def test_flipped_user_mask_is_flagged(subsampled_covid_study, keyword, name, axis):
    analysis = covidapp.analyze(
        subsampled_covid_study.scan, **{keyword: np.flip(subsampled_covid_study.to_numpy(name), axis)}
    )
    assert "mask_misfit" in {flag.code for flag in analysis.flags}


def test_compare_orders_by_date_and_reports_lobes_and_types(scans, covid_study, itk_analysis):
    later, earlier = (scans / f"ct-slices/covid-patient1-date{number}.dcm" for number in (2, 1))
    follow_up = covidapp.compare(later, earlier)
    assert follow_up.days > 0
    assert follow_up.changes["involvement_pct"].change > 10
    assert "wrong order" in follow_up._repr_html_()
    changes = covidapp.compare(covid_study, itk_analysis).changes
    assert changes["rll_consolidation_ml"].earlier == covid_study.measurements.regions["rll"].consolidation_ml
    with pytest.raises(ScanError, match="cannot be compared"):
        covidapp.compare(covid_study, later)


@pytest.mark.parametrize("saved_by", ["nibabel", "numbering", "layers"])
def test_user_mask_volume_is_independent_of_encoding(subsampled_covid_study, tmp_path, saved_by):
    path, mask = tmp_path / ("mask.nrrd" if saved_by == "layers" else "mask.nii"), subsampled_covid_study.to_sitk()
    if saved_by == "nibabel":
        image = subsampled_covid_study.to_nibabel()
        nibabel.save(nibabel.Nifti1Image(image.get_fdata(), image.affine, image.header), path)
    else:
        sitk.WriteImage(
            sitk.Compose(mask == 1, mask == 2) if saved_by == "layers" else sitk.ConnectedComponent(mask), path
        )
    assert covidapp.analyze(subsampled_covid_study.scan, lesion_mask=path).lesion_ml == subsampled_covid_study.lesion_ml


@pytest.mark.slow
def test_spacing_override_does_not_shift_user_mask(image, itk_analysis):
    mask, spacing = itk_analysis.to_sitk(), np.multiply(image.GetSpacing()[::-1], (1.2, 1, 1))
    analysis = covidapp.analyze(image, spacing=spacing, lesion_mask=mask)
    np.testing.assert_array_equal(analysis.lesions > 0, itk_analysis.lesions > 0)


def test_lung_and_lesion_labels_are_not_read_as_laterality(covid_slice):
    lung_and_lesion = (covid_slice.lungs > 0).astype(np.uint8) + (covid_slice.lesions > 0)
    analysis = covidapp.analyze(covid_slice.scan, lung_mask=covid_slice.scan.to_input_layout(lung_and_lesion))
    np.testing.assert_array_equal(analysis.lungs, covid_slice.lungs)


@pytest.mark.slow
def test_replaced_source_file_is_not_used_for_identity(scans, tmp_path):
    analyses = []
    for name in ("covid-patient1-date1", "covid-patient2-date2"):
        (tmp_path / "scan.dcm").write_bytes((scans / f"ct-slices/{name}.dcm").read_bytes())
        analyses.append(covidapp.analyze(tmp_path / "scan.dcm"))
    change = covidapp.compare(*analyses)
    assert change.days is None
    assert any("gone or have changed" in warning for warning in change.warnings)
    assert "seg.dcm" not in covidapp.write_case(analyses[0], tmp_path / "out", seg=True)["files"]


def test_with_lesions_boolean_mask_keeps_lesion_types(covid_slice):
    corrected = covid_slice.with_lesions(0, covid_slice.lesions[0] > 0)
    np.testing.assert_array_equal(corrected.lesions, covid_slice.lesions)


def test_empty_user_lesion_mask_on_positive_case_is_flagged(covid_slice):
    analysis = covidapp.analyze(covid_slice.scan, lesion_mask=np.zeros((512, 512), bool))
    assert "mask_misfit" in [flag.code for flag in analysis.flags]
