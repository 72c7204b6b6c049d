"""Series selection, and grouping of files into studies when their identifiers are unreliable."""

import copy
import logging
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.uid import generate_uid
from scipy import ndimage

import covidapp
from covidapp import ScanError
from covidapp.export.masks import write_mask
from covidapp.readers import limits
from covidapp.readers.dicom import header
from covidapp.readers.mask import read_aligned_labels
from tests.support.phantoms import (
    PIXEL_MM,
    SLICE_SPACING_MM,
    create_chest_phantom,
    create_ct_datasets,
    create_enhanced_dataset,
    remove_attributes,
    save_datasets,
)

HU = create_chest_phantom(12)
STUDY_UID = "1.2.3.4.5"


def set_attributes(datasets, **values):
    """Set attributes in place. A callable value is called with the index of the dataset."""
    for index, dataset in enumerate(datasets):
        dataset.update({name: value(index) if callable(value) else value for name, value in values.items()})
    return datasets


def assign_unique_uids(datasets, *keywords):
    return set_attributes(datasets, **{keyword: lambda _: generate_uid() for keyword in keywords})


def create_position_function(step_mm, first_z_mm=100):
    return lambda index: [0, 0, round(first_z_mm - index * step_mm, 3)]


def create_vessel_phantom(slice_count):
    hu = create_chest_phantom(slice_count, 192, 192)
    vessels = ndimage.binary_dilation(np.random.default_rng(0).random(hu.shape) < 0.015, np.ones((1, 2, 2)))
    return np.where(vessels & (hu > -900) & (hu < -700), np.int16(0), hu)


def create_abdomen_series():
    hu = create_vessel_phantom(30)
    hu[5:][hu[5:] > -900] = 30
    return set_attributes(
        create_ct_datasets(hu, study_uid=STUDY_UID, series_number=3), SeriesDescription="Chest/abdomen"
    )


def create_cardiac_series():
    return set_attributes(
        create_ct_datasets(create_vessel_phantom(40)[:, 40:150, 60:140], study_uid=STUDY_UID, series_number=3),
        ImagePositionPatient=create_position_function(0.5),
    )


def create_minip_series(**tags):
    datasets = create_ct_datasets(create_chest_phantom(24, 192, 192), study_uid=STUDY_UID, series_number=3)
    return set_attributes(
        datasets, ImagePositionPatient=create_position_function(SLICE_SPACING_MM / 2), BodyPartExamined="CHEST", **tags
    )


def create_derived_series():
    datasets = create_ct_datasets(create_vessel_phantom(24), study_uid=STUDY_UID, series_number=3)
    return set_attributes(
        datasets,
        ImagePositionPatient=create_position_function(SLICE_SPACING_MM / 2),
        ImageType=["DERIVED", "SECONDARY"],
    )


@pytest.mark.parametrize(
    "create_competing_series",
    [
        create_abdomen_series,
        create_cardiac_series,
        create_derived_series,
        create_minip_series,
        lambda: create_minip_series(SeriesDescription="Lung MinIP"),
    ],
)
def test_read_prefers_original_lung_series_to_larger_series(tmp_path, create_competing_series):
    save_datasets(
        create_ct_datasets(create_vessel_phantom(12), study_uid=STUDY_UID) + create_competing_series(), tmp_path
    )
    assert covidapp.read(tmp_path).series_number == 2


def test_read_prefers_thinner_of_two_lung_series(tmp_path):
    thin = set_attributes(create_derived_series(), ImageType=["ORIGINAL", "PRIMARY"])
    save_datasets(create_ct_datasets(create_vessel_phantom(12), study_uid=STUDY_UID) + thin, tmp_path)
    assert covidapp.read(tmp_path).series_number == 3


def test_read_flags_intensity_projection(tmp_path):
    scan = covidapp.read(
        save_datasets(create_minip_series(ImageType=["DERIVED", "SECONDARY", "AXIAL", "MINIP"]), tmp_path)
    )
    assert [flag.code for flag in scan.flags] == ["projection"]


