"""Teachers: a weights directory's U-Net, or a run's file with its weights in 16 bits, its recipe and its provenance."""

import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from covidapp.core.files import compute_sha256
from covidapp.core.labels import Modality
from covidapp.errors import DataError
from covidapp.models.manifest import MANIFEST_FILE_NAME, build_model_key
from covidapp.models.weights import load_weights
from covidapp.pipeline.options import Options
from train.initial_weights import find_initial_weights, load_initial_weights
from train.loop import save_checkpoint
from train.networks.default import UNET_STRIDE
from train.recipes import RECIPES

TEACHER_FILE_NAME = "teacher.pt"


@dataclass(frozen=True)
class Teacher:
    """`argument` stands for its path in the recorded command."""

    argument: str
    network: nn.Module
    sha256: str
    recipe: str
    command: str
    commit: str
    sources: list[str]


class ResizingTeacher(nn.Module):
    """Gives logits at half of any student's input size, although a U-Net takes only multiples of `UNET_STRIDE`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = [math.ceil(side / UNET_STRIDE) * UNET_STRIDE for side in image.shape[2:]]
        logits = self.network(functional.interpolate(image, size, mode="bilinear"))[0]
        return (functional.interpolate(logits, [side // 2 for side in image.shape[2:]], mode="bilinear"),)


def save_teacher(network: nn.Module, path: Path, *, recipe: str, command: str, commit: str, sources: list[str]) -> None:
    state = {
        name: (value.half() if value.is_floating_point() else value).cpu()
        for name, value in network.state_dict().items()
    }
    metadata = {"recipe": recipe, "command": command, "commit": commit, "sources": sources}
    save_checkpoint({"state": state, "metadata": metadata}, path)


def load_teacher(path: Path, modality: Modality | None) -> Teacher:
    """Load a teacher from its file, its run directory or a weights directory.

    Raises
    ------
    DataError
        If `path` has no teacher, or one for another modality than `modality`.
    """
    if modality and (path / MANIFEST_FILE_NAME).exists():
        return _load_served_unet(path, modality)
    path = path / TEACHER_FILE_NAME if path.is_dir() else path
    try:
        stored = torch.load(path, "cpu")
        task = RECIPES[stored["metadata"]["recipe"]].task
        network = task.build_network(pretrained=False)
        network.load_state_dict(stored["state"])
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        raise DataError(f"{path} is not a teacher. Train one with a teacher recipe, such as ct-teacher.") from error
    if task.spec.modality is not modality:
        raise DataError(f"{path} is a teacher for {task.spec.modality}, which is not this recipe's modality.")
    metadata = stored["metadata"]
    return Teacher(f"runs/{metadata['recipe']}", ResizingTeacher(network).eval(), compute_sha256(path), **metadata)


def _load_served_unet(weights_directory: Path, modality: Modality) -> Teacher:
    recipe = build_model_key(modality, Options.segmenter)
    task = RECIPES[recipe].task
    path, network = find_initial_weights(str(weights_directory), task.spec), task.build_network(pretrained=False)
    load_initial_weights(network, path, task.create_dummy_input())
    entry = load_weights(weights_directory).manifest.models[task.spec.key]
    training, teacher = entry.training, ResizingTeacher(network).eval()
    return Teacher("TEACHER", teacher, entry.sha256, recipe, training.command, training.commit, training.sources)
