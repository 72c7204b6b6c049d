"""Scans that contradict their headers, or cover only part of the lungs."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import covidapp
from covidapp import Scan
from covidapp.core.morphology import create_ellipse_mask, dilate_mask
from covidapp.core.resample import resize_image


def analyze_with_pixels(analysis, pixels):
    return covidapp.analyze(replace(analysis.scan, pixels=np.ascontiguousarray(pixels)))


def get_flag_codes(analysis):
    return {flag.code for flag in analysis.flags}


def analyze_with_airless_region(analysis, region):
    dilated = np.stack([dilate_mask(mask, 7) for mask in region]) & (analysis.scan.pixels < -100)
    noise = np.random.default_rng(0).normal(30, 15, region.shape).astype(np.int16)
    return analyze_with_pixels(analysis, np.where(dilated, noise, analysis.scan.pixels))


@pytest.mark.parametrize(
    "lobes", [[1], [3], [4], [4, 5]], ids=["right upper", "right lower", "left upper", "left lung"]
)
def test_airless_lobe_is_segmented_as_consolidation(healthy_study, lobes):
    region = np.isin(healthy_study.masks["lobes"], lobes)
    analysis = analyze_with_airless_region(healthy_study, region)
    assert analysis.verdict == "abnormal"
    assert (analysis.lesions[region] == 2).mean() > 0.5


@pytest.mark.parametrize("axis", [1, 2], ids=["front to back", "left to right"])
def test_flipped_volume_has_unknown_laterality(subsampled_covid_study, axis):
    analysis = analyze_with_pixels(subsampled_covid_study, np.flip(subsampled_covid_study.scan.pixels, axis))
    assert analysis.measurements.right.involvement_pct is None
    assert analysis.measurements.left.lung_ml is None
    assert "sides_unknown" in get_flag_codes(analysis)
    assert "lobes" not in analysis.masks
    assert analysis.involvement_pct == pytest.approx(subsampled_covid_study.involvement_pct, rel=0.1)


def test_reversed_slice_order_is_corrected(subsampled_covid_study):
    analysis = analyze_with_pixels(subsampled_covid_study, subsampled_covid_study.scan.pixels[::-1])
    assert "head_end_corrected" in get_flag_codes(analysis)
    assert analysis.measurements.left.thirds_pct == pytest.approx(
        subsampled_covid_study.measurements.left.thirds_pct, abs=0.5
    )
    assert analysis.severity_25 == subsampled_covid_study.severity_25


@pytest.mark.parametrize(("pixel_scale", "slice_scale"), [(1, 1 / 8), (1, 3), (1000, 1000), (0.1, 0.1)])
def test_implausible_spacing_gives_percentages_without_volumes(subsampled_covid_study, pixel_scale, slice_scale):
    scan = subsampled_covid_study.scan
    rescaled = replace(
        scan,
        pixel_mm=tuple(pixel_scale * mm for mm in scan.pixel_mm),
        slice_mm=tuple(slice_scale * mm for mm in scan.slice_mm),
    )
    analysis = covidapp.analyze(rescaled)
    assert analysis.lung_ml is None
    assert "implausible_size" in get_flag_codes(analysis)
    assert analysis.review
    assert analysis.involvement_pct == pytest.approx(subsampled_covid_study.involvement_pct, rel=0.05)


def test_pediatric_spacing_keeps_volumes(subsampled_covid_study):
    scan = subsampled_covid_study.scan
    child = replace(
        scan, pixel_mm=tuple(mm / 2 for mm in scan.pixel_mm), slice_mm=tuple(mm / 2 for mm in scan.slice_mm)
    )
    assert covidapp.analyze(child).lung_ml == pytest.approx(subsampled_covid_study.lung_ml / 8, rel=0.03)


@pytest.mark.parametrize("shape", ["square", "round"])
def test_narrow_field_of_view_prevents_normal_verdict(healthy_study, shape):
    pixels = healthy_study.scan.pixels
    narrow = (
        pixels[:, 120:380, 140:380]
        if shape == "square"
        else np.where(create_ellipse_mask((512, 512), 0.5), pixels, -2000)
    )
    analysis = analyze_with_pixels(healthy_study, narrow.astype(np.int16))
    assert "lungs_cut_off" in get_flag_codes(analysis)
    assert analysis.verdict != "normal"


@pytest.mark.parametrize("window", [(-160, 240), (-125, 225), (-500, 1300)])
def test_soft_tissue_window_is_reported_and_uncertain(healthy_study, subsampled_covid_study, window):
    for scan, index in [
        (study.scan, index) for study in (healthy_study, subsampled_covid_study) for index in (8, 15, 22)
    ]:
        try:
            analysis = covidapp.analyze(Scan(scan.get_windowed_slice(index, window)[None]))
        except covidapp.ScanError as error:
            message = str(error)
        else:
            message = analysis.message
            assert analysis.verdict == "uncertain"
            assert not analysis.prepared.orientation.is_inverted
        assert "soft-tissue window" in message


@pytest.mark.parametrize(("panel_level", "side"), [(45, 760), (225, 560)])
def test_xray_in_screenshot_matches_original(scans, panel_level, side):
    grayscale = resize_image(covidapp.read(scans / "xrays/plain.dcm").get_windowed_slice(0), (side, side))
    screen = np.full((1080, 1920), panel_level, np.uint8)
    screen[90:1040, 330:1600] = 0
    screen[150 : 150 + side, 600 : 600 + side] = grayscale
    for row in range(40, 1060, 45):
        for x in (15, 1630):
            cv2.putText(screen, f"Series {row}  Chest PA", (x, row), 0, 0.7, 255 - panel_level, 1, cv2.LINE_AA)
    screen[300:420, 100:220] = resize_image(grayscale, (120, 120))
    expected, actual = (covidapp.analyze(Scan(image[None])) for image in (grayscale, screen))
    assert actual.modality == "xray"
    assert actual.verdict == expected.verdict
    assert actual.involvement_pct == pytest.approx(expected.involvement_pct, abs=5)
    assert np.count_nonzero(actual.lungs[0, 150 : 150 + side, 600 : 600 + side]) == pytest.approx(
        np.count_nonzero(expected.lungs), rel=0.05
    )


@pytest.mark.parametrize("thin_count", [16, 66])
def test_volumes_are_robust_to_slice_spacing(covid_study, thin_count):
    pixels = covid_study.scan.pixels
    interpolated = [
        pixels[index] * (1 - fraction) + pixels[index + 1] * fraction
        for index in range(thin_count)
        for fraction in (0, 0.25, 0.5, 0.75)
    ]
    slice_mm = (1.0,) * len(interpolated) + (4.0,) * (len(pixels) - thin_count)
    scan = replace(
        covid_study.scan, pixels=np.int16([*interpolated, *pixels[thin_count:]]), slice_mm=slice_mm, dicom_frames=()
    )
    analysis = covidapp.analyze(scan)
    assert analysis.lesion_ml == pytest.approx(covid_study.lesion_ml, rel=0.1)
    assert analysis.lung_ml == pytest.approx(covid_study.lung_ml, rel=0.02)
