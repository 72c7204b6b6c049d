"""Corrections to a CT lung mask that follows air alone. Lengths are in pixels of a slice about 192 wide."""

from collections.abc import Sequence

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.box import Box
from covidapp.core.histogram import compute_percentile
from covidapp.core.morphology import (
    compute_convex_hull,
    create_disk_kernel,
    dilate_mask,
    fill_holes,
    open_mask,
    select_overlapping_components,
)
from covidapp.core.probability import sigmoid
from covidapp.core.resample import get_image_size, resize_image
from covidapp.methods.features import (
    FeatureMaps,
    blur_map,
    blur_weighted,
    compute_distance_to,
    compute_logits,
    select_row_ends,
)
from covidapp.methods.parameters import Coefficients

# Fraction of the intensity range from ambient air to soft tissue. Lung is above it and gas is below.
GAS_LEVEL = 0.035
# Fraction of the slice. A larger cavity is a lung, however dark the window makes it.
MAX_GAS_AREA_FRACTION = 0.035
# Fraction of a cavity's boundary that must be tissue. The gap between the back and the table is open at its ends.
MIN_ENCLOSED_FRACTION = 0.75
MIN_CAVITY_AREA_PX = 20

# The dense-lung regression runs at half resolution.
FEATURE_SIZE = (96, 96)
# Relative densities are clipped to this range, so that air and bone do not dominate the local statistics.
DENSITY_RANGE = (0.5, 1.1)
FAT_DENSITY = 0.85
# Distances are in percent of the width of the lungs' box, which counts as at least this many feature pixels.
MIN_REFERENCE_WIDTH_PX = 45
# The shape features whose product with the residual air is a feature too.
AERATION_INTERACTIONS = ("hull_distance", "hull_depth", "wall_concavity", "mediastinal_offset", "posterior_offset")
# Pixels above this logit in one pass count as lung in the next pass's shape features.
INTERMEDIATE_LOGIT_THRESHOLD = -1.0
# Logits are clipped to this distance from the threshold before smoothing, so that extreme values do not spread.
LOGIT_CLIP, LOGIT_BLUR_SIGMA = 3.0, 1.2

# Minimum width, minimum relative density and maximum texture of the diaphragm's dome.
MIN_DOME_WIDTH, MIN_DOME_DENSITY, MAX_DOME_TEXTURE = 9, 0.45, 0.02


def remove_extrapulmonary_gas(cavity: Mask, tissue: Mask, smoothed: Image) -> Mask:
    """Remove bowel gas, the trachea and air outside the skin from a body's air cavities.

    Parameters
    ----------
    cavity, tissue
        Boolean masks of the body's air cavities and of its soft tissue. Neither is empty.
    smoothed
        The blurred 8-bit slice.

    Returns
    -------
    The components of `cavity` that may be lung.
    """
    body = fill_holes(tissue | cavity)
    surroundings = dilate_mask(body, 13) & ~dilate_mask(body, 7)
    # A slice that is cropped to its lungs has no ambient air to compare with.
    gas_threshold = -np.inf
    if surroundings.mean() > 0.01:
        air_intensity = compute_percentile(smoothed[surroundings], 50)
        gas_threshold = air_intensity + GAS_LEVEL * (compute_percentile(smoothed[tissue], 50) - air_intensity)
    label_count, labels = cv2.connectedComponents(cavity.astype(np.uint8), connectivity=4)
    lung_air = np.zeros_like(cavity)
    for label in np.flatnonzero(np.bincount(labels[cavity], minlength=label_count) >= MIN_CAVITY_AREA_PX):
        component = labels == label
        is_small = np.count_nonzero(component) < MAX_GAS_AREA_FRACTION * component.size
        is_gas = is_small and compute_percentile(smoothed[component], 25) < gas_threshold
        if not is_gas and tissue[dilate_mask(component, 3) & ~component].mean() > MIN_ENCLOSED_FRACTION:
            lung_air |= component
    return lung_air


def compute_dense_lung_features(lungs: Mask, density: FloatArray, passes: Sequence[Coefficients]) -> FeatureMaps:
    """Compute the input of a pass of the dense-lung regression.

    Each pass after the first measures shape on the lungs as the previous pass extended them.

    Parameters
    ----------
    lungs
        The boolean mask of the aerated lungs. It is not empty.
    density
        The relative density, from air (0) to soft tissue (1).
    passes
        The coefficients of the preceding passes.

    Returns
    -------
    Feature maps of `FEATURE_SIZE`.
    """
    aerated = resize_image(lungs.astype(np.float32), FEATURE_SIZE) >= 0.5
    texture = _compute_texture_features(lungs, density)
    features = texture | _compute_shape_features(aerated, texture["opened_density"])
    for coefficients in passes:
        logits = compute_logits(features, coefficients)
        extended = select_overlapping_components(aerated | (logits > INTERMEDIATE_LOGIT_THRESHOLD), aerated)
        features = texture | _compute_shape_features(extended, texture["opened_density"])
        features["previous_probability"] = blur_map(sigmoid(logits) * ~aerated, 2)
    return features


def compute_dense_lung_logits(lungs: Mask, density: FloatArray, passes: Sequence[Coefficients]) -> FloatArray:
    """Score each pixel outside the aerated lungs as dense lung.

    Parameters
    ----------
    lungs, density
        As in `compute_dense_lung_features`, except that `lungs` may be empty.
    passes
        The coefficients of every pass.

    Returns
    -------
    The last pass's logits, with the shape of `lungs`; minus infinity if `lungs` is empty.
    """
    if not lungs.any():
        return np.full(lungs.shape, -np.inf, np.float32)
    logits = compute_logits(compute_dense_lung_features(lungs, density, passes[:-1]), passes[-1])
    return resize_image(logits, get_image_size(lungs))


