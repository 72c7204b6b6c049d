"""Marker-based watershed: lung segmentation without a neural network.

The paper does not specify its markers. On CT they are the air inside the body. On a radiograph they are the pixels
that a registered shape prior and the local contrast identify as lung or background.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, LabelMap, Mask
from covidapp.core.box import Box
from covidapp.core.histogram import compute_percentile
from covidapp.core.morphology import (
    close_mask,
    compute_convex_hull,
    create_ellipse_mask,
    dilate_mask,
    fill_holes,
    open_mask,
    select_largest_components,
)
from covidapp.core.resample import get_image_size, resize_image, resize_labels
from covidapp.methods import lung_prior, pleura
from covidapp.methods.features import select_row_ends
from covidapp.methods.parameters import FITTED_PARAMETERS, FittedParameters, RadiographWatershedParameters

# All lengths in this module are in pixels of this size.
WORKING_SIZE = (192, 192)
UNSET, BACKGROUND, LUNG = 0, 1, 2
CT_BLUR_SIGMA, RADIOGRAPH_BLUR_SIGMA = 0.8, 2.0

# The image without this margin has lung and tissue but no padding, which would pull Otsu's threshold below air.
CT_MARGIN = 38
# Fractions of the slice's intensity range. Below the minimum contrast, Otsu's threshold separates fat from muscle
# because the slice's center has no air, and the fallback threshold replaces it.
MIN_OTSU_CONTRAST, FALLBACK_TISSUE_THRESHOLD = 0.15, 0.6
# That range excludes the padding around a round field of view, which an export can put far below air.
_FIELD_OF_VIEW = create_ellipse_mask(WORKING_SIZE, 0.92)
# An opening of this diameter removes the scanner table.
TABLE_WIDTH = 5
MAX_TISSUE_COMPONENTS, MIN_TISSUE_FRACTION = 8, 0.03
# An air component with this fraction of its area within the tissue's convex hull is inside the body.
MIN_ENCLOSED_FRACTION = 0.35
AIR_PERCENTILE = 5
MAX_AIR_COMPONENTS = 6
# The flooding is limited to a dilation of the air by this diameter.
CT_SEARCH_DIAMETER = 31

MAX_LUNG_COMPONENTS, MIN_LUNG_FRACTION = 4, 0.06
MIN_COMPONENT_AREA_PX = 0.004 * WORKING_SIZE[0] * WORKING_SIZE[1]
# Closings that include the vessels. Joined lungs get the smaller one, which leaves the mediastinum out.
CLOSING_DIAMETER, JOINED_CLOSING_DIAMETER = 13, 5
MIN_HEART_WIDTH = 21

# The crop's margin as a fraction of the lungs' box, and its minimum size as a fraction of the image.
CT_CROP_MARGIN, CT_MIN_CROP_FRACTION = 0.04, 0.45
RADIOGRAPH_CROP_MARGIN, RADIOGRAPH_MIN_CROP_FRACTION = 0.1, 0.7


@dataclass(frozen=True)
class MarkerThresholds:
    """Relative densities, from lung (0) to tissue (1).

    Attributes
    ----------
    lung
        Pixels below it can be lung markers.
    background
        Pixels above it are background markers.
    """

    lung: float = FITTED_PARAMETERS.ct_watershed.lung_marker_threshold
    background: float = FITTED_PARAMETERS.ct_watershed.background_marker_threshold


@dataclass(frozen=True, eq=False)
class WatershedResult:
    """The output of each step. `lungs` and `crop_box` are on the input's pixels, the rest at `WORKING_SIZE`.

    Attributes
    ----------
    grayscale, elevation
        The resized input and its Sobel gradient magnitude.
    density
        The relative density to which `MarkerThresholds` apply.
    markers
        `UNSET`, `BACKGROUND` or `LUNG` for each pixel.
    basins, filled
        The region flooded from the lung markers, before and after hole filling.
    corrected
        On CT, `filled` with dense lung added and the diaphragm's dome removed. On a radiograph, `filled`.
    lungs, crop_box
        `corrected` at the input's size, and the box that the light CNN classifies.
    """

    grayscale: Image
    elevation: Image
    density: FloatArray
    markers: LabelMap
    basins: Mask
    filled: Mask
    corrected: Mask
    lungs: Mask
    crop_box: Box


def segment_lungs(
    image: Image,
    *,
    is_radiograph: bool,
    thresholds: MarkerThresholds = MarkerThresholds(),
    parameters: FittedParameters = FITTED_PARAMETERS,
) -> WatershedResult:
    """Segment the lungs of one image.

    Parameters
    ----------
    image
        An upright 8-bit CT slice or frontal radiograph, of any size.
    is_radiograph
        Selects the markers.
    thresholds
        The marker thresholds.
    parameters
        The fitted regressions and shape prior.

    Returns
    -------
    The output of each step. If no lung is found, the masks are empty and the crop is the whole image.
    """
    grayscale = resize_image(image, WORKING_SIZE)
    if is_radiograph:
        equalized = cv2.equalizeHist(grayscale)
        smoothed = cv2.GaussianBlur(equalized, (0, 0), RADIOGRAPH_BLUR_SIGMA)
        markers, density = _compute_radiograph_markers(equalized, thresholds, parameters.radiograph_watershed)
    else:
        smoothed = cv2.GaussianBlur(grayscale, (0, 0), CT_BLUR_SIGMA)
        markers, density = _compute_ct_markers(smoothed, thresholds)
    elevation = cv2.magnitude(cv2.Sobel(smoothed, cv2.CV_32F, 1, 0), cv2.Sobel(smoothed, cv2.CV_32F, 0, 1))
    basins = _flood_basins(elevation, markers)
    corrected = filled = _fill_basins(basins)
    if not is_radiograph:
        logits = pleura.compute_dense_lung_logits(filled, density, parameters.ct_watershed.dense_lung_coefficients)
        extended = pleura.add_dense_lung(filled, logits, parameters.ct_watershed.dense_lung_threshold)
        corrected = pleura.remove_diaphragm_dome(extended, basins, density)
    lungs = resize_image(corrected.astype(np.uint8) * 255, get_image_size(image)) > 127
    crop_box = _compute_crop_box(lungs, is_radiograph)
    return WatershedResult(grayscale, elevation, density, markers, basins, filled, corrected, lungs, crop_box)


def segment_body(image: Image) -> Mask:
    """Return the patient's cross-section in the 8-bit CT slice `image`, with the lungs and without the table."""
    smoothed = cv2.GaussianBlur(resize_image(image, WORKING_SIZE), (0, 0), CT_BLUR_SIGMA)
    tissue, cavity = _segment_tissue_and_cavity(smoothed)
    return resize_labels(tissue | cavity, get_image_size(image))