@pytest.mark.parametrize(
    "uid_keywords",
    [["StudyInstanceUID"], ["SeriesInstanceUID"], ["StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"]],
)
def test_read_groups_per_file_uids_despite_duplicate_file(tmp_path, uid_keywords):
    save_datasets(assign_unique_uids(create_ct_datasets(HU), *uid_keywords), tmp_path)
    shutil.copy(tmp_path / "IM3", tmp_path / "IM3 (1)")
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU)


def test_read_groups_per_file_uids_across_directories(tmp_path):
    for dataset in assign_unique_uids(create_ct_datasets(HU), "StudyInstanceUID", "SeriesInstanceUID"):
        save_datasets([dataset], tmp_path / dataset.StudyInstanceUID)
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU)


@pytest.mark.parametrize(
    "different_tags",
    [
        {"PatientID": "OTHER"},
        {"PatientName": "Other^One"},
        {"StudyDate": "20200102"},
        {"ImagePositionPatient": lambda index: [30, 0, 100 - index * SLICE_SPACING_MM]},
        {"ImagePositionPatient": create_position_function(SLICE_SPACING_MM, first_z_mm=99)},
        {"ImagePositionPatient": create_position_function(SLICE_SPACING_MM, first_z_mm=100 - 12 * SLICE_SPACING_MM)},
    ],
)
def test_find_cases_separates_patients_with_per_file_uids(tmp_path, different_tags):
    first, second = (
        assign_unique_uids(create_ct_datasets(hu), "StudyInstanceUID", "SeriesInstanceUID") for hu in (HU, HU + 7)
    )
    save_datasets(
        set_attributes(first, StudyDate="20200101")
        + set_attributes(second, **{"StudyDate": "20200101"} | different_tags),
        tmp_path,
    )
    volumes = [case.read().pixels for case in covidapp.find_cases(tmp_path)]
    assert sorted(np.unique(volume - HU).tolist() for volume in volumes) == [[0], [7]]


def test_read_rejects_two_indistinguishable_scans(tmp_path):
    datasets = assign_unique_uids(
        create_ct_datasets(HU) + create_ct_datasets(HU + 7), "StudyInstanceUID", "SeriesInstanceUID"
    )
    with pytest.raises(ScanError, match="may be of two scans"):
        covidapp.read(save_datasets(datasets, tmp_path))


@pytest.mark.parametrize(
    "tags",
    [{"AcquisitionNumber": 2}, {"InstanceNumber": lambda index: 13 + index}, {}],
    ids=["acquisition number", "continued instance numbers", "restarted instance numbers"],
)
def test_read_drops_overlapping_second_acquisition(tmp_path, tags):
    first = set_attributes(create_ct_datasets(HU), AcquisitionNumber=1)
    second = set_attributes(
        copy.deepcopy(first[2:9]),
        ImagePositionPatient=create_position_function(SLICE_SPACING_MM, first_z_mm=101),
        InstanceNumber=lambda index: index + 1,
    )
    scan = covidapp.read(save_datasets(first + set_attributes(second, **tags), tmp_path))
    np.testing.assert_array_equal(scan.pixels, HU)
    assert [flag.code for flag in scan.flags] == ["other_acquisition"]


@pytest.mark.slow
@given(st.integers(1, 6), st.booleans(), st.integers(0, 10**6))
def test_read_keeps_consecutive_acquisitions_with_any_instance_numbers(
    tmp_path_factory, acquisition_length, shuffled, seed
):
    numbers = np.random.default_rng(seed).permutation(12) if shuffled else range(12)
    datasets = set_attributes(
        create_ct_datasets(HU),
        AcquisitionNumber=lambda index: index // acquisition_length,
        InstanceNumber=lambda index: int(numbers[index]) + 1,
    )
    np.testing.assert_array_equal(covidapp.read(save_datasets(datasets, tmp_path_factory.mktemp("ct"))).pixels, HU)


def test_read_tolerates_rounding_in_geometry_tags(tmp_path):
    datasets = set_attributes(
        create_ct_datasets(HU),
        PixelSpacing=lambda index: [0.745 + (-1) ** index * 1e-4] * 2,
        ImageOrientationPatient=lambda index: [0.9987, 0.05 + (-1) ** index * 1e-4, 0, -0.05, 0.9987, 0],
    )
    np.testing.assert_array_equal(covidapp.read(save_datasets(datasets, tmp_path)).pixels, HU)


