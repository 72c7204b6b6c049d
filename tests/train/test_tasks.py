from dataclasses import replace

import numpy as np
import pytest
import torch

from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.models.input_classifier import InputClassifier
from covidapp.models.manifest import TrainingMetadata
from covidapp.models.two_path import GLOBAL_PATCH_SIZE, InputChannels, TwoPath
from covidapp.models.weights import ModelRegistry
from train.data import images
from train.data.dataset import load_records
from train.experiments.two_path import PATCH_SIZE_GRID
from train.export import export_model
from train.networks.two_path import DenseTwoPathNet, TwoPathNet
from train.recipes import RECIPES, TWO_PATH
from train.run import TrainedModel, is_teacher_task
from train.tasks import losses
from train.tasks.xray_classifier import mirror_one_lung


def load_batch(task, records):
    task.prepare_records(records)
    return torch.utils.data.default_collate([task.load_sample(record, np.random.default_rng(0)) for record in records])


@pytest.mark.slow
@pytest.mark.usefixtures("small_teachers")
@pytest.mark.parametrize("name", RECIPES)
def test_recipe_lowers_its_loss_and_exports(name, phantom_dataset, tmp_path):
    task = RECIPES[name].override(input_width=64).task
    modality = task.spec.modality or Modality.CT
    records = [replace(record, modality=modality, label="covid") for record in load_records(phantom_dataset)[1:3]]
    records = [replace(record, watershed_path=record.lung_path) for record in records]
    batch = load_batch(task, records)
    torch.manual_seed(0)
    network = task.build_network(pretrained=False).eval()
    loss = task.compute_loss(network(batch["image"]), batch)
    loss.backward()
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter -= 1e-5 * parameter.grad.sign()
        assert task.compute_loss(network(batch["image"]), batch) < loss
    if not is_teacher_task(task):
        TrainedModel(task, network, records, TrainingMetadata()).export(tmp_path)
        assert ModelRegistry(tmp_path).manifest.models[task.spec.key].spec == task.spec


@pytest.mark.slow
def test_large_model_is_stored_in_16_bits(tmp_path):
    task = RECIPES["scout"].task
    network = task.build_network(pretrained=False).eval()
    image = np.random.default_rng(0).random((1, 128, 128), np.float32)
    export_model(network, task.spec, image, tmp_path, TrainingMetadata())
    assert (tmp_path / "scout.onnx").stat().st_size < 2.1 * sum(parameter.numel() for parameter in network.parameters())
    served = ModelRegistry(tmp_path).get_model(InputClassifier, "scout").run_inference(image)[1]
    np.testing.assert_allclose(served, network(torch.from_numpy(image[None]))[1][0].detach(), atol=0.05)