def _compute_crop_box(lungs: Mask, is_radiograph: bool) -> Box:
    box, bounds = Box.from_mask(lungs), Box.from_shape(lungs.shape)
    if is_radiograph:
        return box.expand(RADIOGRAPH_CROP_MARGIN, bounds, min_fraction=RADIOGRAPH_MIN_CROP_FRACTION)
    return box.expand(CT_CROP_MARGIN, bounds, min_fraction=CT_MIN_CROP_FRACTION)


def _compute_tissue_threshold(smoothed: Image) -> float:
    center = smoothed[CT_MARGIN:-CT_MARGIN, CT_MARGIN:-CT_MARGIN]
    threshold, is_bright = cv2.threshold(center, 0, 1, cv2.THRESH_OTSU)
    contrast = cv2.mean(center, is_bright)[0] - cv2.mean(center, 1 - is_bright)[0]
    field_of_view = smoothed[_FIELD_OF_VIEW]
    darkest, brightest = compute_percentile(field_of_view, 1), compute_percentile(field_of_view, 99)
    if contrast < MIN_OTSU_CONTRAST * (brightest - darkest):
        return darkest + FALLBACK_TISSUE_THRESHOLD * (brightest - darkest)
    return threshold


def _segment_tissue_and_cavity(smoothed: Image) -> tuple[Mask, Mask]:
    bright = smoothed > _compute_tissue_threshold(smoothed)
    tissue = select_largest_components(
        open_mask(bright, TABLE_WIDTH), MAX_TISSUE_COMPONENTS, min_fraction=MIN_TISSUE_FRACTION
    )
    if not tissue.any():
        return tissue, tissue
    tissue |= bright & dilate_mask(tissue, TABLE_WIDTH)
    # In a slice that is cropped to the lungs they touch the border, so they are not holes, but they are in the hull.
    hull = compute_convex_hull(select_row_ends(tissue))
    label_count, label_image = cv2.connectedComponents((~tissue).astype(np.uint8), connectivity=4)
    labels = label_image.astype(np.intp)
    areas = np.maximum(np.bincount(labels.ravel(), minlength=label_count), 1)
    is_enclosed = np.bincount(labels[hull], minlength=label_count) / areas > MIN_ENCLOSED_FRACTION
    touches_corner = np.zeros(label_count, bool)
    touches_corner[labels[:: len(labels) - 1, :: labels.shape[1] - 1]] = True
    return tissue, is_enclosed[labels] & (hull | ~touches_corner[labels]) & ~tissue


