"""Initializing a network from trained weights: a checkpoint, or the ONNX file in a weights directory."""

import itertools
import pickle
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from covidapp.errors import DataError
from covidapp.models.manifest import MANIFEST_FILE_NAME, Manifest, ModelEntry, ModelSpec
from covidapp.models.weights import HUB_PREFIX, load_weights

StateDict = dict[str, Tensor]
# Adam's step is about the same for every weight, so filters need one scale. Batch norm folding spreads them 1,000-fold.
FILTER_RMS = 0.1
BATCH_NORM_EPSILON = 1e-5


def is_weights_directory(source: str) -> bool:
    return source.startswith(HUB_PREFIX) or Path(source).is_dir()


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def find_initial_weights(source: str, spec: ModelSpec) -> Path:
    """Resolve --start-from: a file, or the file for `spec` in a weights directory or on the Hub.

    Raises
    ------
    DataError
        If there is no such file.
    """
    if not is_weights_directory(source):
        if not Path(source).is_file():
            raise DataError(f"There is no file or weights directory {source} to start from.")
        return Path(source)
    weights = load_weights(source)
    if spec.key not in weights.manifest.models:
        raise DataError(f"The weights in {source} have no model {spec.key}. To start from another, name its file.")
    weights.manifest.models[spec.key].verify_checksum(weights.directory / spec.file_name)
    return weights.directory / spec.file_name


def find_manifest_entry(path: Path) -> ModelEntry | None:
    """Return the entry of a model file that is in a weights directory."""
    manifest_path = path.with_name(MANIFEST_FILE_NAME)
    entries = Manifest.load(manifest_path).models.values() if manifest_path.exists() else []
    return next((entry for entry in entries if entry.spec.file_name == path.name), None)


def load_initial_weights(network: nn.Module, path: Path, dummy_input: Tensor) -> None:
    """Copy the layers of `path` that match into `network`.

    Parameters
    ----------
    network
        It may have additional layers, and additional input channels, which start with no effect.
    path
        A `best.pt`, or a model's `.onnx` file.
    dummy_input
        A batch that `network` accepts.

    Raises
    ------
    DataError
        If `path` is damaged, or has another encoder.
    """
    stored = _read_state(network, path, dummy_input)
    state = {name: value for name, value in network.state_dict().items() if value.is_floating_point()}
    matching = {name for name in state if name in stored and _is_compatible(stored[name], state[name])}
    if not matching or any(name.startswith("encoder.") for name in state.keys() - matching):
        raise DataError(f"{path} is of another network. Start from one with the same encoder.")
    for name in matching:
        state[name].zero_()
        state[name][tuple(map(slice, stored[name].shape))] = stored[name]


def _is_compatible(stored: Tensor, parameter: Tensor) -> bool:
    if stored.ndim == parameter.ndim == 4 and stored.shape[1] == 1:
        return stored.shape == parameter[:, :1].shape
    return stored.shape == parameter.shape


def _read_state(network: nn.Module, path: Path, dummy_input: Tensor) -> StateDict:
    try:
        return _read_onnx_state(network, path, dummy_input) if is_onnx(path) else dict(torch.load(path, "cpu"))
    except (DecodeError, pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not a checkpoint or an ONNX model, or it is damaged.") from error


def _read_onnx_state(network: nn.Module, path: Path, dummy_input: Tensor) -> StateDict:
    """Most tensors keep their torch names in the file. Those that the export rewrote are matched by their order."""
    graph = onnx.load(path).graph
    state = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)).float() for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Cast", "Identity") and node.input[0] in state:
            state[node.output[0]] = state[node.input[0]]

    def get_rewritten_constants(operator: str) -> list[list[Tensor]]:
        inputs = (node.input for node in graph.node if node.op_type == operator)
        constants = ([state[name] for name in names if name.startswith("onnx::") and name in state] for names in inputs)
        return [tensors for tensors in constants if tensors]

    pairs = _find_folded_pairs(_trace_layer_order(network, dummy_input), state)
    for (convolution, norm), (weight, bias) in zip(pairs, get_rewritten_constants("Conv"), strict=False):
        state |= _unfold_batch_norm(convolution, norm, weight, bias)
    # ConvNeXt's layer scales.
    scales = [name for name, _ in network.named_parameters() if name.endswith(".gamma")]
    state |= {name: value.flatten() for name, (value,) in zip(scales, get_rewritten_constants("Mul"), strict=False)}
    # The dense two-path network applies its linear layer one pooled cell at a time.
    if cells := get_rewritten_constants("MatMul"):
        state["linear.weight"] = torch.stack([cell.T for (cell,) in cells], dim=-1).flatten(1)
    return state


def _trace_layer_order(network: nn.Module, dummy_input: Tensor) -> dict[str, nn.Module]:
    """Return the convolutions and batch norms by name, in the order of execution."""
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)}
    layers: dict[str, nn.Module] = {}
    hooks = [layer.register_forward_pre_hook(lambda layer, _: layers.update({names[layer]: layer})) for layer in names]
    with torch.no_grad():
        network.eval()(dummy_input)
    for hook in hooks:
        hook.remove()
    return layers


def _find_folded_pairs(layers: dict[str, nn.Module], state: StateDict) -> list[tuple[str, str]]:
    """Return the name of each convolution, and of the batch norm that the export folded into it."""
    return [
        (convolution, norm)
        for convolution, norm in itertools.pairwise(layers)
        if isinstance(layers[norm], nn.BatchNorm2d) and f"{convolution}.weight" not in state
    ]


def _unfold_batch_norm(convolution: str, norm: str, weight: Tensor, bias: Tensor) -> StateDict:
    """Return a convolution and a frozen batch norm that together equal the folded convolution."""
    rms = weight.flatten(1).square().mean(1).sqrt()
    scale = (rms / FILTER_RMS).clamp(min=1e-3, max=0.5 / BATCH_NORM_EPSILON**0.5)
    return {
        f"{convolution}.weight": weight / scale.view(-1, 1, 1, 1),
        f"{convolution}.bias": torch.zeros_like(bias),
        f"{norm}.weight": torch.ones_like(bias),
        f"{norm}.bias": bias,
        f"{norm}.running_mean": torch.zeros_like(bias),
        f"{norm}.running_var": scale**-2 - BATCH_NORM_EPSILON,
    }
