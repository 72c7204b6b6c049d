"""The tab with a study's masks in 3D."""

from typing import Any

import gradio as gr
import numpy as np
import plotly.graph_objects as go

from covidapp.core.arrays import FloatArray, LabelMap
from covidapp.core.box import Box
from covidapp.core.labels import LUNGS, REGION_MAPS
from covidapp.errors import ScanError
from covidapp.pipeline.analysis import Analysis
from covidapp.render.palette import LEGENDS, format_css_color
from covidapp.render.views import compute_voxel_size
from covidapp.ui.lazy_view import LazyView, ViewContext
from covidapp.ui.markup import create_html
from covidapp.ui.page import Page
from covidapp.ui.plots import apply_plot_style

PLOT_HEIGHT = 560
# The number of cells along each axis of an outlined map's mesh. A filled map has twice as many.
MESH_CELL_COUNT = 56
SURFACE_LEVEL, PADDING = 0.4, 2


def add_surface_tab(page: Page, tab_id: str) -> None:
    view = LazyView(page, tab_id, lambda _, item: item.summary and item.summary.id)
    create_html('<p class="quiet">Drag to turn it. Click a name to show or hide that part.</p>')
    plot = gr.Plot(label="The lungs and lesions in 3D", show_label=False, container=False, elem_id="surface")

    def draw(context: ViewContext) -> dict[Any, Any]:
        if not context.loaded.edited.scan.is_volume:
            raise ScanError("One image has no 3D view. Upload a whole CT study.")
        return {plot: plot_surfaces(context.loaded.edited)}

    view.on_draw(draw, [plot])


def plot_surfaces(analysis: Analysis) -> go.Figure:
    """Plot each label of a volume as a mesh in mm, with x to the patient's left, y posterior and z superior."""
    masks, head_first = analysis.canonical_masks, np.s_[:: 1 if analysis.is_apex_first else -1]
    box = Box.from_mask(masks[LUNGS])
    if analysis.measurements.findings_ml:
        # Findings such as an effusion lie just outside the lungs.
        box = box.expand(0.15, Box.from_shape(masks[LUNGS].shape))
    spacing, meshes = np.array(compute_voxel_size(analysis)), []
    for name, labels in analysis.label_sets.items():
        legend, mask = LEGENDS[name], box.crop(masks[name])[head_first]
        for label in labels:
            if mesh := _build_mesh(mask, label, spacing, MESH_CELL_COUNT * (2 if legend.is_filled else 1)):
                mesh.update(name=legend.get_full_name(label), color=format_css_color(legend.colors[label]))
                # Regions share the lungs' surface, so they are hidden until their name is clicked.
                mesh.update(opacity=1 if legend.is_filled else 0.15, visible=name not in REGION_MAPS or "legendonly")
                meshes.append(mesh)
    scene = {
        **{f"{axis}axis": {"visible": False} for axis in "xyz"},
        "aspectmode": "data",
        "camera": {"eye": {"x": 0, "y": -2, "z": 0.2}},
        "annotations": _build_direction_markers(meshes, analysis.is_laterality_known),
    }
    return apply_plot_style(go.Figure(meshes), PLOT_HEIGHT, scene=scene)


def _build_mesh(labels: LabelMap, value: int, spacing: FloatArray, cell_count: int) -> go.Mesh3d | None:
    from scipy.ndimage import gaussian_filter  # Slow to import.
    from skimage.measure import marching_cubes

    strides = np.maximum(1, np.array(labels.shape) // cell_count)
    mask = np.pad(labels[:: strides[0], :: strides[1], :: strides[2]] == value, PADDING)
    smoothed = gaussian_filter(mask.astype(np.float32), (0.5, 0.8, 0.8))
    if smoothed.max() <= SURFACE_LEVEL:
        return None
    vertices, faces, _, _ = marching_cubes(smoothed, SURFACE_LEVEL)
    inferior, posterior, left = ((vertices - PADDING) * strides * spacing).astype(np.float32).T
    i, j, k = faces.T
    return go.Mesh3d(x=left, y=posterior, z=-inferior, i=i, j=j, k=k, showlegend=True, hoverinfo="name")


def _build_direction_markers(meshes: list[go.Mesh3d], is_laterality_known: bool) -> list[dict[str, Any]]:
    if not meshes:
        return []
    x, y, z = (np.concatenate([mesh[axis] for mesh in meshes]) for axis in "xyz")
    center = {"x": (x.min() + x.max()) / 2, "y": (y.min() + y.max()) / 2, "z": (z.min() + z.max()) / 2}
    positions = {"Head": {"z": z.max()}} | ({"R": {"x": x.min()}, "L": {"x": x.max()}} if is_laterality_known else {})
    return [
        {**center, **position, "text": f"<b>{text}</b>", "showarrow": False, "font": {"size": 18}}
        for text, position in positions.items()
    ]