@pytest.mark.parametrize("plane", ["coronal", "sagittal"])
def test_non_axial_series_is_resliced_and_mask_round_trips(tmp_path, plane):
    hu = create_chest_phantom(40, 48, 64)
    if plane == "coronal":
        slices, tags = (
            hu.transpose(1, 0, 2),
            {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "PixelSpacing": [SLICE_SPACING_MM, PIXEL_MM[1]]},
        )
        tags["ImagePositionPatient"] = lambda index: [0, round(index * PIXEL_MM[0], 3), 100]
    else:
        slices, tags = (
            hu.transpose(2, 0, 1),
            {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "PixelSpacing": [SLICE_SPACING_MM, PIXEL_MM[0]]},
        )
        tags["ImagePositionPatient"] = lambda index: [round(index * PIXEL_MM[1], 3), 0, 100]
    scan = covidapp.read(save_datasets(set_attributes(create_ct_datasets(slices), **tags), tmp_path / "ct"))
    np.testing.assert_array_equal(scan.pixels, hu)
    assert (scan.slice_mm[0], *scan.pixel_mm) == pytest.approx((SLICE_SPACING_MM, *PIXEL_MM))
    np.testing.assert_array_equal(
        read_aligned_labels(scan, write_mask((hu > 0).astype(np.uint8), scan, {}, tmp_path / "m"), "lesions") > 0,
        hu > 0,
    )


@pytest.mark.parametrize(
    ("patient_orientation", "to_native"),
    [("LF", lambda a: a), ("RF", np.fliplr), ("LH", np.flipud), ("FL", np.transpose), ("FR", lambda a: np.rot90(a))],
)
def test_read_applies_patient_orientation_to_radiograph(tmp_path, patient_orientation, to_native):
    expected = np.random.default_rng(0).integers(0, 256, (40, 50), dtype=np.uint8)
    dataset = remove_attributes(
        create_ct_datasets(HU[:1])[0], "RescaleIntercept", "ImagePositionPatient", "ImageOrientationPatient"
    )
    dataset.set_pixel_data(np.ascontiguousarray(to_native(expected)), "MONOCHROME2", 8)
    dataset.update({"Modality": "DX", "PatientOrientation": list(patient_orientation)})
    scan = covidapp.read(save_datasets([dataset], tmp_path))
    np.testing.assert_array_equal(scan.pixels[0], expected)
    np.testing.assert_array_equal(scan.grid.to_stored(scan.pixels)[0], to_native(expected))


def test_scan_and_mask_paths_may_be_non_utf8(tmp_path):
    directory = tmp_path / os.fsdecode(b"M\xfcller")
    scan = covidapp.read(save_datasets(create_ct_datasets(HU), directory, prefix=os.fsdecode(b"\xe9")))
    np.testing.assert_array_equal(
        read_aligned_labels(scan, write_mask((HU > 0).astype(np.uint8), scan, {}, directory / "m"), "lesions") > 0,
        HU > 0,
    )


def test_find_cases_rejects_oversize_series_without_parsing_all_headers(tmp_path, monkeypatch):
    save_datasets(
        create_ct_datasets(create_chest_phantom(60, 32, 32)) + create_ct_datasets(HU, series_number=3), tmp_path
    )
    monkeypatch.setattr(limits, "MAX_SLICES_AT_512", 40)
    monkeypatch.setattr(limits, "MAX_SLICES", 50)
    parsed, parse = [], header._parse_header
    monkeypatch.setattr(header, "_parse_header", lambda *arguments: parsed.append(1) or parse(*arguments))
    large, small = sorted(covidapp.find_cases(tmp_path), key=lambda case: -len(case.files))
    assert large.problem == "The scan has 60 slices, and the limit is 50."
    assert small.read().slice_count == 12
    assert len(parsed) < 30


