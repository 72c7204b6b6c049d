import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from covidapp.core.labels import CLASSES, Modality, PredictedLabel
from covidapp.models.evaluation_results import Metric, Unit
from covidapp.models.weights import ModelRegistry, load_weights
from covidapp.pipeline.verdict import ClassificationResult
from covidapp.render.evidence_tables import CLAIMS, MISSING_CELL, build_tables
from train import calibrate, report
from train.data.dataset import DatasetRecord, load_records
from train.evaluation.cases import list_cases, run_cases
from train.evaluation.methods import evaluate_default_models
from train.experiments.trials import get_patient_id, split_folds, split_holdout

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def external_records(data):
    return load_records(data / "ct-external")


def test_new_splits_keep_each_patient_in_one_split():
    records = [
        DatasetRecord(Path(f"{index}.png"), "train", Modality.CT, CLASSES[index % 3], patient=str(index % 18))
        for index in range(36)
    ]
    folds = split_folds(records, 5, get_patient_id)
    test_paths = [record.image_path for fold in folds for record in fold if record.split == "test"]
    assert sorted(test_paths) == sorted(record.image_path for record in records)
    for split in (*folds, split_holdout(records, 0.2, get_patient_id)):
        assert len({(record.patient, record.split) for record in split}) == 18


@pytest.mark.slow
def test_sampled_studies_are_cases_and_so_are_their_healthy_slices(external_records):
    references = [case.reference for case in list_cases(external_records) if case.reference.source == "ct-cov19"]
    studies = [reference for reference in references if reference.unit is Unit.STUDY]
    assert len(studies) == 52
    assert all(reference.is_sampled for reference in studies)
    assert [reference.label for reference in references if reference.unit is Unit.SLICE] == ["normal"] * 190


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "is_external"), [("scout", False), ("ct-unet", False), ("ct-default", False), ("ct-light", True)]
)
def test_source_is_external_unless_it_trained_a_model_that_ran(external_records, key, is_external):
    weights = ModelRegistry(load_weights().directory)
    entry = weights.manifest.models[key]
    weights.manifest.models[key] = replace(entry, training=replace(entry.training, sources=["mosmed"]))
    record = next(record for record in external_records if record.source == "mosmed")
    (result,) = run_cases(list_cases([record]), weights)
    assert result.is_external is is_external


@pytest.mark.slow
def test_outside_cases_use_their_out_of_fold_classification(data, monkeypatch):
    record = next(record for record in load_records(data / "xray-more") if record.source == "figure1")
    classification = ClassificationResult(PredictedLabel.PNEUMONIA, {"normal": 0, "pneumonia": 1, "covid": 0})
    monkeypatch.setattr(calibrate, "predict_out_of_fold", lambda *_, **__: {(record.image_path, False): classification})
    (measurement,) = evaluate_default_models([record], load_weights()).select(Metric.WRONG_TYPE, is_pooled=True)
    assert measurement.value == 1
    assert measurement.is_cross_validated
    assert measurement.is_external


@pytest.mark.slow
def test_few_images_neither_replace_a_calibration_nor_let_a_new_one_name_a_type(data, tmp_path):
    records = [record for record in load_records(data / "xray") if record.split == "val"][::40]
    weights = ModelRegistry(shutil.copytree(load_weights().directory, tmp_path / "weights"))
    entry = weights.manifest.models["xray-default"]
    assert "keeps its calibration" in calibrate.calibrate(records, weights, Modality.XRAY)
    assert ModelRegistry(weights.directory).manifest.models["xray-default"] == entry
    weights.manifest.models["xray-default"] = replace(entry, calibration=None)
    calibrate.calibrate(records, weights, Modality.XRAY)
    calibration = weights.manifest.models["xray-default"].calibration
    assert not calibration.image.class_thresholds
    assert not calibration.volume.class_thresholds


def test_documents_match_the_bundled_manifest():
    for path in (ROOT / "README.md", ROOT / "weights/README.md", *ROOT.glob("docs/*.md")):
        text = path.read_text(encoding="utf-8")
        assert report.fill_document(text, load_weights().manifest) == text, path


def test_bundled_weights_have_every_figure_of_the_claims():
    rows = build_tables(load_weights().manifest)["claims"].rows
    for claim, (_, _, same_protocol, grouped, external) in zip(CLAIMS, rows, strict=True):
        assert same_protocol != MISSING_CELL, claim.title
        assert grouped != MISSING_CELL or not claim.grouped_trial, claim.title
        assert external != MISSING_CELL or not claim.shipped, claim.title
