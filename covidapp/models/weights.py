"""Finding weights, in a directory or on the Hugging Face Hub, and loading each model once."""

import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from covidapp.core.labels import Modality
from covidapp.core.threads import map_slices
from covidapp.errors import WeightsError
from covidapp.models.manifest import MANIFEST_FILE_NAME, Manifest, ModelType, build_model_key
from covidapp.models.network import Network

WEIGHTS_ENVIRONMENT_VARIABLE = "COVIDAPP_WEIGHTS"
HUB_PREFIX = "hf://"

Model = TypeVar("Model", bound=Network)
WeightsSource = str | os.PathLike[str] | None


class ModelRegistry:
    """A weights directory. Each model is verified against its checksum, and loaded, on first use."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = Manifest.load(directory / MANIFEST_FILE_NAME)
        self._loaded: dict[str, Network] = {}
        self._verified: set[str] = set()
        self._load_locks: dict[str, threading.Lock] = {}

    def get_model(self, model_class: type[Model], name: str, modality: Modality | None = None) -> Model:
        """Return the model `name` for `modality`, as an instance of `model_class`.

        Raises
        ------
        WeightsError
            If the manifest has no such model, or its file is missing or has another checksum.
        """
        key = build_model_key(modality, name)
        if key not in self.manifest.models:
            raise WeightsError(f"These weights have no model {key}.")
        with self._load_locks.setdefault(key, threading.Lock()):
            model = self._loaded.get(key)
            if not isinstance(model, model_class):
                model = self._loaded[key] = model_class(self.manifest.models[key], self._get_verified_path(key))
            return model

    def verify_checksums(self) -> None:
        """Verify every model now instead of on first use. Raises a `WeightsError` on a mismatch."""
        map_slices(self._get_verified_path, list(self.manifest.models))

    def list_model_names(self, *model_types: ModelType, modality: Modality | None = None) -> list[str]:
        """Return the sorted names of the models of `model_types`, for `modality` or else for any."""
        specs = (entry.spec for entry in self.manifest.models.values())
        return sorted(
            {spec.name for spec in specs if spec.model_type in model_types and modality in (None, spec.modality)}
        )

    def _get_verified_path(self, key: str) -> Path:
        entry = self.manifest.models[key]
        if key not in self._verified:
            entry.verify_checksum(self.directory / entry.spec.file_name)
            self._verified.add(key)
        return self.directory / entry.spec.file_name


def get_bundled_weights_directory() -> Path:
    """A wheel has the weights inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return package / "weights" if (package / "weights").is_dir() else package.parent / "weights"


def load_weights(source: "WeightsSource | ModelRegistry" = None) -> ModelRegistry:
    """Open a set of weights. The registry is cached until its manifest changes.

    Parameters
    ----------
    source
        A directory or `hf://OWNER/REPO[@REVISION]`. The default is COVIDAPP_WEIGHTS, or else the bundled weights.

    Raises
    ------
    WeightsError
        If the weights cannot be found or downloaded, or their manifest is invalid.
    """
    if isinstance(source, ModelRegistry):
        return source
    name = os.fspath(source or os.environ.get(WEIGHTS_ENVIRONMENT_VARIABLE) or get_bundled_weights_directory())
    directory = _fetch_from_hub(name) if name.startswith(HUB_PREFIX) else Path(name).expanduser().resolve()
    if not directory.is_dir():
        raise WeightsError(f"The weights directory {directory} does not exist.")
    manifest = directory / MANIFEST_FILE_NAME
    return _open_registry(directory, manifest.stat().st_mtime_ns if manifest.exists() else 0)


@lru_cache(4)
def _open_registry(directory: Path, _manifest_mtime_ns: int) -> ModelRegistry:
    return ModelRegistry(directory)


@lru_cache(4)
def _fetch_from_hub(address: str) -> Path:
    from covidapp.models.hub import download_weights  # Slow to import.

    return download_weights(address.removeprefix(HUB_PREFIX))
