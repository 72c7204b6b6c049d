"""The provenance of an analysis, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from covidapp.core.files import compute_sha256
from covidapp.errors import WeightsError
from covidapp.models.evaluation_results import EvaluationResults
from covidapp.models.manifest import MANIFEST_FILE_NAME
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory, load_weights
from covidapp.pipeline.user_masks import USER_MASK_DESCRIPTION, USER_SEGMENTER_NAME
from covidapp.version import VERSION

WEIGHTS_ID_LENGTH = 12


@dataclass(frozen=True)
class Provenance:
    """The weights and the methods behind an analysis.

    Attributes
    ----------
    weights_directory
        None stands for the bundled weights, whose path differs between machines.
    checksums
        The SHA-256 checksum of each model for this modality, by its key.
    used_model_keys
        The keys of the models that ran.
    method_descriptions
        A description of the method behind each label map.
    segmenter_names
        The name of the segmenter of the lungs and of the lesions, and "own" for each map that the user supplied.
    training_sources
        The data sources that trained the segmenters and the classifier.
    evaluation_results
        The weights' pooled measurements for this modality.
    weights_id
        The start of the manifest's SHA-256 checksum, which covers the models and their calibrations.
    fine_tuned_model_keys
        The models that ran and were trained on from other weights, except bundled ones.
    version
        The version of covidapp that ran the models.
    """

    weights_directory: Path | None
    checksums: dict[str, str]
    used_model_keys: tuple[str, ...]
    method_descriptions: dict[str, str]
    segmenter_names: dict[str, str]
    training_sources: tuple[str, ...]
    evaluation_results: EvaluationResults
    weights_id: str
    fine_tuned_model_keys: tuple[str, ...]
    version: str = VERSION

    def add_model(self, key: str, label_map: str, method: str) -> "Provenance":
        """Return a copy that records the model `key`, and `method` as the description of `label_map`."""
        return replace(
            self,
            used_model_keys=tuple(dict.fromkeys((*self.used_model_keys, key))),
            method_descriptions={**self.method_descriptions, label_map: method},
        )

    def credit_user(self, map_names: Sequence[str]) -> "Provenance":
        """Return a copy that records the label maps `map_names` as the user's."""
        return replace(
            self,
            method_descriptions=self.method_descriptions | dict.fromkeys(map_names, USER_MASK_DESCRIPTION),
            segmenter_names=self.segmenter_names | dict.fromkeys(map_names, USER_SEGMENTER_NAME),
        )

    def is_user_mask(self, map_name: str) -> bool:
        return self.segmenter_names.get(map_name) == USER_SEGMENTER_NAME

    def reload_weights(self) -> ModelRegistry:
        """Open the same weights again, or raise a `WeightsError` if their checksums have changed."""
        weights = load_weights(self.weights_directory or get_bundled_weights_directory())
        models = weights.manifest.models
        if any(key not in models or models[key].sha256 != sha256 for key, sha256 in self.checksums.items()):
            raise WeightsError("The weights have changed since this analysis was made. Analyse the scan again.")
        return weights


def compute_weights_id(weights: ModelRegistry) -> str:
    return compute_sha256(weights.directory / MANIFEST_FILE_NAME)[:WEIGHTS_ID_LENGTH]


def find_fine_tuned_models(weights: ModelRegistry, keys: Iterable[str]) -> tuple[str, ...]:
    """Return those of `keys` whose model was trained from initial weights, and is not bundled."""
    bundled_directory = get_bundled_weights_directory()
    # A deployment that takes its weights from the Hub has no bundled ones.
    bundled_models = load_weights(bundled_directory).manifest.models if bundled_directory.is_dir() else {}
    bundled_checksums, models = {entry.sha256 for entry in bundled_models.values()}, weights.manifest.models
    return tuple(
        key
        for key in keys
        if models[key].sha256 not in bundled_checksums
        and any(parent.role == "initial weights" for parent in models[key].training.parents)
    )
