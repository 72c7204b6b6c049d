import itertools
import shutil
from types import SimpleNamespace

import pytest
import timm
import torch

import covidapp
from covidapp.core.files import compute_sha256
from covidapp.errors import DataError
from covidapp.models.evaluation_results import Metric
from covidapp.models.weights import get_bundled_weights_directory, load_weights
from train.cli import main
from train.config import select_hardware
from train.data.dataset import TRAINING_SPLITS, compute_data_checksum, load_records
from train.loading import echo_batches
from train.loop import Trainer
from train.recipes import RECIPES
from train.schedule import Schedule

RECIPE = RECIPES["four-block-paper"].override(input_width=32, epochs=3, batch_size=8)


def train_losses(run_directory, records, recipe=RECIPE, worker_count=0, **options):
    trainer = Trainer(recipe.task, recipe.config, run_directory, select_hardware("cpu", worker_count), **options)
    return [results["val_loss"] for results in trainer.fit(records)]


@pytest.fixture(scope="module")
def finished_run(phantom_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    return run_directory, train_losses(run_directory, load_records(phantom_dataset))


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(phantom_dataset, finished_run, tmp_path, monkeypatch):
    records = load_records(phantom_dataset)
    with monkeypatch.context() as patch:
        patch.setattr("train.loop.plot_curves", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_losses(tmp_path, records)
    assert train_losses(tmp_path, records) == finished_run[1]


@pytest.mark.slow
def test_run_does_not_depend_on_worker_count(phantom_dataset, finished_run, tmp_path):
    assert train_losses(tmp_path, load_records(phantom_dataset), worker_count=1) == finished_run[1]


@pytest.mark.slow
def test_resume_rejects_other_hyperparameters_or_initial_weights(phantom_dataset, finished_run):
    run_directory, records = finished_run[0], load_records(phantom_dataset)
    with pytest.raises(DataError, match="other hyperparameters"):
        train_losses(run_directory, records, RECIPE.override(learning_rate=1))
    with pytest.raises(DataError, match="other initial weights"):
        train_losses(run_directory, records, initial_weights=run_directory / "best.pt")


@pytest.mark.slow
def test_resume_rejects_changed_mask_with_same_row_count(phantom_dataset, finished_run, edit_manifest):
    directory = edit_manifest(str.encode)
    assert train_losses(finished_run[0], load_records(directory)) == finished_run[1]
    shutil.copyfile(phantom_dataset / "lesion2.png", directory / "lesion1.png")
    with pytest.raises(DataError, match="other data"):
        train_losses(finished_run[0], load_records(directory))


@pytest.mark.parametrize(
    ("command", "old", "new", "message"),
    [
        (["ct-classifier"], "val,normal", "train,normal", "rows of each class"),
        (["evaluate"], "test,", "val,", "no row has the split 'test'"),
        (["four-block", "--start-from", "missing.pt"], "", "", "missing.pt"),
        (["four-block", "--teacher", "missing"], "", "", "missing is not a teacher"),
        (["four-block", "--device", "cuda"], "", "", "finds no CUDA device"),
    ],
)
def test_failed_command_leaves_weights_unchanged(
    edit_manifest, tmp_path, capsys, monkeypatch, command, old, new, message
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    weights_directory = shutil.copytree(load_weights().directory, tmp_path / "weights")
    data_directory = edit_manifest(lambda text: text.replace(old, new).encode())
    assert main([*command, "--data", str(data_directory), "--runs", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert load_weights(weights_directory).manifest == load_weights().manifest


def test_trainer_rejects_checkpoint_of_another_encoder(tmp_path):
    torch.save(RECIPES["scout"].task.build_network(pretrained=False).state_dict(), tmp_path / "best.pt")
    with pytest.raises(DataError, match="same encoder"):
        train_losses(tmp_path / "run", [], RECIPES["ct-unet"], initial_weights=tmp_path / "best.pt")


@pytest.mark.parametrize("first_epoch", [0, 2])
def test_time_limit_sets_progress_and_ends_run(monkeypatch, first_epoch):
    clock = itertools.count()
    monkeypatch.setattr("train.schedule.time", SimpleNamespace(monotonic=clock.__next__))
    config = RECIPE.override(epochs=4, time_limit_minutes=2).config
    schedule = Schedule(config, 10, first_epoch=first_epoch)
    for epoch in range(first_epoch, 4):
        progress = list(schedule.iterate_epoch(epoch))
        assert progress == sorted(progress)
        assert progress[0] == epoch / 4
        assert (epoch + 0.9) / 4 < progress[-1] < (epoch + 1) / 4
    assert next(clock) == pytest.approx(30 * (4 - first_epoch), abs=1)


def test_echoed_batches_keep_size_and_pair_images_with_their_labels():
    batches = [{"image": values, "label": -values} for values in torch.arange(18).view(3, 6)]
    echoed = list(echo_batches(batches, 3))
    assert [batch["image"].tolist() for batch in echoed[::3]] == [batch["image"].tolist() for batch in batches]
    for step, batch in enumerate(echoed):
        assert len(batch["image"]) == 6
        assert torch.equal(batch["label"], -batch["image"])
        assert batch["image"].max() < 6 * (step // 3 + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two-path", {"local_path.0", "local_path.2", "global_path.0", "global_path.2"}),
        ("xray-unet", {"encoder.stages.0", "encoder.stages.1"}),
    ],
)
def test_fine_tuning_freezes_only_first_stages(tmp_path, name, expected):
    recipe, weights = RECIPES[name], load_weights()
    path = weights.directory / recipe.task.spec.file_name
    recipe = recipe.adapt_for_fine_tuning(path)
    network = Trainer(recipe.task, recipe.config, tmp_path, select_hardware("cpu"), initial_weights=path).network
    frozen_ids = {id(parameter) for parameter in network.parameters() if not parameter.requires_grad}
    assert frozen_ids == {id(item) for module in expected for item in network.get_submodule(module).parameters()}


def repeat_validation_rows(manifest, count):
    """Return the manifest with `count` further patients for each `val` phantom."""
    rows = [line.split(",") for line in manifest.splitlines() if ",val," in line]
    copies = (",".join([*row[:3], f"{row[3]}-{index}", *row[4:]]) for row in rows for index in range(count))
    return manifest + "\n".join(copies)


@pytest.mark.slow
def test_recipe_command_gives_servable_weights_with_provenance(edit_manifest, tmp_path, capsys):
    # A calibration on two patients of each class is too uncertain to name a type.
    phantom_dataset = edit_manifest(lambda text: repeat_validation_rows(text, 8).encode())
    common = ["--data", str(phantom_dataset), "--runs", str(tmp_path)]
    options = ["--epochs", "8", "--samples", "240", "--batch", "4", "--size", "32"]
    assert main(["four-block", *common, *options, "--device", "cpu"]) == 0
    assert "Training on cpu" in capsys.readouterr().out
    assert (tmp_path / "four-block/curves.png").exists()
    weights_directory = tmp_path / "weights"
    training = load_weights(weights_directory).manifest.models["ct-four-block"].training
    assert training.command == f"python -m train four-block --data DATA {' '.join(options)}"
    records = [record for record in load_records(phantom_dataset) if record.split in TRAINING_SPLITS]
    assert training.data_sha256 == compute_data_checksum(records)
    card = (weights_directory / "README.md").read_text(encoding="utf-8")
    assert "<!-- table headline -->\nNot measured." in card
    assert load_weights().manifest.known_limitations[0] in card
    # `evaluate` also runs the chest check, which rejects phantoms, so the test split's accuracy is checked here.
    for index, expected in enumerate(("normal", "pneumonia", "covid") * 2, start=30):
        options = {"modality": "ct", "classifier": "four-block", "lungs": "watershed", "weights": weights_directory}
        assert covidapp.analyze(phantom_dataset / f"{index}.png", **options).verdict == expected
    assert main(["evaluate", *common, "--only", "classifiers"]) == 0
    assert main(["experiment", "four-block", *common, "--size", "32", "--epochs", "1"]) == 0
    results = load_weights(weights_directory).manifest.evaluation_results
    assert results.select(Metric.ILL_BALANCED_ACCURACY, method="four-block")
    assert results.experiment_settings["experiment-four-block"] == {"input_width": 32, "epochs": 1}


@pytest.mark.slow
@pytest.mark.usefixtures("small_teachers")
def test_student_records_its_teacher_and_inherits_its_sources(phantom_dataset, edit_manifest, tmp_path, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr("timm.create_model", lambda name, pretrained, **options: create_model(name, **options))
    teacher_data = edit_manifest(str.encode).rename(tmp_path / "ct-teacher-hospital")
    common = ["--runs", str(tmp_path), "--epochs", "1", "--samples", "4", "--batch", "2", "--size", "64"]
    assert main(["ct-teacher", "--data", str(teacher_data), *common]) == 0
    assert main(["ct-unet", "--data", str(phantom_dataset), *common, "--teacher", str(tmp_path / "ct-teacher")]) == 0
    training = load_weights(tmp_path / "weights").manifest.models["ct-unet"].training
    (parent,) = training.parents
    assert parent.sha256 == compute_sha256(tmp_path / "ct-teacher/teacher.pt")
    assert parent.command.startswith("python -m train ct-teacher")
    assert training.sources == ["ct-phantoms", "ct-teacher-hospital"]


@pytest.mark.slow
def test_weights_directory_teaches_with_its_unet(phantom_dataset, tmp_path):
    bundled = load_weights(get_bundled_weights_directory())
    options = ["--runs", str(tmp_path), "--epochs", "1", "--samples", "4", "--batch", "2", "--size", "32"]
    assert main(["two-path", "--data", str(phantom_dataset), *options, "--teacher", str(bundled.directory)]) == 0
    training = load_weights(tmp_path / "weights").manifest.models["ct-two-path"].training
    unet = bundled.manifest.models["ct-unet"]
    assert [parent.sha256 for parent in training.parents if parent.role == "teacher"] == [unet.sha256]
    assert training.command.endswith("--teacher TEACHER")
    assert set(unet.training.sources) < set(training.sources)
