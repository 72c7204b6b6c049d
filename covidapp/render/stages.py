"""The stage images of each published method for one slice, with their explanations."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from covidapp.core.arrays import Image, Mask, MaskLike, RgbImage
from covidapp.core.box import Box
from covidapp.core.labels import LESIONS, LUNGS, Lesion, Lung, Modality
from covidapp.core.resample import get_image_size, resize_image, resize_labels
from covidapp.methods import ldn, watershed
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.baseline_methods import CHAINS, FOUR_BLOCK, LIGHT, TWO_PATH, BaselineMethodOutputs
from covidapp.pipeline.comparison import get_verdict_title
from covidapp.pipeline.fat import find_fat
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.render import glossary, overlays
from covidapp.render.palette import LEGENDS, ORANGE, SKY_BLUE, VERMILION, YELLOW, Color

BAR_CHART_SIDE = 480
_MARKER_COLORS = {watershed.LUNG: SKY_BLUE, watershed.BACKGROUND: VERMILION}
# By 1 for a pixel of the filled region plus 2 for a pixel of the corrected region.
_CORRECTION_COLORS = {1: VERMILION, 2: ORANGE, 3: SKY_BLUE}
# Maps the relative density midway between the default marker thresholds to the middle of the heatmap.
_PRIOR_OFFSET = 0.5 + (watershed.MarkerThresholds.lung + watershed.MarkerThresholds.background) / 4
_LUNG_LEGEND = {"Lung": LEGENDS[LUNGS].colors[Lung.RIGHT]}
LESION_LEGEND = {**_LUNG_LEGEND, "Lesion": ORANGE}
_DENSITY_LEGEND = {"Air": overlays.BLACK, "Tissue": overlays.WHITE}


@dataclass(frozen=True, eq=False)
class Stage:
    """One step's image. `legend` names its colors, and `frames` holds the iterations of an iterative step."""

    name: str
    image: Image
    explanation: str
    legend: Mapping[str, Color] = field(default_factory=dict)
    frames: Sequence[RgbImage] = ()


@dataclass(frozen=True, eq=False)
class StageRow:
    """One method's stages, and the `seconds` that they took to compute."""

    title: str
    stages: list[Stage]
    citation: str
    seconds: float

    @property
    def pictures(self) -> dict[str, RgbImage]:
        """The RGB images by stage name."""
        return {stage.name: _convert_to_rgb(stage.image) for stage in self.stages}


def draw_stages(analysis: Analysis, index: int | None = None) -> list[StageRow]:
    """Draw what each published method does to one slice.

    Parameters
    ----------
    analysis
        Its weights are opened again, and must not have changed.
    index
        The slice, counted from 0. The default is the most affected.

    Returns
    -------
    A row for each method, with its `title`, its RGB `pictures` by name, and the `seconds` that it took.

    Raises
    ------
    WeightsError
        If the weights are missing or have changed.
    """
    return draw_methods(BaselineMethodOutputs.from_analysis(analysis, analysis.provenance.reload_weights(), index))


def draw_methods(view: BaselineMethodOutputs) -> list[StageRow]:
    """Return the rows of the watershed, the level set and, on CT, the two-path CNN for the slice of `view`."""
    level_set_title = "Four-block CNN and saliency level set" if view.has_model(FOUR_BLOCK) else "Saliency level set"
    rows = [
        _draw_timed_row("Watershed and light CNN", glossary.LIGHT_PAPER, _draw_watershed_stages, view),
        _draw_timed_row(level_set_title, glossary.FOUR_BLOCK_PAPER, _draw_level_set_stages, view),
    ]
    if view.has_model(TWO_PATH):
        rows.append(_draw_timed_row("Two-path CNN", glossary.TWO_PATH_PAPER, _draw_two_path_stages, view))
    return rows


def draw_chain(view: BaselineMethodOutputs, watershed_lungs: Mask | None = None) -> StageRow:
    """Return the row of the published chain, which uses no U-Net, for the slice of `view`.

    `watershed_lungs` is the watershed's mask of the whole volume, if the caller already has it.
    """
    view = view.use_watershed_lungs() if watershed_lungs is None else replace(view, unresized_lung_mask=watershed_lungs)
    papers = [glossary.LIGHT_PAPER, glossary.FOUR_BLOCK_PAPER]
    if view.has_model(TWO_PATH):
        papers.append(glossary.TWO_PATH_PAPER)
    return _draw_timed_row("The published chain", "; ".join(papers), _draw_chain_stages, view)


