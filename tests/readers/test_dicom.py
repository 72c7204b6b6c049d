import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid
from pydicom.fileset import FileSet

import covidapp
from covidapp import ScanError
from covidapp.readers.dicom.decode import decode_frames
from covidapp.readers.dicom.header import read_header
from tests.support.phantoms import (
    PIXEL_MM,
    SLICE_SPACING_MM,
    compress_jpeg_lossless,
    create_chest_phantom,
    create_ct_datasets,
    create_enhanced_dataset,
    remove_attributes,
    save_datasets,
)

HU = create_chest_phantom()


def assert_equals_phantom(scan):
    np.testing.assert_array_equal(scan.pixels, HU)
    assert scan.units == "HU"
    assert scan.pixel_mm == pytest.approx(PIXEL_MM)
    assert scan.slice_mm == pytest.approx([SLICE_SPACING_MM] * len(HU))


@pytest.mark.parametrize("flip_rows", [False, True])
@pytest.mark.parametrize("flip_columns", [False, True])
def test_read_reorients_any_patient_position_and_matches_itk_geometry(tmp_path, flip_rows, flip_columns):
    scan = covidapp.read(
        save_datasets(create_ct_datasets(HU, flip_rows=flip_rows, flip_columns=flip_columns), tmp_path)
    )
    assert_equals_phantom(scan)
    itk_image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    np.testing.assert_array_equal(scan.grid.to_stored(scan.pixels), sitk.GetArrayFromImage(itk_image))
    assert (*scan.grid.origin, *scan.grid.spacing, *scan.grid.direction) == pytest.approx(
        (*itk_image.GetOrigin(), *itk_image.GetSpacing(), *itk_image.GetDirection())
    )


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, uid.ExplicitVRBigEndian]
)
def test_read_decodes_transfer_syntax(tmp_path, syntax):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        if syntax.is_compressed:
            dataset.compress(syntax)
        elif not syntax.is_little_endian:
            dataset.PixelData = dataset.pixel_array.astype(">u2").tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
    assert_equals_phantom(covidapp.read(save_datasets(datasets, tmp_path)))


def test_read_accepts_files_without_preamble(tmp_path):
    for index, dataset in enumerate(create_ct_datasets(HU)):
        del dataset.file_meta
        pydicom.dcmwrite(tmp_path / str(index), dataset, implicit_vr=True)
    assert_equals_phantom(covidapp.read(tmp_path))


def test_read_sorts_enhanced_frames_by_position(tmp_path):
    datasets = create_ct_datasets(HU)
    assert_equals_phantom(
        covidapp.read(save_datasets([create_enhanced_dataset(datasets[1::2] + datasets[::2])], tmp_path))
    )


@pytest.mark.parametrize("modality", ["", "DX", "OT"])
def test_read_ignores_incorrect_modality_tag(tmp_path, modality):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        dataset.Modality = modality
    assert_equals_phantom(covidapp.read(save_datasets(datasets, tmp_path)))


def test_read_finds_nested_slices_and_skips_dicomdir_and_previews(tmp_path):
    file_set = FileSet()
    for dataset in create_ct_datasets(HU):
        dataset.update({"StudyDate": "20200101", "StudyTime": "1200", "StudyID": "1"})
        file_set.add(dataset)
    file_set.write(tmp_path)
    series = next(tmp_path.rglob("IM*")).parent
    (series / "more").mkdir()
    next(series.glob("IM*")).rename(series / "more/moved")
    (tmp_path / "README.txt").write_text("hello")
    for directory in (tmp_path, series):
        Image.new("L", (64, 64)).save(directory / "preview.png")
    assert_equals_phantom(covidapp.read(tmp_path))


def test_read_selects_axial_series_unless_another_is_requested(tmp_path):
    study_uid = uid.generate_uid()
    localizer, dose_report = (
        create_ct_datasets(create_chest_phantom(1, 64, 64), study_uid=study_uid, series_number=number)[0]
        for number in (1, 99)
    )
    localizer.update(
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    )
    remove_attributes(
        dose_report, "ImagePositionPatient", "ImageOrientationPatient", "RescaleIntercept", "RescaleSlope"
    )
    coronal = create_ct_datasets(create_chest_phantom(12), study_uid=study_uid, series_number=4)
    for index, dataset in enumerate(coronal):
        dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": [0, index, 0]})
    save_datasets(
        [
            localizer,
            dose_report,
            *coronal,
            *create_ct_datasets(HU, study_uid=study_uid),
            *create_ct_datasets(HU[:5], study_uid=study_uid, series_number=3),
        ],
        tmp_path,
    )
    scan = covidapp.read(tmp_path)
    assert_equals_phantom(scan)
    assert scan.flags[0].sentence.startswith("This is series 2 (8 images)")
    assert covidapp.read(tmp_path, series=3).slice_count == 5
    for number, message in ((4, "not axial"), (7, "no series 7")):
        with pytest.raises(ScanError, match=message):
            covidapp.read(tmp_path, series=number)


def test_read_drops_duplicate_positions(tmp_path):
    datasets = create_ct_datasets(HU)
    scan = covidapp.read(save_datasets(datasets + datasets[2:4], tmp_path))
    assert_equals_phantom(scan)
    assert "2 of the images repeat" in scan.flags[0].sentence


def test_read_sorts_by_instance_number_without_positions_or_uids(tmp_path):
    keywords = ("ImagePositionPatient", "ImageOrientationPatient", "StudyInstanceUID", "SeriesInstanceUID")
    scan = covidapp.read(
        save_datasets([remove_attributes(dataset, *keywords) for dataset in create_ct_datasets(HU)], tmp_path)
    )
    np.testing.assert_array_equal(scan.grid.to_stored(scan.pixels), HU)
    assert scan.slice_mm is None
    assert not scan.is_head_first


