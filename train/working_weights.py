"""The weights directory that training commands write to."""

import shutil
from collections.abc import Collection
from pathlib import Path

from covidapp.errors import DataError
from covidapp.models.manifest import MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME
from covidapp.models.weights import ModelRegistry, load_weights


def open_working_weights(directory: Path, base: ModelRegistry) -> ModelRegistry:
    """Open `directory`. A new one is first filled with a copy of `base`, so that it serves the whole product."""
    if not (directory / MANIFEST_FILE_NAME).exists():
        directory.mkdir(parents=True, exist_ok=True)
        model_files = [entry.spec.file_name for entry in base.manifest.models.values()]
        # The manifest is copied last, so that an interrupted copy is repeated.
        for name in (
            *model_files,
            *(path.name for path in base.directory.glob(MODEL_CARD_FILE_NAME)),
            MANIFEST_FILE_NAME,
        ):
            shutil.copyfile(base.directory / name, directory / name)
    return load_weights(directory)


def check_same_base(working: ModelRegistry, base: ModelRegistry, trained_keys: Collection[str]) -> None:
    """Raise a `DataError` unless `working` is a separate copy of `base`, apart from the models in `trained_keys`."""
    if working.directory == base.directory:
        raise DataError("The weights to start from would be overwritten. Name another directory with --weights.")
    checksums, base_checksums = (
        {key: entry.sha256 for key, entry in weights.manifest.models.items() if key not in trained_keys}
        for weights in (working, base)
    )
    if checksums != base_checksums:
        raise DataError(
            f"{working.directory} has other models than the weights to start from. Name a new directory with --weights "
            "or --runs."
        )