def compute_lung_box(lungs: Mask) -> Box:
    """Return the box around `lungs` to which stage images are cropped."""
    return Box.from_mask(lungs).expand(0.06, Box.from_shape(lungs.shape), min_fraction=0.45)


def draw_lesion_overlay(view: BaselineMethodOutputs, lesions: MaskLike | None) -> RgbImage:
    """Return the lungs' box of `view`, overlaid with its lungs and with `lesions` unless that is None."""
    masks: dict[str, MaskLike] = {LUNGS: view.lungs}
    if lesions is not None:
        masks[LESIONS] = (lesions > 0) * np.uint8(Lesion.OPACITY)
    box = compute_lung_box(view.lungs)
    return overlays.draw_overlay(box.crop(view.image), {name: box.crop(mask) for name, mask in masks.items()})


def build_difference_legend(first_only: str, second_only: str, both: str) -> dict[str, Color]:
    """Return the legend of `draw_difference` with these names."""
    return {first_only: VERMILION, second_only: SKY_BLUE, both: YELLOW}


def draw_difference(
    view: BaselineMethodOutputs, name: str, first: Mask, second: Mask, legend: Mapping[str, Color]
) -> Stage:
    """Draw where two boolean masks on `view.image` differ, with a `legend` from `build_difference_legend`."""
    crop, colors = compute_lung_box(view.lungs | first | second).crop, dict(enumerate(legend.values(), 1))
    labels = crop(first + 2 * second.astype(np.uint8))
    return Stage(name, overlays.blend_labels(overlays.draw_overlay(crop(view.image)), labels, colors, 0.7), "", legend)


def _convert_to_rgb(image: Image) -> RgbImage:
    return overlays.draw_overlay(image) if image.ndim == 2 else np.asarray(image, np.uint8)


def _draw_timed_row(
    title: str, citation: str, draw: Callable[[BaselineMethodOutputs], Iterator[Stage]], view: BaselineMethodOutputs
) -> StageRow:
    start_time = time.perf_counter()
    stages = list(draw(view))
    return StageRow(title, stages, citation, time.perf_counter() - start_time)


def _draw_probability_stage(
    view: BaselineMethodOutputs, classifier: str, explanation: str, name: str = "Class probabilities"
) -> Iterator[Stage]:
    if view.has_model(classifier) and (classification := view.classify_slice(classifier)):
        title = get_verdict_title(view.analysis, classification)
        bars = overlays.draw_probability_bars(classification.probabilities, BAR_CHART_SIDE)
        yield Stage(name, bars, f"{explanation} Its verdict: {title}.", {"Probability": SKY_BLUE})


