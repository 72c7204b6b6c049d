import csv
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import covidapp
from covidapp import Scan
from covidapp.cli import main
from covidapp.core.labels import Lobe, Lung, Modality
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.measure.severity import compute_lobe_score
from covidapp.models.lobes import LobeModel
from covidapp.models.weights import load_weights
from train.lobes import load_volumes


def test_lobes_partition_lungs_in_anatomical_order(covid_study):
    lobes, measurements = covid_study.masks["lobes"], covid_study.measurements
    np.testing.assert_array_equal(np.digitize(lobes, [1, 4]), covid_study.lungs)
    mean_slice, mean_row = ({lobe: np.nonzero(lobes == lobe)[axis].mean() for lobe in Lobe} for axis in (0, 1))
    assert mean_slice[Lobe.RUL] < mean_slice[Lobe.RML]
    assert mean_slice[Lobe.LUL] < mean_slice[Lobe.LLL]
    assert mean_row[Lobe.RML] < mean_row[Lobe.RUL] < mean_row[Lobe.RLL]
    assert sum(region.lesion_ml for region in measurements.regions.values()) == pytest.approx(covid_study.lesion_ml)
    assert (
        covid_study.severity_25
        == sum(compute_lobe_score(region.involvement_pct) for region in measurements.regions.values())
        > 0
    )
    assert "estimated from each lung's shape" in covid_study.message


@pytest.mark.slow
def test_estimated_lobes_agree_with_radiologists(data):
    model = load_weights().get_model(LobeModel, "lobes", Modality.CT)
    scores = []
    for volume in load_volumes(data, ["val"]):
        predicted = model.segment_lobes(volume.lungs, list(Lung), volume.slice_mm, volume.pixel_mm)
        scores += [compute_dice(predicted == lobe, volume.lobes == lobe) for lobe in Lobe]
    assert np.mean(scores) > 0.86


def test_feet_first_image_stack_has_same_lobes(covid_study):
    scan = covid_study.scan
    stack = covidapp.analyze(
        Scan(np.stack([scan.get_windowed_slice(index) for index in reversed(range(scan.slice_count))]))
    )
    for lobe in Lobe:
        assert compute_dice(stack.masks["lobes"][::-1] == lobe, covid_study.masks["lobes"] == lobe) > 0.85


def test_truncated_lungs_have_no_lobes_or_lobe_score(covid_study):
    scan = covid_study.scan
    truncated = covidapp.analyze(replace(scan, pixels=scan.pixels[:35], slice_mm=scan.slice_mm[:35]))
    assert "lobes" not in truncated.masks
    assert truncated.severity_25 is None
    assert truncated.measurements.regions == {}
    assert {"lungs_cut_off", "no_lobes"} <= {flag.code for flag in truncated.flags}


def test_lobes_are_written_to_csv_mask_and_report(scans, covid_study, tmp_path):
    assert main(["analyze", str(scans / "studies/ct-covid"), "--out", str(tmp_path)]) == 0
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert int(row["severity_25"]) == covid_study.severity_25
    for key, lobe in covid_study.measurements.regions.items():
        assert float(row[f"{key}_involvement_pct"]) == pytest.approx(lobe.involvement_pct, abs=1e-3)
    written = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / row["case"] / "lobes.nii.gz"))
    np.testing.assert_array_equal(written, covid_study.scan.grid.to_stored(covid_study.masks["lobes"]))
    report = (tmp_path / row["case"] / "report.html").read_text()
    assert f"from estimated lobes: {covid_study.severity_25} of 25" in report
    assert "Right middle lobe" in report
