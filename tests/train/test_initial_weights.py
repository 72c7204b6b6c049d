import numpy as np
import pytest
import torch

from covidapp.errors import DataError
from covidapp.models.network import Network
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory
from train.initial_weights import find_initial_weights, load_initial_weights
from train.recipes import RECIPES

BUNDLED = get_bundled_weights_directory()
SHIPPED_RECIPES = [name for name in RECIPES if "paper" not in name and "teacher" not in name]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_network_initialized_from_bundled_weights_gives_their_outputs(name):
    path = find_initial_weights(str(BUNDLED), RECIPES[name].task.spec)
    task = RECIPES[name].adapt_for_fine_tuning(path).task
    network = task.build_network(pretrained=False)
    load_initial_weights(network, path, task.create_dummy_input())
    # Smooth noise stays within the activation ranges that a quantized model was calibrated for.
    coarse = torch.rand((1, task.channel_count, 12, 12), generator=torch.Generator().manual_seed(0))
    image = torch.nn.functional.interpolate(coarse, task.create_dummy_input().shape[2:], mode="bilinear")
    model = ModelRegistry(BUNDLED).get_model(Network, task.spec.name, task.spec.modality)
    with torch.no_grad():
        outputs = network.eval()(image)
    for output, expected in zip(outputs, model.run_inference(image[0].numpy()), strict=True):
        # Training continues from the exact weights, while a quantized model rounds its activations.
        tolerance = 0.05 * np.abs(expected).max() if task.is_quantized else 5e-3
        np.testing.assert_allclose(output[0], expected, rtol=1e-3, atol=tolerance)
        assert np.ptp(expected) > 10 * tolerance


def test_new_input_channels_start_without_effect():
    task = RECIPES["ct-unet"].task
    network = task.build_network(pretrained=False)
    load_initial_weights(network, BUNDLED / "xray-unet.onnx", task.create_dummy_input())
    image = torch.rand((1, 3, 64, 64), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = network.eval()(image)[0]
        torch.testing.assert_close(network(image * torch.tensor([1, 0, 0]).view(3, 1, 1))[0], logits)
        assert (network(image * torch.tensor([0, 1, 1]).view(3, 1, 1))[0] - logits).abs().max() > 0.1


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("scout.onnx", "same encoder"), ("README.md", "not a checkpoint"), ("ct-light.onnx", "same encoder")],
)
def test_load_initial_weights_rejects_incompatible_file(file_name, message):
    task = RECIPES["ct-unet"].task
    with pytest.raises(DataError, match=message):
        load_initial_weights(task.build_network(pretrained=False), BUNDLED / file_name, task.create_dummy_input())