def add_dense_lung(lungs: Mask, logits: FloatArray, threshold: float) -> Mask:
    """Return `lungs` and the pixels connected to them whose smoothed `logits` exceed `threshold`."""
    margins = np.where(lungs, np.float32(1), np.clip(logits - threshold, -LOGIT_CLIP, LOGIT_CLIP))
    return select_overlapping_components(lungs | (blur_map(margins, LOGIT_BLUR_SIGMA) > 0), lungs)


def remove_diaphragm_dome(lungs: Mask, basins: Mask, density: FloatArray) -> Mask:
    """Remove the diaphragm's dome, which hole filling includes. It is homogeneous, whereas a lesion is textured.

    Parameters
    ----------
    lungs, basins
        Boolean masks of the filled lungs and of the flooded region.
    density
        The relative density, from air (0) to soft tissue (1).

    Returns
    -------
    `lungs` without the dome.
    """
    solid = lungs & ~basins & (density > MIN_DOME_DENSITY)
    candidates = open_mask(solid, MIN_DOME_WIDTH)
    if not candidates.any():
        return lungs
    texture = cv2.blur(np.abs(density - blur_map(density, 1.5)), (5, 5))
    dome = select_overlapping_components(
        candidates, open_mask(solid & (texture < MAX_DOME_TEXTURE), 5) & ~dilate_mask(~lungs, 5)
    )
    # A component that reaches the lung's boundary may be a subpleural lesion.
    dome &= ~select_overlapping_components(dome, dilate_mask(~fill_holes(lungs), 3))
    return lungs & ~dilate_mask(dome, 3)


def _compute_texture_features(lungs: Mask, density: FloatArray) -> FeatureMaps:
    """Dense lung contains residual air, so it is darker and more textured than the chest wall, heart or liver."""
    clipped = np.clip(density, *DENSITY_RANGE)
    exterior = ~dilate_mask(lungs, 3)
    weights = resize_image(exterior.astype(np.float32), FEATURE_SIZE)
    exterior_density = resize_image(clipped * exterior, FEATURE_SIZE) / np.maximum(weights, 1e-3)
    # The aerated lungs are inpainted, so that their boundary does not count as texture.
    local_mean = resize_image(blur_weighted(exterior_density, weights, 1, default=1), get_image_size(lungs))
    inpainted = np.where(exterior, clipped, local_mean)
    opened = cv2.morphologyEx(inpainted, cv2.MORPH_OPEN, create_disk_kernel(9))
    downsampled = resize_image(clipped, FEATURE_SIZE)
    # In a slice that is cropped to the lungs, the chest wall is at the border, where the filters are one-sided.
    border_distance = np.minimum(np.arange(FEATURE_SIZE[0]), np.arange(FEATURE_SIZE[0])[::-1])
    border_proximity = np.exp(-border_distance / 2, dtype=np.float32)
    return {
        "image_border": np.maximum.outer(border_proximity, border_proximity),
        "density": downsampled,
        "density_below_fat": np.minimum(downsampled, FAT_DENSITY),
        "density_above_tissue": 10 * np.maximum(downsampled - 1, 0),
        "mean_density": blur_weighted(exterior_density, weights, 2.5, default=1),
        "opened_density": blur_map(resize_image(opened, FEATURE_SIZE), 0.7),
        "max_density": blur_map(resize_image(cv2.dilate(inpainted, create_disk_kernel(7)), FEATURE_SIZE), 0.7),
        "texture": 10 * blur_map(resize_image(np.abs(inpainted - blur_map(inpainted, 1.5)), FEATURE_SIZE), 1.5),
    }


def _compute_shape_features(lungs: Mask, opened_density: FloatArray) -> FeatureMaps:
    """A subpleural lesion lies within the lungs' convex hull or mirror image, away from the mediastinum."""
    box = Box.from_mask(lungs)
    percent_per_pixel = 100 / max(box.width, MIN_REFERENCE_WIDTH_PX)
    midline = (box.left + box.right - 1) / 2
    rows, columns = np.indices(lungs.shape, np.float32)
    lateral_offset = np.abs(columns - midline) / box.width
    hull, right_hull, left_hull = (
        compute_convex_hull(select_row_ends(mask))
        for mask in (lungs, lungs & (columns < midline - 1), lungs & (columns > midline + 1))
    )
    lung_hulls = right_hull | left_hull
    hull_depth = compute_distance_to(~hull) * percent_per_pixel
    reflection = np.array([[-1, 0, 2 * midline], [0, 1, 0]])
    features = {
        "lung_distance": np.log1p(compute_distance_to(lungs) * percent_per_pixel),
        "hull_distance": np.log1p(compute_distance_to(hull) * percent_per_pixel),
        "hull_depth": np.log1p(hull_depth),
        "lung_hull_distance": np.log1p(compute_distance_to(lung_hulls) * percent_per_pixel),
        "wall_concavity": lung_hulls * np.exp(-hull_depth / 10),
        "mirrored_lung": blur_map(cv2.warpAffine(lungs.astype(np.float32), reflection, FEATURE_SIZE), 1),
        "lateral_offset": np.minimum(4 * lateral_offset, 1),
        "mediastinal_offset": np.minimum(10 * lateral_offset, 1),
        "posterior_offset": np.clip((rows - box.top) / box.height, 0, 1),
        "lung_fraction": blur_map(lungs, 2),
    }
    aeration = 1 - opened_density
    return features | {f"{name}_by_aeration": features[name] * aeration for name in AERATION_INTERACTIONS}
