import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.phantoms import create_chest_phantom


@pytest.fixture(scope="session")
def phantom_dataset(tmp_path_factory):
    """36 CT phantoms. A normal one has no lesion, pneumonia fills one lung, and COVID-19 fills both."""
    directory = tmp_path_factory.mktemp("data") / "ct-phantoms"
    directory.mkdir()
    hu = create_chest_phantom(36, 96, 96)
    lungs = (hu[0] > -900) & (hu[0] < -700)
    Image.fromarray(lungs).save(directory / "lung.png")
    rows = [("image", "split", "label", "patient", "lung", "lesion")]
    for index, image in enumerate(hu):
        lesion = lungs & (np.arange(96) < 48 * (index % 3))
        Image.fromarray(((image + 500 * lesion + 1100) // 5).astype(np.uint8)).save(directory / f"{index}.png")
        Image.fromarray(lesion.astype(np.uint8)).save(directory / f"lesion{index}.png")
        split = "train" if index < 24 else "val" if index < 30 else "test"
        label = ("normal", "pneumonia", "covid")[index % 3]
        rows.append((f"{index}.png", split, label, index, "lung.png", f"lesion{index}.png"))
    with (directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory


@pytest.fixture
def small_teachers(monkeypatch):
    """Shrink the teachers' encoder inputs, to which they resize every image."""
    monkeypatch.setattr("train.networks.teacher.CONVNEXT_SIZES", {1: (64, 64), 3: (64, 64)})
    monkeypatch.setattr("train.networks.teacher.VIT_SIZE", 56)


@pytest.fixture
def edit_manifest(phantom_dataset, tmp_path):
    """Return a function that copies the phantoms, and maps the copy's manifest from text to bytes."""

    def copy_and_edit(edit):
        directory = shutil.copytree(phantom_dataset, tmp_path / phantom_dataset.name)
        (directory / "manifest.csv").write_bytes(edit((directory / "manifest.csv").read_text()))
        return directory

    return copy_and_edit
