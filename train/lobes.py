"""Fitting the lobe model, on lobe masks that come without their CT."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from covidapp.core.arrays import FloatArray, IntArray, LabelMap
from covidapp.core.labels import LOBES, Lobe, Lung, Modality
from covidapp.errors import DataError, ScanError
from covidapp.models.lobes import GRID_SIZE, LungGrid
from covidapp.models.manifest import ModelSpec, ModelType, TrainingMetadata
from covidapp.models.preprocessing import Preprocessing, RoiType
from covidapp.models.weights import ModelRegistry
from covidapp.readers.csv_table import read_csv_table
from covidapp.readers.sniff import detect_format
from covidapp.readers.volume import read_array
from train.data.dataset import SPLITS, TRAINING_SPLITS
from train.export import export_model
from train.run import get_commit

VOLUME_TABLE_NAME = "volumes.csv"
SPEC = ModelSpec(
    LOBES,
    ModelType.LOBES,
    Modality.CT,
    Preprocessing((GRID_SIZE, GRID_SIZE), RoiType.LUNG_BOX),
    tuple(lobe.key for lobe in Lobe),
)
# Chosen by cross-validation over the train and val masks. The middle lobe is small, and would shrink further.
CELLS_PER_LUNG, INVERSE_REGULARIZATION, MIDDLE_LOBE_WEIGHT = 2000, 0.125, 1.3


@dataclass(frozen=True, eq=False)
class LobeVolume:
    """A lobe mask in the canonical orientation, with the apex first."""

    lobes: LabelMap
    slice_mm: FloatArray
    pixel_mm: tuple[float, float]
    source: str = ""

    @property
    def lungs(self) -> LabelMap:
        return np.where(self.lobes > Lobe.RLL, Lung.LEFT, self.lobes > 0).astype(np.uint8)


class _Linear(nn.Conv2d):
    def forward(self, features: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (super().forward(features),)


def load_volumes(data_directory: Path, splits: Sequence[str]) -> list[LobeVolume]:
    """Read the lobe masks of `splits` that the volumes.csv in `data_directory`, or in its subdirectories, lists.

    Raises
    ------
    DataError
        If a row or a mask is invalid.
    """

    def parse_row(cells: dict[str, str], directory: Path) -> tuple[Path, str, str]:
        if cells["split"].lower() not in SPLITS:
            raise ValueError(f"the split '{cells['split']}' is none of {', '.join(SPLITS)}")
        source = cells["source"] or directory.resolve().name
        return directory / cells["lobes"].replace("\\", "/"), cells["split"].lower(), source

    top_level = data_directory / VOLUME_TABLE_NAME
    paths = [top_level] if top_level.is_file() else sorted(data_directory.glob(f"*/{VOLUME_TABLE_NAME}"))
    rows = [row for path in paths for row in read_csv_table(path, {"lobes": (), "split": ()}, parse_row)]
    return [_read_volume(path, source) for path, split, source in rows if split in splits]


def fit_lobes(data_directory: Path, weights: ModelRegistry) -> None:
    """Fit a logistic regression for each lung on `train` and `val`, and export the model into `weights`.

    Raises
    ------
    DataError
        If there are no lobe masks to fit on.
    """
    volumes = load_volumes(data_directory, TRAINING_SPLITS)
    if not volumes:
        raise DataError(
            f"There is no {VOLUME_TABLE_NAME} with train rows in {data_directory} or in its subdirectories."
        )
    rng = np.random.default_rng(0)
    rows = []
    for side in Lung:
        features, lobes = (
            np.concatenate(arrays)
            for arrays in zip(*(_sample_cells(volume, side, rng) for volume in volumes), strict=True)
        )
        fitted = LogisticRegression(C=INVERSE_REGULARIZATION, max_iter=500).fit(
            features, lobes, sample_weight=np.where(lobes == Lobe.RML, MIDDLE_LOBE_WEIGHT, 1)
        )
        side_rows = np.column_stack([fitted.coef_, fitted.intercept_])
        # With two lobes, there is one row: the lower against the upper.
        rows += list(side_rows) if len(side_rows) > 1 else [np.zeros_like(side_rows[0]), side_rows[0]]
    coefficients = torch.tensor(np.array(rows), dtype=torch.float32)
    network = _Linear(coefficients.shape[1] - 1, len(Lobe), 1)
    network.load_state_dict({"weight": coefficients[:, :-1, None, None], "bias": coefficients[:, -1]})
    example = rng.random((network.in_channels, GRID_SIZE, GRID_SIZE**2), np.float32)
    digest = hashlib.sha256()
    for volume in volumes:
        digest.update(volume.lobes.tobytes() + np.array([volume.slice_mm[0], *volume.pixel_mm]).tobytes())
    metadata = TrainingMetadata(
        LOBES,
        device="cpu",
        sources=sorted({volume.source for volume in volumes}),
        command=f"python -m train {LOBES} --data DATA",
        commit=get_commit(),
        data_sha256=digest.hexdigest(),
    )
    export_model(network, SPEC, example, weights.directory, metadata)


def _sample_cells(volume: LobeVolume, side: Lung, rng: np.random.Generator) -> tuple[FloatArray, IntArray]:
    lungs = volume.lungs
    grid = LungGrid.from_mask(lungs, side, volume.slice_mm, volume.pixel_mm)
    indices = rng.choice(np.flatnonzero(grid.sample_volume(lungs) == side), CELLS_PER_LUNG)
    features = grid.extract_features(lungs).reshape(-1, GRID_SIZE**3).T
    return features[indices], grid.sample_volume(volume.lobes).ravel()[indices]


def _read_volume(path: Path, source: str) -> LobeVolume:
    try:
        labels, geometry = read_array(path, detect_format(path))
    except (ScanError, KeyError) as error:
        raise DataError(f"{path} cannot be read as a NIfTI, NRRD or MHA volume.") from error
    if set(np.unique(labels)) != {0, *Lobe}:
        raise DataError(f"{path} must have the values 0 to {max(Lobe)}, and each of them.")
    step_mm, row_mm, column_mm = geometry.canonical_spacing
    lobes = geometry.to_canonical(labels).astype(np.uint8)
    return LobeVolume(lobes, np.full(len(lobes), step_mm), (row_mm, column_mm), source)
