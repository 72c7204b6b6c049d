"""DICOM SEG, and the other outputs that refer to the input's grid."""

import copy
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import covidapp
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.export.lesion_table import build_lesion_records
from covidapp.export.seg import write_seg
from covidapp.readers.mask import read_aligned_labels
from covidapp.readers.memory import convert_to_scan
from tests.support.phantoms import (
    PIXEL_MM,
    SLICE_SPACING_MM,
    create_chest_phantom,
    create_ct_datasets,
    create_enhanced_dataset,
    create_phantom_masks,
    remove_attributes,
)

HU = create_chest_phantom(8, 96, 128)
MASKS = create_phantom_masks(HU)


def analyze_phantom(datasets, indices=slice(None)):
    """Analyse with the phantom's own masks, of which `datasets` has the slices at `indices`."""
    scan = convert_to_scan(datasets)
    lungs, lesions = (scan.to_input_layout(MASKS[name][indices]) for name in (LUNGS, LESIONS))
    return covidapp.analyze(scan, modality="ct", lungs="watershed", lung_mask=lungs, lesion_mask=lesions)


def create_irregular_series(layout):
    """Return the datasets, and the phantom's slice indices that they have."""
    datasets = create_ct_datasets(HU, flip_rows=layout == "prone", flip_columns=layout == "prone")
    indices = [0, 1, 2, 3, 5, 7] if layout == "gaps" else list(range(len(HU)))
    for index, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[1] += index * (layout == "tilt")
    return [datasets[index] for index in indices], indices


@pytest.fixture(scope="module", params=["prone", "gaps", "tilt"])
def series(request):
    datasets, indices = create_irregular_series(request.param)
    return request.param, datasets, analyze_phantom(datasets, indices)


def test_seg_is_read_back_as_its_masks(series, tmp_path):
    *_, analysis = series
    write_seg(analysis, tmp_path / "seg.dcm")
    for name in (LUNGS, LESIONS):
        np.testing.assert_array_equal(
            read_aligned_labels(analysis.scan, tmp_path / "seg.dcm", name), analysis.masks[name]
        )
    other_scan = convert_to_scan(create_ct_datasets(HU))
    with pytest.raises(covidapp.ScanError, match="another study"):
        read_aligned_labels(other_scan, tmp_path / "seg.dcm", LESIONS)


def test_scan_is_written_on_the_masks_grid_only_where_that_differs(series, tmp_path):
    layout, _, analysis = series
    assert ("scan.nii.gz" in covidapp.write_case(analysis, tmp_path)["files"]) == (layout != "prone")
    if layout != "prone":
        image, lesions = (sitk.ReadImage(tmp_path / name) for name in ("scan.nii.gz", "lesions.nii.gz"))
        # As pyradiomics does. The filter raises unless both lie on one grid.
        statistics = sitk.LabelStatisticsImageFilter()
        statistics.Execute(image, lesions)
        assert statistics.GetMean(1) == pytest.approx(analysis.scan.pixels[analysis.lesions == 1].mean())


def test_lesion_records_match_the_mask_in_patient_space(series):
    _, datasets, analysis = series
    records, native = build_lesion_records(analysis), analysis.to_numpy(LESIONS)
    assert len(records) == analysis.measurements.lesion_count == 2
    for record, side, lesion_type, label in zip(
        sorted(records, key=lambda record: record["side"]),
        ("left", "right"),
        ("consolidation", "ground_glass"),
        (2, 1),
        strict=True,
    ):
        assert (record["side"], record["type"]) == (side, lesion_type)
        assert native[record["k"], record["j"], record["i"]] == label
        slices, rows, columns = np.nonzero(analysis.lesions == label)
        weights = np.array(analysis.scan.slice_mm)[slices]
        assert record["ml"] == pytest.approx(weights.sum() * np.prod(PIXEL_MM) / 1000, abs=1e-3)
        assert record["mean_hu"] == pytest.approx(
            np.average(analysis.scan.pixels[slices, rows, columns], weights=weights)
        )
        assert record["x_mm"] == pytest.approx(np.average(columns, weights=weights) * PIXEL_MM[1], abs=0.01)
        z_mm = np.array([dataset.ImagePositionPatient[2] for dataset in datasets])[slices]
        assert record["z_mm"] == pytest.approx(np.average(z_mm, weights=weights), abs=0.1 * SLICE_SPACING_MM)


def test_lesion_indices_of_rotated_image_refer_to_the_input(covid_slice):
    lesions = np.zeros((512, 512), np.uint8)
    row, column = np.argwhere(covid_slice.lungs[0])[5000]
    lesions[row - 2 : row + 3, column - 2 : column + 3] = 1
    orientation = replace(covid_slice.prepared.orientation, rotation_count=1)
    analysis = replace(
        covid_slice.with_lesions(0, lesions), prepared=replace(covid_slice.prepared, orientation=orientation)
    )
    (record,) = build_lesion_records(analysis)
    assert analysis.to_numpy()[record["k"], record["j"], record["i"]] == 1


def test_seg_of_two_phase_enhanced_ct_refers_to_the_analysed_frames(tmp_path):
    first_phase = create_ct_datasets(HU)
    dataset = create_enhanced_dataset([*copy.deepcopy(first_phase[2:]), *first_phase])
    analysis = analyze_phantom(dataset)
    write_seg(analysis, tmp_path / "seg.dcm")
    frames, frame_numbers = pydicom.dcmread(tmp_path / "seg.dcm").PerFrameFunctionalGroupsSequence, set()
    for frame in frames:
        frame_numbers.add(number := frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber)
        source_position = dataset.PerFrameFunctionalGroupsSequence[number - 1].PlanePositionSequence[0]
        assert frame.PlanePositionSequence[0].ImagePositionPatient == source_position.ImagePositionPatient
    assert frame_numbers == {frame + 1 for _, frame in analysis.scan.dicom_frames}


def test_seg_states_who_made_each_segment_and_codes_consolidation(covid_slice, tmp_path):
    write_seg(replace(covid_slice, provenance=covid_slice.provenance.credit_user([LESIONS])), tmp_path / "seg.dcm")
    segments = {item.SegmentLabel: item for item in pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence}
    assert segments["Right lung"].SegmentAlgorithmType == "AUTOMATIC"
    assert segments["Consolidation"].SegmentAlgorithmType == "MANUAL"
    assert segments["Consolidation"].SegmentedPropertyTypeCodeSequence[0].CodeValue == "95436008"


def test_xray_seg_has_patient_orientation_and_no_zero_spacing(scans, tmp_path):
    dataset = remove_attributes(pydicom.dcmread(scans / "xrays/plain.dcm"), "PatientOrientation")
    dataset.PixelSpacing = [0, 0]
    analysis = covidapp.analyze(dataset)
    write_seg(analysis, tmp_path / "seg.dcm")
    keywords = {element.keyword for element in pydicom.dcmread(tmp_path / "seg.dcm").iterall()}
    assert "PatientOrientation" in keywords
    assert "PixelSpacing" not in keywords
    np.testing.assert_array_equal(read_aligned_labels(analysis.scan, tmp_path / "seg.dcm", LUNGS), analysis.lungs)
