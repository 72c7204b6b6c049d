import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import covidapp
from covidapp.core.morphology import create_ellipse_mask
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, create_enhanced_dataset, save_datasets

HU = create_chest_phantom()
FIELD_OF_VIEW = create_ellipse_mask(HU.shape[1:], 1.1)


def get_flag_codes(scan):
    return [flag.code for flag in scan.flags]


def create_datasets_with_intercept(intercept):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        dataset.RescaleIntercept = intercept
    return datasets


@pytest.mark.parametrize("intercept", [-1100 - 1024, -2200])
def test_read_corrects_and_flags_wrong_intercept(tmp_path, intercept):
    datasets = create_datasets_with_intercept(-1100)
    for dataset, hu in zip(datasets, HU, strict=True):
        dataset.set_pixel_data((hu + 1100 + (intercept + 1100)).astype(np.int16), "MONOCHROME2", 16)
    scan = covidapp.read(save_datasets(datasets, tmp_path))
    assert np.abs(scan.pixels - HU).max() <= 76
    assert get_flag_codes(scan) == ["hu_corrected"]


def test_read_corrects_intercept_applied_twice(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(HU[::-1] - 1024), tmp_path / "a.nii")
    scan = covidapp.read(tmp_path)
    np.testing.assert_array_equal(scan.pixels, HU)
    assert get_flag_codes(scan) == ["hu_corrected"]


@pytest.mark.parametrize("slope", [0.25, 2, 10])
def test_read_treats_wrong_slope_as_grayscale(tmp_path, slope):
    datasets = create_datasets_with_intercept(-1100 if slope < 1 else -1100 * slope)
    for dataset in datasets:
        dataset.RescaleSlope = slope
    scan = covidapp.read(save_datasets(datasets, tmp_path))
    assert scan.units == "grey"
    assert get_flag_codes(scan) == ["implausible_values"]


@pytest.mark.parametrize("first_rescale_index", [0, 1])
def test_read_applies_per_frame_rescale(tmp_path, first_rescale_index):
    datasets, rescales = create_ct_datasets(HU // 2 * 2), ([(1, -1100), (2, -1800)] * 5)[first_rescale_index:]
    for dataset, hu, (slope, intercept) in zip(datasets, HU // 2 * 2, rescales, strict=False):
        dataset.set_pixel_data(((hu - intercept) // slope).astype(np.uint16), "MONOCHROME2", 16)
    merged = create_enhanced_dataset(datasets)
    shared = merged.SharedFunctionalGroupsSequence[0].pop("PixelValueTransformationSequence").value[0]
    for frame, (slope, intercept) in zip(merged.PerFrameFunctionalGroupsSequence, rescales, strict=False):
        frame.PixelValueTransformationSequence = [type(shared)()]
        frame.PixelValueTransformationSequence[0].update({"RescaleSlope": slope, "RescaleIntercept": intercept})
    np.testing.assert_array_equal(covidapp.read(save_datasets([merged], tmp_path)).pixels, HU // 2 * 2)


@pytest.mark.parametrize("padding", [-32768, -3024, 0, 3071, 32767])
def test_read_converts_any_padding_value_to_air(tmp_path, padding):
    sitk.WriteImage(sitk.GetImageFromArray(np.where(FIELD_OF_VIEW, HU, np.int16(padding))[::-1]), tmp_path / "a.nii")
    scan = covidapp.read(tmp_path)
    np.testing.assert_array_equal(scan.pixels[:, FIELD_OF_VIEW], HU[:, FIELD_OF_VIEW])
    assert scan.units == "HU"
    assert scan.pixels[:, ~FIELD_OF_VIEW].max() <= -1024


def test_read_recovers_negative_hu_saved_as_unsigned(tmp_path):
    Image.fromarray(HU[0].view(np.uint16)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels[0], HU[0])


def test_read_corrects_slices_without_rescale(tmp_path):
    datasets = create_ct_datasets(HU)
    for dataset in datasets[3:5]:
        del dataset.RescaleIntercept, dataset.RescaleSlope
    scan = covidapp.read(save_datasets(datasets, tmp_path))
    np.testing.assert_array_equal(scan.pixels, HU)
    assert get_flag_codes(scan) == ["hu_corrected"]


def test_read_does_not_invert_monochrome1_hu(tmp_path):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        dataset.PhotometricInterpretation = "MONOCHROME1"
    np.testing.assert_array_equal(covidapp.read(save_datasets(datasets, tmp_path)).pixels, HU)


def test_read_removes_offset_of_1000(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(HU[::-1] + 1000), tmp_path / "a.nii")
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU)


@pytest.mark.parametrize("values", [HU + 130, HU.clip(min=-700)], ids=["shifted", "clipped"])
def test_read_flags_hu_without_air(tmp_path, values):
    assert get_flag_codes(covidapp.read(save_datasets(create_ct_datasets(values), tmp_path))) == ["implausible_values"]