def test_concurrent_reads_do_not_warn_or_log_invalid_header_values(tmp_path, caplog):
    with header.disable_dicom_validation():
        save_datasets(
            set_attributes(create_ct_datasets(HU), StudyInstanceUID="CANARY", SpecificCharacterSet="CANARY"), tmp_path
        )
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.DEBUG), ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        assert {scan.slice_count for scan in pool.map(covidapp.read, [tmp_path] * 16)} == {12}
        warnings.warn("still on", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["still on"]
    assert "CANARY" not in caplog.text


@pytest.mark.parametrize("different_tags", [{"PatientSex": "F"}, {"StudyDate": "20210909"}, {}])
def test_find_cases_separates_anonymized_patients_with_same_study_uid(tmp_path, different_tags):
    for name, tags in (("a", {}), ("b", different_tags)):
        save_datasets(
            set_attributes(
                create_ct_datasets(HU, study_uid=STUDY_UID), **{"PatientSex": "M", "StudyDate": "20200301"} | tags
            ),
            tmp_path / name,
        )
    assert [case.input.name for case in covidapp.find_cases(tmp_path)] == ["a", "b"]


@pytest.mark.parametrize(
    "tags",
    [
        {"StudyTime": lambda index: f"1200{index:02}"},
        {"PatientBirthDate": lambda index: "19500101" if index < 7 else ""},
        {"ImagePositionPatient": lambda index: [0, 0, -index - 3 * max(index - 6, 0)]},
        {"ImagePositionPatient": None, "SliceLocation": lambda index: -2.5 * index},
    ],
    ids=["varying study time", "empty birth date", "varying spacing", "slice location only"],
)
def test_read_groups_per_file_uids_despite_varying_tags(tmp_path, tags):
    datasets = assign_unique_uids(
        set_attributes(create_ct_datasets(HU), **tags), "StudyInstanceUID", "SeriesInstanceUID"
    )
    np.testing.assert_array_equal(covidapp.read(save_datasets(datasets, tmp_path)).pixels, HU)


@pytest.mark.parametrize("reacquired_indices", [(0, 11), (0, 1, 10, 11), (5, 6)])
def test_read_keeps_slices_from_later_acquisition_that_fill_gaps(tmp_path, reacquired_indices):
    datasets = set_attributes(create_ct_datasets(HU), AcquisitionNumber=lambda index: 1 + (index in reacquired_indices))
    np.testing.assert_array_equal(covidapp.read(save_datasets(datasets, tmp_path)).pixels, HU)


def test_read_separates_acquisitions_by_time_or_stack_id(tmp_path):
    def create_interleaved_acquisitions():
        datasets = create_ct_datasets(np.stack([HU, HU + 7], axis=1).reshape(-1, *HU.shape[1:])[:-1])
        return set_attributes(datasets, ImagePositionPatient=create_position_function(SLICE_SPACING_MM / 2))

    save_datasets(
        set_attributes(create_interleaved_acquisitions(), AcquisitionTime=lambda index: f"10{5 * (index % 2):02}00"),
        tmp_path / "timed",
    )
    merged = create_enhanced_dataset(create_interleaved_acquisitions())
    for index, frame in enumerate(merged.PerFrameFunctionalGroupsSequence):
        frame.FrameContentSequence = set_attributes([type(frame)()], StackID=str(1 + index % 2))
    save_datasets([merged], tmp_path / "stacked")
    for name in ("timed", "stacked"):
        np.testing.assert_array_equal(covidapp.read(tmp_path / name).pixels, HU)


def test_read_merges_enhanced_series_from_two_files(tmp_path):
    datasets = create_ct_datasets(HU)
    np.testing.assert_array_equal(
        covidapp.read(
            save_datasets([create_enhanced_dataset(datasets[:6]), create_enhanced_dataset(datasets[6:])], tmp_path)
        ).pixels,
        HU,
    )


def test_read_prefers_cropped_lung_series_to_projection(tmp_path):
    save_datasets(
        create_ct_datasets(create_vessel_phantom(12)[:, :, 25:-30], study_uid=STUDY_UID)
        + create_minip_series(SeriesDescription="MinIP"),
        tmp_path,
    )
    assert covidapp.read(tmp_path).series_number == 2
