"""The weights manifest: everything that a model needs beside its ONNX file.

The schema is made of dataclasses, which pydantic validates and serializes.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from covidapp.core.files import compute_sha256, write_atomically
from covidapp.core.labels import Modality
from covidapp.errors import WeightsError
from covidapp.models.calibration import Calibration
from covidapp.models.evaluation_results import EvaluationResults
from covidapp.models.migrations import migrate_manifest
from covidapp.models.preprocessing import Preprocessing
from covidapp.models.stored_fields import format_with_stored_keys, stored_as

if TYPE_CHECKING:
    from pydantic import ConfigDict, TypeAdapter

FORMAT_VERSION = 3
MANIFEST_FILE_NAME = "manifest.json"
MODEL_CARD_FILE_NAME = "README.md"


class ModelType(StrEnum):
    """The class that runs a model."""

    INPUT_CLASSIFIER = "scout"
    UNET = "unet"
    TWO_PATH = "two-path"
    CLASSIFIER = "classifier"
    LOBES = "lobes"


@dataclass(frozen=True)
class ModelSpec:
    """What a model takes and returns. `name` is what users pass to --segmenter or --classifier."""

    name: str
    model_type: ModelType = field(metadata=stored_as("kind"))
    modality: Modality | None
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()

    __repr__ = format_with_stored_keys

    @property
    def key(self) -> str:
        return build_model_key(self.modality, self.name)

    @property
    def file_name(self) -> str:
        return f"{self.key}.onnx"


@dataclass(frozen=True)
class ParentModel:
    """A model that a training run depended on. `role` is "teacher", "labeller" or "initial weights"."""

    role: str
    name: str
    sha256: str
    command: str = ""
    commit: str = ""


@dataclass(frozen=True)
class TrainingMetadata:
    """How a model was trained.

    Attributes
    ----------
    config
        The hyperparameters, by their stored keys.
    sources
        The data sources that trained the model or any of its parents.
    metric_name
        The validation metric.
    curves
        The value of each loss and metric, by epoch.
    onnx_difference
        The largest absolute difference between the outputs of torch and of the ONNX file.
    data_sha256
        The checksum of the training and validation records.
    parents
        Dicts with the fields of `ParentModel` are accepted too, and converted.
    """

    recipe: str = ""
    config: dict[str, bool | int | float | None] = field(default_factory=dict, metadata=stored_as("schedule"))
    device: str = ""
    sources: list[str] = field(default_factory=list)
    metric_name: str = field(default="", metadata=stored_as("score"))
    curves: dict[str, list[float]] = field(default_factory=dict)
    onnx_difference: float = 0.0
    command: str = ""
    commit: str = ""
    data_sha256: str = ""
    parents: Sequence[ParentModel] = ()
    samples_per_second: float | None = None

    def __post_init__(self) -> None:
        parents = tuple(ParentModel(**parent) if isinstance(parent, dict) else parent for parent in self.parents)
        object.__setattr__(self, "parents", parents)


@dataclass(frozen=True)
class ModelEntry:
    """One model of a manifest.

    Attributes
    ----------
    calibration, chain_calibration
        Of a classifier: by itself, and as the end of the published chain.
    logit_thresholds
        A U-Net's (low, high) hysteresis thresholds by class, where they are not 0. Training sets none.
    """

    spec: ModelSpec
    sha256: str
    training: TrainingMetadata = field(default_factory=TrainingMetadata)
    calibration: Calibration | None = None
    chain_calibration: Calibration | None = None
    logit_thresholds: dict[str, tuple[float, float]] = field(default_factory=dict)

    def verify_checksum(self, path: Path) -> None:
        """Raise a `WeightsError` unless the file at `path` exists and has the checksum `sha256`."""
        if not path.is_file():
            raise WeightsError(f"The weights lack {self.spec.file_name}, which their manifest lists.")
        if compute_sha256(path) != self.sha256:
            raise WeightsError(f"{self.spec.file_name} does not match the SHA-256 sum in its manifest. Fetch it again.")


@dataclass(frozen=True)
class _StoredManifest:
    """The schema of manifest.json. The configuration also applies to every nested dataclass."""

    __pydantic_config__: ClassVar["ConfigDict"] = {"extra": "forbid", "allow_inf_nan": False}

    format_version: int = field(metadata=stored_as("format"))
    known_limitations: list[str] = field(metadata=stored_as("limits"))
    models: list[ModelEntry]
    evaluation_results: EvaluationResults = field(metadata=stored_as("figures"))


@dataclass
class Manifest:
    """The models by their keys, the known limitations that the model card lists, and the measured results."""

    models: dict[str, ModelEntry] = field(default_factory=dict)
    known_limitations: list[str] = field(default_factory=list)
    evaluation_results: EvaluationResults = field(default_factory=EvaluationResults)

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        """Read and validate the manifest at `path`, migrating an earlier format.

        Raises
        ------
        WeightsError
            If the file is missing or invalid, or has a later format.
        """
        try:
            document = migrate_manifest(json.loads(path.read_bytes()))
            if document["format"] != FORMAT_VERSION:
                raise WeightsError(
                    f"These weights have format {document['format']}, and this version reads up to {FORMAT_VERSION}. "
                    "Upgrade covidapp."
                )
            stored = _get_adapter().validate_python(document)
        except FileNotFoundError:
            raise WeightsError(f"There is no {MANIFEST_FILE_NAME} in the weights directory {path.parent}.") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise WeightsError(f"The weights' {MANIFEST_FILE_NAME} is damaged ({_describe_error(error)}).") from error
        models = {entry.spec.key: entry for entry in stored.models}
        return cls(models, stored.known_limitations, stored.evaluation_results)

    def save(self, path: Path) -> None:
        """Write the manifest to `path` atomically, in the current format. A NaN raises a `ValueError`."""
        models = [entry for _, entry in sorted(self.models.items())]
        stored = _StoredManifest(FORMAT_VERSION, self.known_limitations, models, self.evaluation_results)
        text = json.dumps(_get_adapter().dump_python(stored, by_alias=True), indent=1, allow_nan=False)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")


def build_model_key(modality: Modality | None, name: str) -> str:
    """Return a model's key in the manifest, which is also the stem of its file name."""
    return f"{modality}-{name}" if modality else name


@cache
def _get_adapter() -> "TypeAdapter[_StoredManifest]":
    from pydantic import TypeAdapter  # Slow to import, and not needed by commands that load no weights.

    return TypeAdapter(_StoredManifest)


def _describe_error(error: Exception) -> str:
    """Return the location and message of the first validation error, or else the error's repr."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return repr(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
