"""The viewer's tools, which depend on the scan's units and label maps."""

from covidapp.core.labels import LESIONS, LUNGS
from covidapp.core.scan import LUNG_WINDOW
from covidapp.pipeline.analysis import Analysis
from covidapp.render import summary
from covidapp.render.overlays import OPACITY
from covidapp.render.palette import LEGENDS
from covidapp.render.templating import render_template
from covidapp.ui.viewer.strokes import list_paintable_maps
from covidapp.ui.viewer.volume import WHITE_LEVEL

# The values that are shown as black and as white.
HU_WINDOWS = {"Lung": LUNG_WINDOW, "Narrow": (-1050, -250), "Soft tissue": (-160, 240), "Bone": (-500, 1300)}
GRAYSCALE_WINDOWS = {
    "As saved": (0, WHITE_LEVEL),
    "Dark parts": (0, 0.7 * WHITE_LEVEL),
    "Bright parts": (0.3 * WHITE_LEVEL, WHITE_LEVEL),
}
_ERASER_NOUNS = {LESIONS: "lesion", LUNGS: "lung"}


def render_toolbar(analysis: Analysis) -> str:
    return render_template(
        "ui/templates/viewer_tools.html",
        analysis=analysis,
        windows=HU_WINDOWS if analysis.scan.has_hu(analysis.modality) else GRAYSCALE_WINDOWS,
        legends=LEGENDS,
        opacity=OPACITY,
        legend_html=summary.render_analysis_legend(analysis),
        paintable_maps={name: _ERASER_NOUNS.get(name, name) for name in list_paintable_maps(analysis)},
    )