def _draw_watershed_stages(view: BaselineMethodOutputs) -> Iterator[Stage]:
    result, size, background = view.watershed, get_image_size(view.image), overlays.draw_overlay(view.image)

    def draw_labels(labels: MaskLike, colors: dict[int, Color]) -> RgbImage:
        return overlays.blend_labels(background, resize_labels(labels, size), colors, 0.55)

    yield Stage("Grey", background, "The input, as 256 grey levels.", _DENSITY_LEGEND)
    yield Stage(
        "Elevation",
        overlays.apply_colormap(resize_image(overlays.normalize_to_uint8(np.sqrt(result.elevation)), size)),
        "The Sobel gradient, read as a landscape: even areas are valleys, and edges are ridges.",
        overlays.build_colormap_legend(cv2.COLORMAP_VIRIDIS, "Even", "Weak edge", "Strong edge"),
    )
    if view.analysis.modality is Modality.XRAY:
        yield Stage(
            "Lung prior",
            overlays.draw_heatmap(view.image, resize_image(np.clip(_PRIOR_OFFSET - result.density / 2, 0, 1), size)),
            "A mean lung shape is registered to the image and combined with its contrast. The markers come from this.",
            overlays.build_heatmap_legend("Background", "Undecided", "Lung"),
        )
    yield Stage(
        "Markers",
        draw_labels(result.markers, _MARKER_COLORS),
        "Seeds for the flooding: what is surely lung, and what surely is not. What stays grey is undecided.",
        {"Lung marker": SKY_BLUE, "Background marker": VERMILION},
    )
    yield Stage(
        "Basins",
        draw_labels(result.basins, LEGENDS[LUNGS].colors),
        "Water rises from both kinds of marker until it meets on the ridges. This is what the lung markers flooded.",
        _LUNG_LEGEND,
    )
    yield Stage(
        "Filled region",
        resize_image(result.filled * np.uint8(255), size),
        "Small components are removed, and the holes that vessels and lesions left are filled.",
        {"Lung": overlays.WHITE, "All else": overlays.BLACK},
    )
    if view.analysis.modality is Modality.CT:
        yield Stage(
            "Dense lung",
            draw_labels(result.filled + 2 * result.corrected.astype(np.uint8), _CORRECTION_COLORS),
            "Dense lesions at the pleura are added by their texture and position, and the diaphragm's dome is removed.",
            dict(zip(("Removed", "Added", "Unchanged"), _CORRECTION_COLORS.values(), strict=True)),
        )
    lungs = result.lungs
    if view.analysis.prepared.in_lung_window:
        lungs = lungs & ~find_fat(view.image, lungs)
        yield Stage(
            "Without fat",
            draw_labels(result.lungs + 2 * lungs.astype(np.uint8), _CORRECTION_COLORS),
            "Fat under the diaphragm resembles dense lung, and is removed by its HU.",
            {"Removed": VERMILION, "Unchanged": SKY_BLUE},
        )
    yield Stage(
        "Contours",
        overlays.draw_overlay(view.image, {LUNGS: lungs}),
        "That region's edge, on the input.",
        _LUNG_LEGEND,
    )
    yield Stage(
        "Crop",
        result.crop_box.crop(view.image),
        "The box around the region, which the paper passes to the light CNN.",
        _DENSITY_LEGEND,
    )
    yield from _draw_probability_stage(
        view, LIGHT, "The light CNN classifies this slice, using the lungs of the answer."
    )


