"""Enumerations of modalities, classes and predicted labels, and the label maps with their values."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum

from covidapp.core.arrays import LabelMap, MaskLike

CLASSES = ("normal", "pneumonia", "covid")
# The causes of pneumonia that the classifiers distinguish.
ETIOLOGIES = CLASSES[1:]
# A ground-truth class only: anything but COVID-19, including healthy.
NON_COVID = "non-covid"
CLASS_DISPLAY_NAMES = {"normal": "Normal", "pneumonia": "Other pneumonia", "covid": "COVID-19"}


class Modality(StrEnum):
    CT = "ct"
    XRAY = "xray"

    @property
    def display_name(self) -> str:
        return "CT" if self is Modality.CT else "X-ray"


class PredictedLabel(StrEnum):
    NORMAL = "normal"
    ABNORMAL = "abnormal"
    COVID = "covid"
    PNEUMONIA = "pneumonia"
    UNCERTAIN = "uncertain"


class Label(IntEnum):
    """A value of a label map. 0 is always background."""

    @property
    def key(self) -> str:
        """The label's name in result.json and in column names."""
        return self.name.lower()


class Lung(Label):
    RIGHT = 1
    LEFT = 2


class Lesion(Label):
    GROUND_GLASS = 1
    CONSOLIDATION = 2
    OPACITY = 3


class Lobe(Label):
    RUL = 1
    RML = 2
    RLL = 3
    LUL = 4
    LLL = 5


class Effusion(Label):
    EFFUSION = 1


LOBES_BY_LUNG = {Lung.RIGHT: (Lobe.RUL, Lobe.RML, Lobe.RLL), Lung.LEFT: (Lobe.LUL, Lobe.LLL)}

LUNGS, LESIONS, LOBES, EFFUSION = "lungs", "lesions", "lobes", "effusion"
# Label maps that subdivide the lungs. Every label gets the same measurements as a lung.
REGION_MAPS: dict[str, type[Label]] = {LOBES: Lobe}
# Label maps of findings outside the lungs. Only their volume is measured.
FINDING_MAPS: dict[str, type[Label]] = {EFFUSION: Effusion}

# Label maps by name, all of one shape.
LabelMaps = Mapping[str, LabelMap]
# The same, except that a map may be boolean, as the lungs are until they are split into right and left.
NamedMasks = Mapping[str, MaskLike]
# The possible values of each label map, by map name.
LabelSets = Mapping[str, tuple[Label, ...]]
