"""Features that measure how a lung pixel differs from healthy lung. A regression turns them into the saliency."""

from typing import NamedTuple

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.histogram import compute_percentile
from covidapp.core.morphology import compute_convex_hull, create_disk_kernel, erode_mask
from covidapp.core.resample import get_image_size, resize_image
from covidapp.methods.features import FeatureMaps, blur_map, blur_weighted, compute_distance_to
from covidapp.methods.parameters import Matrix

CT_FEATURE_SIZE, RADIOGRAPH_FEATURE_SIZE = (128, 112), (64, 56)
# The lung's boundary is partly chest wall, so intensities are extrapolated across this erosion.
CT_EROSION_DIAMETER = 5
# Diameters of the openings that remove small, medium and large vessels, and of the one that removes ribs.
VESSEL_DIAMETERS, RIB_DIAMETER = (3, 7, 11), 15
# This percentile of the vessel-free lung is the intensity of healthy parenchyma.
PARENCHYMA_PERCENTILE = 25
# Gray levels above healthy parenchyma are clipped to this range before their square root is taken.
MIN_EXCESS, MAX_EXCESS = -10, 160
# On that square-root scale: the upper limit of faint ground glass, and the floor of the interquartile range.
GROUND_GLASS_EXCESS, MIN_SPREAD = 0.6, 0.03
BACKGROUND_WINDOW_PX = 11
# A radiograph is scaled from 0 at this percentile of its lungs to 1 at this percentile of the tissue around them.
LUNG_PERCENTILE, TISSUE_PERCENTILE, MAX_RELATIVE_INTENSITY = 2, 60, 1.3
# The distances from the midline, over half the width, between which a pixel's weight in a mean rises to 1.
LATERAL_RAMP = (0.3, 0.5)


class SaliencyInputs(NamedTuple):
    """The level set's `intensity` in gray levels, and the saliency regression's `features`, at the feature size."""

    intensity: FloatArray
    features: FeatureMaps


def compute_ct_inputs(image: Image, lungs: Mask) -> SaliencyInputs:
    """Compare each pixel of a CT slice with the slice's own healthy parenchyma.

    Parameters
    ----------
    image
        The lungs' box in 8 bits, about 256 pixels wide, with air near 0 and soft tissue near 255.
    lungs
        A boolean mask that is not empty.

    Returns
    -------
    The intensity without vessels, and the features, at `CT_FEATURE_SIZE`.
    """

    def downsample(values: Image | Mask) -> FloatArray:
        return resize_image(values.astype(np.float32), CT_FEATURE_SIZE)

    interior = erode_mask(lungs, CT_EROSION_DIAMETER)
    interior = interior if interior.any() else lungs
    weights = downsample(interior)
    smoothed = cv2.GaussianBlur(image, (3, 3), 1)
    small, medium, large = (
        cv2.morphologyEx(smoothed, cv2.MORPH_OPEN, create_disk_kernel(diameter)) for diameter in VESSEL_DIAMETERS
    )
    parenchyma = compute_percentile(medium[interior], PARENCHYMA_PERCENTILE)

    def compute_excess(values: Image) -> FloatArray:
        return np.sqrt(np.clip(downsample(values) - parenchyma, MIN_EXCESS, MAX_EXCESS) - MIN_EXCESS) / 10

    raw, opened = compute_excess(smoothed), compute_excess(medium)
    opened_fine, opened_local, opened_regional = (blur_weighted(opened, weights, sigma) for sigma in (0.7, 2, 5))
    raw_local = blur_weighted(raw, weights, 2)
    gradient = cv2.magnitude(cv2.Sobel(opened_fine, -1, 1, 0), cv2.Sobel(opened_fine, -1, 0, 1))
    lung_mask = downsample(lungs) >= 0.5
    hull = compute_convex_hull(lung_mask)
    pleural_distance = compute_distance_to(~lung_mask)
    y, lateral_offset = _compute_coordinates(lung_mask.shape)
    lower_quartile, median, upper_quartile = np.percentile(opened_fine[weights > 0], (25, 50, 75)).tolist()
    spread = upper_quartile - lower_quartile + MIN_SPREAD
    # Minima over the lung estimate the healthy background, which is brighter where the lung is dependent.
    masked_local = np.where(weights > 0.5, opened_local, np.float32(1))
    local_min = cv2.erode(masked_local, np.ones((BACKGROUND_WINDOW_PX, BACKGROUND_WINDOW_PX), np.uint8))
    features = {
        "raw": blur_weighted(raw, weights, 0.7),
        "raw_local": raw_local,
        "raw_regional": blur_weighted(raw, weights, 5),
        "raw_deviation": np.sqrt(np.maximum(blur_weighted(np.square(raw), weights, 2) - np.square(raw_local), 0)),
        "small_opening": blur_weighted(compute_excess(small), weights, 0.7),
        "large_opening": blur_weighted(compute_excess(large), weights, 0.7),
        "opened": opened_fine,
        "opened_ground_glass": np.minimum(opened_fine, GROUND_GLASS_EXCESS),
        "opened_gradient": blur_map(gradient, 1.5),
        "opened_local": opened_local,
        "opened_local_ground_glass": np.minimum(opened_local, GROUND_GLASS_EXCESS),
        "opened_local_score": np.tanh((opened_local - median) / (4 * spread)),
        "opened_local_max": cv2.dilate(opened_local * (weights > 0.5), create_disk_kernel(9)),
        "opened_regional": opened_regional,
        "local_background": cv2.blur(local_min, (5, 5)),
        "row_background": np.broadcast_to(blur_map(masked_local.min(axis=1, keepdims=True), 2), opened.shape),
        "spread": np.full_like(opened, spread),
        "parenchyma": np.full_like(opened, parenchyma / 100),
        "median_excess": np.full_like(opened, np.sqrt((compute_percentile(medium[interior], 50) - parenchyma) / 100)),
        "pleura_near": np.exp(-pleural_distance / 2),
        "pleura_far": np.exp(-pleural_distance / 6),
        "chest_wall": np.exp(-compute_distance_to(~hull) / 8),
        "mediastinum": blur_map(hull & ~lung_mask, 5),
        "posterior": y,
        "dependent": np.maximum(y - 0.7, 0),
        "lateral": lateral_offset,
        "central": np.exp(-5 * lateral_offset),
    }
    return SaliencyInputs(blur_weighted(downsample(medium), weights, 0.7, default=parenchyma), features)


