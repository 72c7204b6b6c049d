"""A lung logit for each pixel of a radiograph, from a shape prior that is registered to the image.

Each pass positions the prior with a pose for each lung, and combines it with the image's local contrast. The moments
of the resulting mask give the next pass's poses.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.morphology import create_disk_kernel, open_mask, select_largest_components
from covidapp.core.resample import resize_image
from covidapp.methods.features import FeatureMaps, blur_map, blur_weighted, compute_logits
from covidapp.methods.parameters import Matrix, RadiographWatershedParameters

# All lengths in this module are in pixels of this size.
FEATURE_SIZE = (64, 64)
# One lung's grid in the prior, as (width, height), and the grid's extent in standard deviations of that lung.
LUNG_GRID_SIZE, LUNG_GRID_EXTENT = (16, 32), (7, 6)
# Maximum distance from the mask's centroid to the column that separates the lungs.
MAX_MIDLINE_OFFSET = 8
MIN_LUNG_AREA_RATIO = 0.1
# Minimum standard deviation of a lung along either axis, which keeps the pose invertible.
MIN_POSE_SCALE = 0.5
# Wider than a lung, so that a horizontal closing spans it.
LUNG_CLOSING_WIDTH = 21


def compute_lung_logits(equalized: Image, parameters: RadiographWatershedParameters) -> FloatArray:
    """Run every registration pass.

    Parameters
    ----------
    equalized
        The histogram-equalized 8-bit radiograph, 192 pixels square.
    parameters
        The prior and the regressions.

    Returns
    -------
    Lung logits of `FEATURE_SIZE`.
    """
    appearance = compute_appearance_features(equalized)
    lungs = np.zeros(FEATURE_SIZE, bool)
    for registration in parameters.passes:
        observed_poses = compute_poses(lungs, parameters.mean_poses)
        prior = warp_prior(parameters.lung_prior, regress_poses(observed_poses, registration.pose_regression))
        logits = compute_logits(add_prior_features(appearance, prior, lungs), registration.coefficients)
        lungs = threshold_logits(logits)
    return logits


def compute_appearance_features(equalized: Image) -> FeatureMaps:
    """Return the features of the `equalized` radiograph that do not depend on the prior, at `FEATURE_SIZE`."""
    scaled = equalized / np.float32(255)
    rib_texture = resize_image(np.abs(blur_map(scaled, 1) - blur_map(scaled, 3)), FEATURE_SIZE)
    downsampled = resize_image(scaled, FEATURE_SIZE)
    intensity, local_mean = blur_map(downsampled, 0.7), blur_map(downsampled, 2.5)
    # A lung lies between two brighter structures in its row: the chest wall and the mediastinum.
    max_to_left = np.maximum.accumulate(intensity, axis=1)
    max_to_right = np.maximum.accumulate(intensity[:, ::-1], axis=1)[:, ::-1]
    row_contrast = np.minimum(max_to_left, max_to_right) - intensity
    closed = cv2.morphologyEx(intensity, cv2.MORPH_CLOSE, np.ones((1, LUNG_CLOSING_WIDTH), np.uint8))
    smoothed = blur_map(intensity, 1)
    return {
        "intensity": intensity,
        "intensity_squared": np.square(intensity),
        "local_mean": local_mean,
        "regional_mean": blur_map(downsampled, 7),
        "row_contrast": row_contrast,
        "row_contrast_root": np.sqrt(row_contrast),
        "mean_row_contrast": blur_map(row_contrast, 2.5),
        "contrast_to_below": np.maximum.accumulate(intensity[::-1], axis=0)[::-1] - intensity,
        "black_top_hat": np.sqrt(closed - intensity),
        "rib_texture": np.sqrt(blur_map(rib_texture, 1.5)),
        "vertical_gradient": cv2.Sobel(local_mean, -1, 0, 1),
        "above_local_min": intensity - cv2.erode(intensity, create_disk_kernel(9)),
        "below_local_max": cv2.dilate(intensity, create_disk_kernel(9)) - intensity,
        "horizontal_curvature": cv2.Sobel(smoothed, -1, 2, 0),
        "vertical_curvature": cv2.Sobel(smoothed, -1, 0, 2),
        "horizontal_roughness": blur_map(np.abs(cv2.Sobel(intensity, -1, 2, 0)), 2),
        "vertical_roughness": blur_map(np.abs(cv2.Sobel(intensity, -1, 0, 2)), 2),
    }


def add_prior_features(appearance: FeatureMaps, prior: FloatArray, previous_lungs: Mask) -> FeatureMaps:
    """Return `appearance` and the features of the warped `prior` and of the previous pass's mask `previous_lungs`."""
    wide_prior = blur_map(prior, 4)
    normal_x, normal_y = cv2.Sobel(wide_prior, -1, 1, 0), cv2.Sobel(wide_prior, -1, 0, 1)
    apex_normal, base_normal = np.maximum(normal_y, 0), np.minimum(normal_y, 0)
    features = appearance | {
        "previous_lungs": blur_map(previous_lungs, 2),
        "prior": prior,
        "prior_root": np.sqrt(prior),
        "wide_prior": wide_prior,
        "lung_mean": blur_weighted(appearance["intensity"], prior, 8, default=1),
        "side_normal": np.abs(normal_x),
        "apex_normal": apex_normal,
        "base_normal": base_normal,
    }
    for name in ("intensity", "local_mean"):
        gradient_y = cv2.Sobel(appearance[name], -1, 0, 1)
        features[f"{name}_side_edge"] = cv2.Sobel(appearance[name], -1, 1, 0) * normal_x
        features[f"{name}_apex_edge"] = gradient_y * apex_normal
        features[f"{name}_base_edge"] = gradient_y * base_normal
    for name in ("intensity", "local_mean", "row_contrast_root", "rib_texture"):
        features[f"{name}_by_prior"] = appearance[name] * prior
    return features


