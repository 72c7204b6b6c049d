"""The options of an analysis."""

from dataclasses import dataclass, field

from covidapp.core.labels import LESIONS, LUNGS, Modality
from covidapp.errors import OptionError, ScanError
from covidapp.models.manifest import ModelType
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.segmenters import list_segmenters

ROLES = ("segmenter", "classifier", "lungs")


class UnsupportedMethodError(ScanError):
    """The method `name` for `role` does not support `modality`."""

    def __init__(self, role: str, name: str, modality: Modality, supported_names: list[str]) -> None:
        super().__init__(role, name, modality, supported_names)
        self.role, self.name, self.modality, self.supported_names = role, name, modality, supported_names

    def __str__(self) -> str:
        return (
            f"The {self.role} {self.name} does not work on {self.modality.display_name}. These do: "
            f"{', '.join(self.supported_names)}."
        )


@dataclass(frozen=True)
class Options:
    """The methods and input declarations of an analysis. Field names are stored in result.json.

    Attributes
    ----------
    modality
        "ct" or "xray" skips the check that the scan shows a chest.
    segmenter, classifier, lungs
        The names of the methods for the lesions, the class and the lungs.
    sampled
        Whether a stack is a sample of a study's slices. It has no effect on a single image.
    """

    modality: str | None = None
    segmenter: str = "unet"
    classifier: str = "default"
    lungs: str = "unet"
    # Case ids hash the repr, and include this field only when it is true.
    sampled: bool = field(default=False, repr=False)

    def validate_names(self, weights: ModelRegistry) -> None:
        """Raise `OptionError` if the modality, or a method in `weights`, does not exist."""
        if self.modality not in (None, *Modality):
            raise OptionError(f"There is no modality '{self.modality}'. Choose from: {', '.join(Modality)}.")
        for role in ROLES:
            if getattr(self, role) not in (names := list_method_names(role, weights)):
                raise OptionError(f"There is no '{getattr(self, role)}' for {role}. Choose from: {', '.join(names)}.")

    def validate_modality_support(self, weights: ModelRegistry, modality: Modality) -> None:
        """Raise `ScanError` if a selected method does not support `modality`."""
        for role in ROLES:
            if getattr(self, role) not in (names := list_method_names(role, weights, modality)):
                raise UnsupportedMethodError(role, getattr(self, role), modality, names)


def list_method_names(role: str, weights: ModelRegistry, modality: Modality | None = None) -> list[str]:
    """Return the names of the methods for `role`, one of `ROLES`, with the default first."""
    if role == "classifier":
        names = weights.list_model_names(ModelType.CLASSIFIER, modality=modality)
    else:
        map_name = LUNGS if role == "lungs" else LESIONS
        names = [segmenter.name for segmenter in list_segmenters(weights, modality) if map_name in segmenter.label_sets]
    return sorted(dict.fromkeys(names), key=lambda name: name != getattr(Options, role))