def _draw_level_set_stages(view: BaselineMethodOutputs) -> Iterator[Stage]:
    explanation = "The four-block CNN judges the lungs of the answer. Lesions are sought whatever it says."
    yield from _draw_probability_stage(view, FOUR_BLOCK, explanation)
    result = view.saliency
    yield Stage(
        "Lungs",
        draw_lesion_overlay(view, None),
        "The lungs of the answer. The level set works within them only.",
        _LUNG_LEGEND,
    )
    is_radiograph, intensity = view.analysis.modality is Modality.XRAY, result.evolution.intensity
    yield Stage(
        "Above healthy lung" if is_radiograph else "Without vessels",
        cv2.convertScaleAbs(np.maximum(intensity, 0) * result.lungs, alpha=2 if is_radiograph else 1),
        "The equalised image minus an atlas of the mean healthy lung."
        if is_radiograph
        else "An opening removes bright structures that are narrower than a lesion.",
        {"As healthy lung": overlays.BLACK, "Brighter": overlays.WHITE} if is_radiograph else _DENSITY_LEGEND,
    )
    yield Stage(
        "Saliency map",
        overlays.apply_colormap(cv2.convertScaleAbs(result.evolution.saliency), cv2.COLORMAP_INFERNO),
        "How much each pixel differs from healthy lung, by its brightness, texture and position.",
        overlays.build_colormap_legend(cv2.COLORMAP_INFERNO, "As healthy lung", "Borderline", "Salient"),
    )
    frames = [
        overlays.draw_overlay(result.grayscale, {LESIONS: foreground * np.uint8(Lesion.OPACITY)}, opacity=0.15)
        for foreground in result.evolution.iterations
    ]
    for iteration in sorted({0, len(frames) // 6, len(frames) // 2, len(frames) - 1}):
        yield Stage(
            f"Contour, step {iteration}",
            frames[iteration],
            "The contour starts around the salient regions. At each step a pixel at its edge joins the side whose "
            "brightness and saliency are more like its own.",
            {"Inside the contour": ORANGE},
            frames,
        )
    yield Stage(
        "Mask",
        draw_lesion_overlay(view, result.lesions),
        "The regions of the last contour that contain a saliency peak.",
        LESION_LEGEND,
    )


def _draw_two_path_stages(view: BaselineMethodOutputs) -> Iterator[Stage]:
    channels = view.two_path.channels
    lung_mask, zscored = channels.lungs[..., None], overlays.normalize_to_uint8(channels.zscored)
    yield Stage("Z-score", zscored, "The slice less its mean, over its standard deviation.", _DENSITY_LEGEND)
    yield Stage("Lungs", zscored * channels.lungs, "Only the lungs are kept. This is the first input.", _DENSITY_LEGEND)
    yield Stage(
        "Fuzzy clusters",
        overlays.apply_colormap(channels.clusters * np.uint8(255 // view.settings.cluster_count)) * lung_mask,
        f"Fuzzy c-means sorts the lungs' grey levels into {view.settings.cluster_count} clusters. "
        "This is the second input.",
        overlays.build_colormap_legend(cv2.COLORMAP_VIRIDIS, "Darker clusters", "Middle", "Brightest"),
    )
    yield Stage(
        "Kirsch edges",
        overlays.normalize_to_uint8(np.sqrt(ldn.compute_kirsch_edges(channels.grayscale).clip(min=0))),
        "The strongest response of eight edge filters, one for each point of the compass.",
        {"No edge": overlays.BLACK, "Strong edge": overlays.WHITE},
    )
    yield Stage(
        "LDN",
        overlays.apply_colormap(channels.ldn_codes * np.uint8(256 // ldn.CODE_COUNT), cv2.COLORMAP_TWILIGHT)
        * lung_mask,
        "The local directional number pattern codes texture by the filters that respond most and least. "
        "This is the third input.",
        overlays.build_colormap_legend(
            cv2.COLORMAP_TWILIGHT, "Brighter to the right", "Above", "To the left", "Below", cyclic=True
        ),
    )
    yield Stage(
        "Probability",
        overlays.draw_heatmap(channels.grayscale, view.two_path.probability * channels.lungs),
        "The network judges each pixel by a small patch around it, for detail, and a large one, for context.",
        overlays.build_heatmap_legend("Unlikely", "Even", "Surely lesion"),
    )
    yield Stage(
        "Mask",
        draw_lesion_overlay(view, view.two_path.lesions),
        "The pixels that are more likely lesion than not.",
        LESION_LEGEND,
    )
    if SegmentationRunner(view.analysis.prepared, view.weights).get_segmenter(view.analysis.options.lungs).is_coarse:
        yield Stage(
            "Confirmed",
            draw_lesion_overlay(view, view.confirmed_lesions),
            "The watershed's lungs include other tissue, so only the lesions that touch the level set's are kept.",
            LESION_LEGEND,
        )


def _draw_chain_stages(view: BaselineMethodOutputs) -> Iterator[Stage]:
    yield Stage("Input", view.image, "No U-Net takes part in what follows.", _DENSITY_LEGEND)
    if not view.lungs.any():
        title = "The watershed finds no lung here, so the chain ends"
        yield Stage(
            title, draw_lesion_overlay(view, None), "A slice without lung gets no class and no mask.", _DENSITY_LEGEND
        )
        return
    explanation = "Each later step works within these lungs, and not within the U-Net's."
    if view.analysis.scan.is_volume:
        explanation += " Fragments that are small in 3D have been removed from them."
    yield Stage("1. Watershed lungs", draw_lesion_overlay(view, None), explanation, _LUNG_LEGEND)
    classifier = CHAINS[view.analysis.modality].classifier
    classifier_title = glossary.get_method_term(classifier).title
    yield from _draw_probability_stage(
        view, classifier, f"{classifier_title}, on this image alone and in the watershed's lungs.", "2. Classifier"
    )
    lesions, explanation = (
        view.saliency.lesions,
        "The level set's lesions, and the verdict from them and the classifier.",
    )
    yield Stage(
        "3. Level set",
        draw_lesion_overlay(view, lesions),
        "It proposes lesions, whatever the classifier said.",
        LESION_LEGEND,
    )
    if view.has_model(TWO_PATH):
        yield Stage(
            "4. Two-path CNN",
            draw_lesion_overlay(view, view.two_path.lesions),
            "It outlines lesions by itself.",
            LESION_LEGEND,
        )
        lesions, explanation = (
            view.confirmed_lesions,
            "The two-path CNN's lesions that touch the level set's, and the verdict from them and the classifier.",
        )
    involvement = f"{np.count_nonzero(lesions) / np.count_nonzero(view.lungs):.1%} involved"
    name = (
        f"Result: {view.classify_chain(lesions).title}, {involvement}"
        if view.has_model(classifier)
        else f"Result: {involvement}"
    )
    yield Stage(name, draw_lesion_overlay(view, lesions), explanation, LESION_LEGEND)