def threshold_logits(logits: FloatArray) -> Mask:
    """Return the two largest components with positive `logits`."""
    return select_largest_components(open_mask(logits > 0, 3), 2, min_fraction=MIN_LUNG_AREA_RATIO)


def split_lungs(lungs: Mask) -> tuple[Mask, Mask]:
    """Return the right and the left lung of the boolean mask `lungs`, split at the emptiest central column."""
    profile, columns = lungs.sum(axis=0), np.arange(lungs.shape[1])
    centroid = int(np.average(columns, weights=profile + 1e-6))
    start = max(centroid - MAX_MIDLINE_OFFSET, 0)
    midline = start + int(blur_map(profile[None], 2)[0, start : centroid + MAX_MIDLINE_OFFSET].argmin())
    return lungs & (columns < midline), lungs & (columns >= midline)


def compute_poses(lungs: Mask, default_poses: Matrix) -> FloatArray:
    """Compute each lung's pose from its image moments.

    Parameters
    ----------
    lungs
        A boolean mask of `FEATURE_SIZE`.
    default_poses
        The poses for lungs that `lungs` lacks.

    Returns
    -------
    A row for the right lung and one for the left: the centroid's x and y, the standard deviations along x (without
    the shear) and y, and the shear as the x displacement over one standard deviation of y.
    """
    poses = np.array(default_poses, float)
    for pose, lung in zip(poses, split_lungs(lungs), strict=True):
        moments = cv2.moments(lung.view(np.uint8))
        if moments["mu02"] > 0:
            area = moments["m00"]
            scale_y = np.sqrt(moments["mu02"] / area)
            shear = moments["mu11"] / area / scale_y
            scale_x = np.sqrt(max(moments["mu20"] / area - shear**2, 0))
            pose[:] = moments["m10"] / area, moments["m01"] / area, scale_x, scale_y, shear
    return poses


def regress_poses(observed_poses: FloatArray, pose_regression: Matrix) -> FloatArray:
    """Return the expected true poses for `observed_poses`, which are biased where an opacity hides part of a lung."""
    return (np.array(pose_regression) @ np.append(observed_poses, 1)).reshape(observed_poses.shape)


def build_pose_transform(pose: Sequence[float]) -> FloatArray:
    """Return the 2×3 affine matrix from a lung's grid in the prior to the image, for one row of `compute_poses`."""
    center_x, center_y, scale_x, scale_y, shear = pose
    linear = np.array([[max(scale_x, MIN_POSE_SCALE), shear], [0, max(scale_y, MIN_POSE_SCALE)]])
    linear *= np.divide(LUNG_GRID_EXTENT, LUNG_GRID_SIZE)
    return np.column_stack([linear, (center_x, center_y) - linear @ (np.subtract(LUNG_GRID_SIZE, 1) / 2)])


def warp_prior(lung_prior: Matrix, poses: FloatArray) -> FloatArray:
    """Return `lung_prior` at `FEATURE_SIZE`, with each lung at its row of `poses`."""
    right_lung, left_lung = (
        cv2.warpAffine(grid, build_pose_transform(pose), FEATURE_SIZE)
        for grid, pose in zip(np.hsplit(np.array(lung_prior, np.float32), 2), poses, strict=True)
    )
    return blur_map(np.maximum(right_lung, left_lung), 1)