def test_mirrored_clear_lung_is_labelled_normal(phantom_dataset):
    record, labels = load_records(phantom_dataset)[1], set()
    original = images.load_image(record.image_path)
    box = Box.from_mask(images.load_lung_mask(record))
    for seed in range(12):
        image, _, allowed = mirror_one_lung(record, np.random.default_rng(seed))
        clear_half = original[:, box.right - box.width // 2 : box.right]
        if allowed == {"normal"}:
            np.testing.assert_array_equal(image[:, box.left : box.left + box.width // 2], clear_half[:, ::-1])
        else:
            np.testing.assert_array_equal(image, original)
        labels |= allowed
    assert labels == {"normal", "pneumonia"}


@pytest.mark.parametrize("name", ["ct-classifier", "xray-classifier"])
def test_non_covid_label_allows_the_other_two_classes(phantom_dataset, name):
    task, records = RECIPES[name].task, load_records(phantom_dataset)
    record = replace(records[1], label="non-covid", lesion_path=None)
    task.prepare_records([record, records[2]])
    assert task.load_sample(record, None)["is_allowed"].tolist() == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("shifts", [1, 4])
def test_dense_evaluation_equals_patch_by_patch(tmp_path, shifts):
    torch.manual_seed(0)
    patch_network, dense_network = TwoPathNet().eval(), DenseTwoPathNet()
    dense_network.load_state_dict(patch_network.state_dict())
    export_model(dense_network, TWO_PATH, np.zeros((3, 64, 64), np.float32), tmp_path, TrainingMetadata())
    channels = InputChannels.from_image(np.random.default_rng(0).random((21, 26), np.float32), np.ones((21, 26), bool))
    model = ModelRegistry(tmp_path).get_model(TwoPath, "two-path", Modality.CT)
    probability, size = model.predict_probability(channels, shifts=shifts), GLOBAL_PATCH_SIZE
    padded = np.pad(channels.to_array(), ((0, 0), *[(size // 2,) * 2] * 2))
    for y, x in [(2, 2), (10, 22), (18, 6)] + [(3, 9), (12, 15)] * (shifts == 4):
        logits = patch_network(torch.from_numpy(padded[None, :, y : y + size, x : x + size]))[0]
        assert probability[y, x] == pytest.approx(logits.softmax(1)[0, 1, 0].item(), abs=1e-5)


@pytest.mark.parametrize(("global_size", "local_size"), PATCH_SIZE_GRID)
def test_every_published_patch_size_gives_one_prediction_per_patch(global_size, local_size):
    assert TwoPathNet(local_size, global_size)(torch.zeros(1, 3, 2 * global_size, global_size))[0].shape == (1, 2, 2)


def test_box_supervises_its_ellipse_and_not_its_corners(phantom_dataset):
    record = load_records(phantom_dataset)[1]
    record = replace(record, modality=Modality.XRAY, lesion_path=None, boxes=(Box(30, 66, 14, 40),))
    task = RECIPES["xray-unet"].task
    task.prepare_records([record])
    sample = task.load_sample(record, None)
    (lungs, lesions), weight = sample["target"], sample["weight"][1]
    assert 0.15 < lesions.sum() / lungs.sum() < 0.5
    assert not lesions[:, 64:].any()
    assert weight.min() == 0 < weight[:, 64:].min() < weight[lesions == 1].max()


@pytest.mark.parametrize(("row_count", "gradient_sign"), [(1, -1), (4, 0), (9, 1)])
def test_size_constraint_moves_the_mask_towards_its_bounds(row_count, gradient_sign):
    logits = torch.full((1, 10, 10), -2.0)
    logits[:, :row_count] = 2
    logits.requires_grad_()
    losses.compute_size_constraint_loss(logits, torch.ones(1, 10, 10), torch.tensor([[0.25, 0.55]])).backward()
    assert logits.grad.sum().sign() == gradient_sign


def test_distillation_loss_is_stationary_at_the_teacher_logits():
    teacher_logits = torch.randn((2, 8, 8), generator=torch.Generator().manual_seed(0))
    logits = teacher_logits.clone().requires_grad_()
    loss = losses.compute_soft_mask_loss(logits, teacher_logits)
    loss.backward()
    assert logits.grad.abs().max() < 1e-6
    assert losses.compute_soft_mask_loss(teacher_logits + 1, teacher_logits) > loss + 0.1


@pytest.mark.parametrize("name", ["four-block", "light-ct"])
def test_published_classifier_is_trained_on_lesion_maps_that_it_does_not_serve(name, phantom_dataset):
    task = RECIPES[name].override(input_width=64).task
    records = [record for record in load_records(phantom_dataset) if record.label == "covid"][:2]
    batch = load_batch(task, [replace(record, watershed_path=record.lung_path) for record in records])
    network = task.build_network(pretrained=False)
    logits, lesion_map = network.train()(batch["image"])
    is_lesion = torch.nn.functional.adaptive_avg_pool2d(batch["lesions"], lesion_map.shape[2:])[:, None] > 0.1
    assert is_lesion.any()
    matching_loss, empty_loss = (
        task.compute_loss((logits, 10.0 * mask - 5), batch) for mask in (is_lesion, torch.zeros_like(is_lesion))
    )
    assert matching_loss < empty_loss - 0.5
    assert len(network.eval()(batch["image"])) == 1
