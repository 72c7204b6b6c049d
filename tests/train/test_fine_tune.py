import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import covidapp
from covidapp.core.labels import Modality
from covidapp.errors import DataError
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.models.weights import ModelRegistry, load_weights
from train.cli import main
from train.data import images
from train.data.dataset import group_by_scan, load_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def user_dataset(scans, covid_study, tmp_path_factory):
    """A DICOM directory and NIfTI volumes, with model-labelled masks."""
    directory = tmp_path_factory.mktemp("user")
    (directory / "c").mkdir()
    # The evaluation analyzes each slice of a healthy study separately, so every third one is enough.
    for file, _ in covidapp.read(scans / "studies/ct-normal").dicom_frames[::3]:
        shutil.copyfile(file, directory / "c" / file.name)
    sitk.WriteImage(covidapp.analyze(directory / "c").to_sitk(), directory / "c-lesions.nrrd")
    volume = covid_study.scan.grid.to_sitk_image(covid_study.scan.grid.to_stored(covid_study.scan.pixels))
    for name, start in (("a", 0), ("b", 3)):
        sitk.WriteImage(volume[:, :, start::6], directory / f"{name}.nii")
        sitk.WriteImage(covid_study.to_sitk()[:, :, start::6], directory / f"{name}-lesions.nii.gz")
    (directory / "manifest.csv").write_text(
        "image,lesion,split,label,modality\na.nii,a-lesions.nii.gz,train,covid,ct\nb.nii,b-lesions.nii.gz,val,covid,ct\n"
        "c,c-lesions.nrrd,test,normal,ct\nd.nii,b-lesions.nii.gz,test,covid,ct\n"
    )
    shutil.copyfile(directory / "b.nii", directory / "d.nii")
    return directory


def test_volume_is_split_into_slices_with_spacing_and_lesion_types(user_dataset, covid_study, tmp_path):
    records = group_by_scan(load_records(user_dataset, Modality.CT, tmp_path))[0]
    lesions = np.stack([images.load_mask(record, record.lesion_path) for record in records])
    np.testing.assert_array_equal(lesions[::-1], covid_study.lesions[::-1][::6])
    assert set(np.unique(lesions)) == {0, 1, 2}
    assert records[0].slice_mm == pytest.approx(6 * covid_study.scan.slice_mm[0], rel=0.05)


def test_load_records_names_a_mask_of_another_volume(user_dataset, tmp_path):
    (tmp_path / "manifest.csv").write_text(
        f"image,lung,split\n{user_dataset}/c,{user_dataset}/a-lesions.nii.gz,train\n"
    )
    with pytest.raises(DataError, match=r"line 2: the lung mask a-lesions\.nii\.gz cannot be used"):
        load_records(tmp_path, Modality.CT, tmp_path)


def test_fine_tune_changes_only_the_trained_model_of_the_starting_weights(user_dataset, tmp_path, capsys):
    base = ModelRegistry(shutil.copytree(load_weights().directory, tmp_path / "mine"))
    del base.manifest.models["xray-light"]
    classifier = base.manifest.models["ct-default"]
    calibration = replace(classifier.calibration, involvement_offset_pct=0.123)
    base.manifest.models["ct-default"] = replace(classifier, calibration=calibration)
    base.manifest.save(base.directory / "manifest.json")
    arguments = ["fine-tune", "--data", str(user_dataset), "--runs", str(tmp_path), "--epochs", "1", "--samples", "8"]
    assert main([*arguments, "--start-from", str(base.directory)]) == 0
    report = capsys.readouterr().out
    for expected in ("Fine-tuned: ct-unet.", "stay as they are", "| Before | After |"):
        assert expected in report
    models, base_models = dict(load_weights(tmp_path / "weights").manifest.models), dict(base.manifest.models)
    tuned, start = models.pop("ct-unet"), base_models.pop("ct-unet")
    assert models == base_models
    assert tuned.sha256 != start.sha256
    assert ("initial weights", start.sha256) in [(parent.role, parent.sha256) for parent in tuned.training.parents]
    assert set(tuned.training.sources) == {*start.training.sources, user_dataset.name}
    before, after = (
        covidapp.analyze(user_dataset / "d.nii", weights=directory).lesions > 0
        for directory in (base.directory, tmp_path / "weights")
    )
    assert 0.7 < compute_dice(before, after) < 1
    # The output directory now holds a copy of other weights than the bundled ones.
    assert main(arguments) == 2
    assert "has other models than the weights to start from" in capsys.readouterr().err