def _compute_ct_markers(smoothed: Image, thresholds: MarkerThresholds) -> tuple[LabelMap, FloatArray]:
    """Return the markers and the relative density: 0 for the darkest lung, 1 for tissue and outside the body."""
    tissue, cavity = _segment_tissue_and_cavity(smoothed)
    markers = np.full(smoothed.shape, BACKGROUND, np.uint8)
    lung_air = pleura.remove_extrapulmonary_gas(cavity, tissue, smoothed) if cavity.any() else cavity
    if np.count_nonzero(lung_air) < MIN_COMPONENT_AREA_PX:
        return markers, np.ones(smoothed.shape, np.float32)
    air_intensity = compute_percentile(smoothed[lung_air], AIR_PERCENTILE)
    tissue_intensity = compute_percentile(smoothed[tissue], 50)
    density = (smoothed - np.float32(air_intensity)) / np.float32(max(tissue_intensity - air_intensity, 1))
    interior = fill_holes(close_mask(tissue | cavity, 3)) & ~dilate_mask(cavity & ~lung_air, 3)
    markers[(density < thresholds.background) & interior & dilate_mask(lung_air, CT_SEARCH_DIAMETER)] = UNSET
    largest_air = select_largest_components(lung_air, MAX_AIR_COMPONENTS, min_fraction=MIN_LUNG_FRACTION)
    markers[largest_air & (density < thresholds.lung)] = LUNG
    return markers, np.where(interior, density, np.float32(1))


def _compute_radiograph_markers(
    equalized: Image, thresholds: MarkerThresholds, parameters: RadiographWatershedParameters
) -> tuple[LabelMap, FloatArray]:
    """Return the markers, and the lung logit mapped linearly onto the scale of `MarkerThresholds`."""
    if not np.ptp(equalized):
        return np.full(equalized.shape, BACKGROUND, np.uint8), np.ones(equalized.shape, np.float32)
    logits = resize_image(lung_prior.compute_lung_logits(equalized, parameters), WORKING_SIZE)
    defaults = MarkerThresholds()
    slope = (defaults.background - defaults.lung) / (parameters.background_marker_logit - parameters.lung_marker_logit)
    density = defaults.lung + slope * (logits - parameters.lung_marker_logit)
    markers = np.where(density < thresholds.background, np.uint8(UNSET), np.uint8(BACKGROUND))
    markers[select_largest_components(density < thresholds.lung, 2, min_fraction=MIN_LUNG_FRACTION)] = LUNG
    return markers, density


def _flood_basins(elevation: Image, markers: LabelMap) -> Mask:
    from skimage.segmentation import watershed  # Slow to import.

    # Flooding only the unset pixels and the markers adjacent to them is ten times faster.
    basins, active = markers == LUNG, dilate_mask(markers == UNSET, 3)
    box = Box.from_mask(active)
    box.crop(basins)[:] |= watershed(box.crop(elevation), box.crop(markers), mask=box.crop(active)) == LUNG
    return np.asarray(basins)


def _fill_basins(basins: Mask) -> Mask:
    """Close each component separately, so that the two lungs do not merge across the mediastinum."""
    largest = select_largest_components(open_mask(basins, 3), MAX_LUNG_COMPONENTS, min_fraction=MIN_LUNG_FRACTION)
    # Without padding, the closing would extend a lung to a nearby image border.
    padding = CLOSING_DIAMETER
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(np.pad(largest.view(np.uint8), padding))
    filled = np.zeros(labels.shape, bool)
    for label, (left, top, width, height, area) in enumerate(statistics[1:].tolist(), start=1):
        if area < MIN_COMPONENT_AREA_PX:
            continue
        box = Box(top - padding, top + height + padding, left - padding, left + width + padding)
        component, target = box.crop(labels) == label, box.crop(filled)
        if width > WORKING_SIZE[0] / 2:
            target |= _fill_small_holes(close_mask(component, JOINED_CLOSING_DIAMETER))
        else:
            target |= fill_holes(close_mask(component, CLOSING_DIAMETER))
    return filled[padding:-padding, padding:-padding].copy()


def _fill_small_holes(lungs: Mask) -> Mask:
    """Lungs that touch anteriorly and posteriorly enclose the heart, which must stay unfilled."""
    filled = fill_holes(lungs)
    holes = filled & ~lungs
    if np.count_nonzero(holes) < np.pi * (MIN_HEART_WIDTH // 2) ** 2:
        return filled
    return filled & ~open_mask(holes, MIN_HEART_WIDTH)
