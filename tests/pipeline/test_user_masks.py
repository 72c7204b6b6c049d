import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import covidapp
from covidapp.cli import main
from covidapp.core.files import compute_sha256
from covidapp.core.flags import FlagCode
from covidapp.core.labels import LESIONS, LOBES, LUNGS, Lobe, PredictedLabel
from covidapp.export.methods_section import build_methods_paragraph
from covidapp.export.report import render_report
from covidapp.models.weights import get_bundled_weights_directory
from covidapp.pipeline.run import apply_corrections
from covidapp.pipeline.user_lobes import fit_lobes_to_lungs
from covidapp.pipeline.verdict import ClassificationResult
from tests.support.phantoms import create_chest_phantom, create_phantom_masks


def list_codes(analysis):
    return [flag.code for flag in analysis.flags]


def test_unchanged_masks_are_credited_to_the_model(covid_slice):
    analysis = covidapp.analyze(
        covid_slice.scan, lung_mask=covid_slice.to_numpy(LUNGS), lesion_mask=covid_slice.to_numpy(LESIONS)
    )
    assert analysis.to_row() == covid_slice.to_row()


def test_only_changed_mask_is_credited_to_the_user(covid_slice):
    lesions = covid_slice.to_numpy(LESIONS)
    lesions[..., :256] = 0
    row = covidapp.analyze(covid_slice.scan, lung_mask=covid_slice.to_numpy(LUNGS), lesion_mask=lesions).to_row()
    assert (row["segmenter"], row["lung_segmenter"]) == ("own", "unet")


def test_lung_mask_with_another_organ_is_rejected(covid_slice):
    lungs = covid_slice.to_numpy(LUNGS)
    lungs[..., :60, :60] = 7
    with pytest.raises(covidapp.ScanError, match="label 7 lies outside the lungs"):
        covidapp.analyze(covid_slice.scan, lung_mask=lungs)


@pytest.mark.parametrize(
    ("involvement_pct", "is_edited", "expected"),
    [(0.2, True, "normal"), (1, True, "uncertain"), (1, False, "normal"), (5.1, False, "uncertain")],
)
def test_marked_slice_is_not_normal(covid_slice, involvement_pct, is_edited, expected):
    lesions, lung_indices = np.zeros_like(covid_slice.lesions), np.flatnonzero(covid_slice.canonical_masks[LUNGS])
    lesions.flat[lung_indices[: round(len(lung_indices) * involvement_pct / 100)]] = 1
    analysis = replace(
        covid_slice,
        canonical_masks={**covid_slice.canonical_masks, LESIONS: lesions},
        classification=ClassificationResult(PredictedLabel.NORMAL, {"normal": 0.9}),
        edited_slices=(0,) * is_edited,
    )
    assert analysis.verdict == expected


def test_lobe_mask_replaces_estimated_lobes_in_every_score(subsampled_covid_study):
    study = subsampled_covid_study
    lobes = study.masks[LOBES].copy()
    lobes[(lobes == Lobe.LUL) & (np.arange(study.slices) > 0.4 * study.slices)[:, None, None]] = Lobe.LLL
    lungmask_lobes = np.array([0, 3, 4, 5, 1, 2], np.uint8)[study.scan.to_input_layout(lobes)]
    analysis = covidapp.analyze(study.scan, lobe_mask=lungmask_lobes)
    np.testing.assert_array_equal(analysis.masks[LOBES], lobes)
    expected_pct = 100 * np.mean(study.lesions[lobes == Lobe.LLL] > 0)
    assert analysis.to_row()["lll_involvement_pct"] == pytest.approx(expected_pct, abs=1e-3)
    assert set(list_codes(analysis)) ^ set(list_codes(study)) == {FlagCode.OWN_MASKS, FlagCode.LOBES_ESTIMATED}
    assert not re.search("estimated lobe", render_report(analysis, ""), re.IGNORECASE)
    lungs = analysis.canonical_masks[LUNGS] * (np.arange(study.slices) != 10)[:, None, None]
    edited = apply_corrections(analysis, {LUNGS: lungs}, [10], analysis.provenance.reload_weights())
    np.testing.assert_array_equal(edited.masks[LOBES], lobes * (lungs > 0))


def test_lobe_mask_needs_a_study(covid_slice):
    with pytest.raises(covidapp.ScanError, match="needs a CT study"):
        covidapp.analyze(covid_slice.scan, lobe_mask=covid_slice.to_numpy(LUNGS))


def test_lung_outside_the_lobes_gets_the_nearest_lobe():
    masks = create_phantom_masks(create_chest_phantom(12))
    lobes = masks[LOBES] * (np.arange(48) < 30)[:, None]
    lobes[0], lobes[5, :2] = 0, Lobe.RML
    np.testing.assert_array_equal(fit_lobes_to_lungs(lobes, masks[LUNGS]), masks[LOBES])


@pytest.mark.slow
def test_probability_map_agrees_with_the_mask(scans, covid_slice, tmp_path):
    path = scans / "ct-slices/covid-patient1-date2.dcm"
    assert main(["analyze", str(path), "--out", str(tmp_path), "--probabilities"]) == 0
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    probability = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / row["case"] / "lesion_probability.nii.gz"))
    lungs, lesions = (covid_slice.to_numpy(name) > 0 for name in (LUNGS, LESIONS))
    assert not probability[~lungs].any()
    assert np.mean((probability > 0.5)[lungs] == lesions[lungs]) > 0.9
    assert len(np.unique(probability)) > 100
    assert main(["score", str(tmp_path), str(tmp_path / row["case"])]) == 0
    assert main(["analyze", str(path), "--out", str(tmp_path), "--probabilities", "--segmenter", "saliency"]) == 2


@pytest.mark.slow
def test_methods_paragraph_states_fine_tuning(covid_slice, tmp_path):
    bundled_directory = get_bundled_weights_directory()
    manifest = json.loads((bundled_directory / "manifest.json").read_bytes())
    for path in bundled_directory.glob("*.onnx"):
        (tmp_path / path.name).symlink_to(path)
    # Appending the ONNX field doc_string changes the checksum, and nothing else.
    (tmp_path / "ct-unet.onnx").unlink()
    (tmp_path / "ct-unet.onnx").write_bytes((bundled_directory / "ct-unet.onnx").read_bytes() + b"\x32\x01x")
    entry = next(
        item for item in manifest["models"] if (item["spec"]["name"], item["spec"]["modality"]) == ("unet", "ct")
    )
    entry["training"]["parents"] = [{"role": "initial weights", "name": "ct-unet", "sha256": entry["sha256"]}]
    entry["sha256"] = compute_sha256(tmp_path / "ct-unet.onnx")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    analysis, expected_id = (
        covidapp.analyze(covid_slice.scan, weights=tmp_path),
        compute_sha256(tmp_path / "manifest.json")[:12],
    )
    assert f"ct-unet was fine-tuned (weights id {expected_id})" in build_methods_paragraph(analysis)
    assert analysis.to_row()["weights_id"] == expected_id
    assert "fine-tuned" not in build_methods_paragraph(covid_slice)


def test_scan_given_as_its_own_mask_is_rejected(scans, tmp_path, capsys):
    path = str(scans / "ct-slices/hu-plus-1024.tif")
    assert main(["analyze", path, "--lesion-mask", path, "--out", str(tmp_path)]) == 1
    assert "It is a scan, and not a mask." in capsys.readouterr().out