def test_read_merges_files_with_unique_series_uids(tmp_path):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        dataset.SeriesInstanceUID = uid.generate_uid()
    assert_equals_phantom(covidapp.read(save_datasets(datasets, tmp_path)))


def test_read_flags_slice_gaps_and_includes_them_in_spacing(tmp_path):
    datasets = create_ct_datasets(HU)
    scan = covidapp.read(save_datasets(datasets[:3] + datasets[5:], tmp_path))
    assert sum(scan.slice_mm) == pytest.approx(len(HU) * SLICE_SPACING_MM)
    assert "gaps of up to 7.5 mm" in scan.flags[0].sentence


def test_read_flags_gantry_tilt_and_corrects_spacing(tmp_path):
    datasets = create_ct_datasets(HU)
    for dataset in datasets:
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 0.96, 0.28]
    scan = covidapp.read(save_datasets(datasets, tmp_path))
    assert scan.slice_mm[0] == pytest.approx(0.96 * SLICE_SPACING_MM)
    assert "tilted by 16°" in scan.flags[0].sentence


def test_find_cases_separates_directories_with_identical_uids(tmp_path):
    shutil.copytree(save_datasets(create_ct_datasets(HU), tmp_path / "first"), tmp_path / "second")
    cases = list(covidapp.find_cases(tmp_path))
    assert [case.input.name for case in cases] == ["first", "second"]
    assert_equals_phantom(cases[1].read())


def test_find_cases_includes_raster_image_next_to_study_directory(tmp_path):
    save_datasets(create_ct_datasets(HU), tmp_path / "study")
    Image.new("L", (64, 64)).save(tmp_path / "xray.png")
    assert [case.input.name for case in covidapp.find_cases(tmp_path)] == ["study", "xray.png"]


@pytest.mark.parametrize("retained_fraction", [0.05, 0.5, 0.99])
@pytest.mark.parametrize("compressed", [False, True])
def test_read_rejects_truncated_dicom(tmp_path, retained_fraction, compressed):
    datasets = create_ct_datasets(HU[:1])
    if compressed:
        datasets[0].compress(uid.RLELossless)
    file = save_datasets(datasets, tmp_path) / "IM0"
    file.write_bytes(file.read_bytes()[: int(retained_fraction * file.stat().st_size)])
    with pytest.raises(ScanError, match="truncated"):
        covidapp.read(file)


def test_read_flags_unreadable_slice(tmp_path):
    (save_datasets(create_ct_datasets(HU), tmp_path) / "IM3").write_bytes(b"")
    assert "1 of the files among the slices could not be read" in covidapp.read(tmp_path).flags[-1].sentence


def test_read_applies_window_and_inversion_to_monochrome1_radiograph(tmp_path):
    expected = np.tile(np.linspace(0, 255, 64).round(), (64, 1))
    dataset = remove_attributes(
        create_ct_datasets(HU[:1])[0],
        "RescaleIntercept",
        "RescaleSlope",
        "ImagePositionPatient",
        "ImageOrientationPatient",
    )
    dataset.set_pixel_data((3040 - 8 * expected).astype(np.uint16), "MONOCHROME1", 12)
    dataset.update({"Modality": "CR", "WindowCenter": 2020, "WindowWidth": 2040})
    np.testing.assert_allclose(
        covidapp.read(save_datasets([dataset], tmp_path)).get_windowed_slice(0), expected, atol=1
    )


def test_read_derives_spacing_of_real_study_from_positions(scans):
    scan = covidapp.read(scans / "studies/ct-pneumonia")
    assert scan.slice_count == 33
    assert scan.units == "HU"
    assert scan.slice_mm[0] == pytest.approx(8)


@pytest.mark.parametrize(
    "syntax", [pydicom.uid.ImplicitVRLittleEndian, pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.JPEGLosslessSV1]
)
@pytest.mark.parametrize(
    ("signed", "bits", "intercept"),
    [(False, 12, -1024), (False, 16, -1024), (True, 12, -1024), (True, 16, -1024), (True, 16, 0)],
)
def test_direct_pixel_reader_matches_gdcm(tmp_path, monkeypatch, syntax, signed, bits, intercept):
    (dataset,) = create_ct_datasets(HU[:1])
    low = -(2 ** (bits - 1)) if signed else 0
    values = np.random.default_rng(0).integers(low, low + 2**bits, (40, 48)).astype(np.int16 if signed else np.uint16)
    dataset.set_pixel_data(values, "MONOCHROME2", bits)
    if syntax.is_compressed:
        compress_jpeg_lossless(dataset)
    dataset.file_meta.TransferSyntaxUID, dataset.RescaleIntercept = syntax, intercept
    header = read_header(save_datasets([dataset], tmp_path) / "IM0")
    gdcm_result = decode_frames(replace(header, pixel_data=None).list_frames())
    monkeypatch.delattr("SimpleITK.ReadImage")
    direct_result = decode_frames(header.list_frames())
    np.testing.assert_array_equal(direct_result, gdcm_result, strict=True)
    np.testing.assert_array_equal(direct_result[0], (values.astype(int) + intercept).clip(-32768, 32767))


@pytest.mark.parametrize("retained_fraction", [0.01, 0.5, 0.95])
def test_read_rejects_jpeg_lossless_stream_that_ends_early(tmp_path, retained_fraction):
    dataset = compress_jpeg_lossless(create_ct_datasets(HU[:1])[0])
    (stream,) = pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)
    dataset.PixelData = pydicom.encaps.encapsulate([stream[: int(retained_fraction * len(stream))]])
    with pytest.raises(covidapp.ScanError, match="damaged"):
        covidapp.read(save_datasets([dataset], tmp_path))
