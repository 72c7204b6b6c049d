"""The legend of each label map. The colors are Okabe and Ito's colorblind-safe palette."""

from dataclasses import dataclass

from covidapp.core.labels import EFFUSION, LESIONS, LOBES, LUNGS, Effusion, Lesion, Lobe, Lung

Color = tuple[int, int, int]

SKY_BLUE, GREEN, YELLOW, VERMILION, ORANGE = (86, 180, 233), (0, 158, 115), (240, 228, 66), (213, 94, 0), (230, 159, 0)
BLUE, PURPLE, GRAY = (0, 114, 178), (204, 121, 167), (153, 153, 153)


@dataclass(frozen=True)
class Legend:
    """The name and color of each label of a map. Contours are always drawn, and interiors if `is_filled`."""

    title: str
    names: dict[int, str]
    colors: dict[int, Color]
    is_filled: bool
    qualifier: str = ""

    def get_full_name(self, label: int) -> str:
        return f"{self.names[label]} ({self.qualifier})" if self.qualifier else self.names[label]


# In drawing order.
LEGENDS = {
    EFFUSION: Legend(
        "Pleural effusion", {Effusion.EFFUSION: "Pleural effusion"}, {Effusion.EFFUSION: BLUE}, is_filled=True
    ),
    LESIONS: Legend(
        "Lesions",
        {Lesion.GROUND_GLASS: "Ground glass", Lesion.CONSOLIDATION: "Consolidation", Lesion.OPACITY: "Opacity"},
        {Lesion.GROUND_GLASS: YELLOW, Lesion.CONSOLIDATION: VERMILION, Lesion.OPACITY: ORANGE},
        is_filled=True,
    ),
    LOBES: Legend(
        "Estimated lobes",
        {
            Lobe.RUL: "Right upper lobe",
            Lobe.RML: "Right middle lobe",
            Lobe.RLL: "Right lower lobe",
            Lobe.LUL: "Left upper lobe",
            Lobe.LLL: "Left lower lobe",
        },
        {Lobe.RUL: PURPLE, Lobe.RML: ORANGE, Lobe.RLL: GRAY, Lobe.LUL: PURPLE, Lobe.LLL: GRAY},
        is_filled=False,
        qualifier="estimated",
    ),
    LUNGS: Legend(
        "Lungs",
        {Lung.RIGHT: "Right lung", Lung.LEFT: "Left lung"},
        {Lung.RIGHT: SKY_BLUE, Lung.LEFT: GREEN},
        is_filled=False,
    ),
}


def format_css_color(color: Color) -> str:
    return "#{:02x}{:02x}{:02x}".format(*color)