def equalize_radiograph(image: Image) -> FloatArray:
    """Return the 8-bit `image` histogram-equalized to 0..1 at `RADIOGRAPH_FEATURE_SIZE`, as the atlas stores it."""
    return resize_image(cv2.equalizeHist(image) / np.float32(255), RADIOGRAPH_FEATURE_SIZE)


def compute_radiograph_inputs(image: Image, lungs: Mask, healthy_atlas: Matrix) -> SaliencyInputs:
    """Compare each pixel of a radiograph with the mean healthy lung.

    Parameters
    ----------
    image
        The lungs' box in 8 bits, about 256 pixels wide, not clipped.
    lungs
        A boolean mask that is not empty.
    healthy_atlas
        The mean of `equalize_radiograph` over healthy lungs, at any resolution.

    Returns
    -------
    The intensity above the atlas, and the features, at `RADIOGRAPH_FEATURE_SIZE`.
    """

    def downsample(values: Image | Mask) -> FloatArray:
        return resize_image(values.astype(np.float32, copy=False), RADIOGRAPH_FEATURE_SIZE)

    def compute_log_energy(band: Image, floor: float) -> FloatArray:
        return np.log(downsample(np.abs(band)) + floor) / 3

    smoothed = cv2.GaussianBlur(image, (0, 0), 1.5)
    lung_level = compute_percentile(smoothed[lungs], LUNG_PERCENTILE)
    tissue_level = compute_percentile(smoothed if lungs.all() else smoothed[~lungs], TISSUE_PERCENTILE)
    relative = (image - np.float32(lung_level)) / np.float32(max(tissue_level - lung_level, 4))
    fine, medium, coarse = (blur_map(relative, sigma) for sigma in (1, 2.5, 6))
    opened = cv2.morphologyEx(fine, cv2.MORPH_OPEN, create_disk_kernel(RIB_DIAMETER))
    equalized = equalize_radiograph(image)
    atlas = resize_image(np.array(healthy_atlas, np.float32), get_image_size(equalized))
    intensities = {
        "excess": equalized - atlas,
        "relative": downsample(np.clip(relative, 0, MAX_RELATIVE_INTENSITY)),
        "opened": downsample(np.clip(opened, 0, MAX_RELATIVE_INTENSITY)),
    }
    textures = {
        "fine_texture": compute_log_energy(fine - medium, 0.003),
        "coarse_texture": compute_log_energy(medium - coarse, 0.003),
        "horizontal_gradient": compute_log_energy(cv2.Sobel(fine, -1, 1, 0), 0.02),
        "vertical_gradient": compute_log_energy(cv2.Sobel(fine, -1, 0, 1), 0.02),
    }
    coverage = downsample(lungs)
    lung_mask = coverage >= 0.5
    weights = erode_mask(lung_mask, 3) + 0.01 * coverage
    y, lateral_offset = _compute_coordinates(lung_mask.shape)
    # A coarse lung mask includes parts of the heart and the thymus, so the means are of the lateral lung.
    lateral_weights = weights * np.interp(lateral_offset, LATERAL_RAMP, (0.01, 1))
    features = {name: blur_weighted(values, weights, 1.2) for name, values in intensities.items()}
    for name, values in (intensities | textures).items():
        features[f"{name}_regional"] = blur_weighted(values, weights, 4)
        features[f"{name}_mean"] = np.full_like(values, np.average(values, weights=lateral_weights))
    excess_variance = np.average(np.square(features["excess"] - features["excess_mean"]), weights=lateral_weights)
    pleural_distance = compute_distance_to(~lung_mask)
    features |= {
        "excess_contralateral": features["excess_regional"][:, ::-1],
        "excess_deviation": np.full_like(atlas, np.sqrt(excess_variance)),
        "atlas": atlas,
        "lung_fraction": np.full_like(atlas, coverage.mean()),
        "pleura_near": np.exp(-pleural_distance / 2),
        "pleura_far": np.exp(-pleural_distance / 5),
        "inferior": y,
        "inferior_squared": np.square(y),
        "lateral": lateral_offset,
        "lateral_squared": np.square(lateral_offset),
    }
    return SaliencyInputs(255 * features["excess"], features)


def _compute_coordinates(shape: tuple[int, ...]) -> tuple[FloatArray, FloatArray]:
    """Return each pixel's distance from the top row and from the center column, both from 0 to 1."""
    x, y = np.meshgrid(np.linspace(-1, 1, shape[1], dtype=np.float32), np.linspace(0, 1, shape[0], dtype=np.float32))
    return y, np.abs(x)
