"""The saliency-based level set (SRIS, Joshi et al. 2020).

Departures from the paper:

- The regions are split inside the lungs only. Over a whole slice the split would be air against tissue.
- Saliency is a fitted function of the difference from healthy lung, not the distance from the mean lightness.
- The contour starts around the salient regions. Regions without a saliency peak are discarded, so that the mask of a
  healthy lung can be empty.
- The speed is bounded. With the paper's weights the contour would otherwise move once and stop.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.morphology import dilate_mask, select_overlapping_components
from covidapp.core.probability import sigmoid
from covidapp.core.resample import get_image_size, resize_image
from covidapp.methods import lesion_saliency
from covidapp.methods.features import compute_logits
from covidapp.methods.parameters import FITTED_PARAMETERS, SaliencyModel

REGULARIZATION_WEIGHT = 0.2
DIRAC_WIDTH = 1.5
MAX_ITERATIONS = 20
# The initial contour is the salient regions dilated by this diameter.
INITIAL_MARGIN_PX = 9
# Bounds on |φ| and on its change per iteration.
PHI_LIMIT, MAX_SPEED = 2.0, 5.0
TIME_STEP = 0.2
# Convergence: under this fraction of the pixels changes side in this many iterations. One iteration is too few,
# because a straight front needs several to cross a pixel.
CONVERGENCE_TOLERANCE, CONVERGENCE_ITERATIONS = 0.001, 3
# The gradient, in gray levels per pixel, that halves the speed. With the paper's 1, noise would stop the contour.
EDGE_SLOPE = 4.0
# On CT, the gray levels above healthy lung from which a pixel keeps its full saliency: about 60 HU.
FULL_SALIENCY_CONTRAST = 16.0


@dataclass(frozen=True)
class LevelSetParameters:
    """The energy's weights and the saliency model.

    Attributes
    ----------
    intensity_weight, saliency_weight, length_weight
        The paper's λ, α and β.
    saliency_model
        The fitted saliency of one modality.
    """

    intensity_weight: float = 0.03
    saliency_weight: float = 0.006
    length_weight: float = 5.0
    saliency_model: SaliencyModel = FITTED_PARAMETERS.ct_saliency


@dataclass(frozen=True, eq=False)
class LevelSetResult:
    """The output of each step, on the input's pixels.

    Attributes
    ----------
    intensity
        The image that the energy uses: without vessels on CT, and minus the healthy atlas on a radiograph.
    saliency
        From 0 to 255; 0 outside the lungs.
    iterations
        The foreground at the start and after each iteration.
    mask
        The components of the last foreground that contain a saliency peak.
    """

    intensity: FloatArray
    saliency: FloatArray
    iterations: list[Mask]
    mask: Mask


def evolve_level_set(
    image: Image, lungs: Mask, parameters: LevelSetParameters = LevelSetParameters()
) -> LevelSetResult:
    """Segment the lesions within the lungs of one image.

    Parameters
    ----------
    image
        The lungs' box in 8 bits, about 256 pixels wide. On CT, air is near 0 and soft tissue near 255.
    lungs
        A boolean mask, which may be empty.
    parameters
        The default is for CT.

    Returns
    -------
    The output of each step.
    """
    if not lungs.any():
        return LevelSetResult(np.zeros(image.shape, np.float32), np.zeros(image.shape, np.float32), [lungs], lungs)
    inputs = compute_saliency_inputs(image, lungs, parameters.saliency_model)
    logits = compute_logits(inputs.features, parameters.saliency_model.coefficients)
    size = get_image_size(image)
    return evolve_contour(resize_image(inputs.intensity, size), resize_image(logits, size), lungs, parameters)


def compute_saliency_inputs(image: Image, lungs: Mask, model: SaliencyModel) -> lesion_saliency.SaliencyInputs:
    """Return the inputs of `model` for `image` and the non-empty mask `lungs`, given as in `evolve_level_set`."""
    if model.healthy_atlas is None:
        return lesion_saliency.compute_ct_inputs(image, lungs)
    return lesion_saliency.compute_radiograph_inputs(image, lungs, model.healthy_atlas)


def evolve_contour(
    intensity: FloatArray, logits: FloatArray, lungs: Mask, parameters: LevelSetParameters
) -> LevelSetResult:
    """Run the SRIS iterations.

    Parameters
    ----------
    intensity, logits
        Float32 maps of the gray levels and of the saliency regression's output.
    lungs
        The boolean mask within which the two regions lie.
    parameters
        The energy's weights and the saliency thresholds.

    Returns
    -------
    The output of each step. There is no iteration if no logit exceeds the peak threshold.
    """
    model = parameters.saliency_model
    saliency = 255 * sigmoid(logits - model.logit_threshold) * lungs
    peaks = lungs & (logits > model.peak_logit_threshold)
    if not peaks.any():
        return LevelSetResult(intensity, saliency, [peaks], peaks)
    salient = select_overlapping_components(lungs & (logits > model.logit_threshold), peaks)
    if model.healthy_atlas is None and (healthy := intensity[lungs & ~salient]).size:
        # The regression's blurred features reach past a lesion's edge, into lung that is hardly denser than healthy.
        saliency *= np.clip((intensity - np.median(healthy)) / FULL_SALIENCY_CONTRAST, 0, 1)
    edge_weight = compute_edge_weight(intensity)
    phi = _smooth_image(
        np.where(dilate_mask(salient, INITIAL_MARGIN_PX), np.float32(PHI_LIMIT), np.float32(-PHI_LIMIT))
    )
    iterations = [(phi >= 0) & lungs]
    for _ in range(MAX_ITERATIONS):
        foreground, background = iterations[-1], lungs & ~iterations[-1]
        if not foreground.any() or not background.any():
            break
        intensity_means = _compute_region_means(intensity, foreground, background)
        saliency_means = _compute_region_means(saliency, foreground, background)
        force = parameters.intensity_weight * _compute_fitting_term(intensity, *intensity_means)
        force += parameters.saliency_weight * _compute_fitting_term(saliency, *saliency_means)
        length_term = _compute_sign_term(intensity, foreground, *intensity_means) * _compute_curvature(phi, edge_weight)
        speed = TIME_STEP * (parameters.length_weight * length_term + edge_weight * force * lungs)
        phi += REGULARIZATION_WEIGHT * cv2.Laplacian(phi, -1) + compute_dirac(phi) * speed.clip(-MAX_SPEED, MAX_SPEED)
        phi = _smooth_image(phi.clip(-PHI_LIMIT, PHI_LIMIT))
        iterations.append((phi >= 0) & lungs)
        recent = iterations[-1 - CONVERGENCE_ITERATIONS :]
        changed_count = np.count_nonzero(recent[-1] ^ recent[0])
        if len(recent) > CONVERGENCE_ITERATIONS and changed_count < CONVERGENCE_TOLERANCE * lungs.size:
            break
    mask = select_overlapping_components(iterations[-1], peaks)
    return LevelSetResult(intensity, saliency, iterations, mask)


def compute_edge_weight(intensity: FloatArray) -> FloatArray:
    """Return the paper's g for `intensity`: 1 where it is flat, and near 0 at its edges."""
    gradient_y, gradient_x = _compute_gradient(_smooth_image(intensity))
    return np.asarray(1 / (1 + (np.square(gradient_y) + np.square(gradient_x)) / EDGE_SLOPE**2))


def compute_dirac(phi: FloatArray) -> FloatArray:
    """Return the regularized Dirac delta of `phi`, which is 0 where |φ| exceeds `DIRAC_WIDTH`."""
    return np.asarray((1 + np.cos(np.clip(phi / DIRAC_WIDTH, -1, 1) * np.float32(np.pi))) / (2 * DIRAC_WIDTH))


def _compute_region_means(values: FloatArray, foreground: Mask, background: Mask) -> tuple[float, float]:
    """Return the paper's c₁ and c₂."""
    return _compute_masked_mean(values, foreground), _compute_masked_mean(values, background)


def _compute_fitting_term(values: FloatArray, c1: float, c2: float) -> FloatArray:
    """Return (v − c₂)² − (v − c₁)², which is positive where a value is nearer the foreground's mean c₁."""
    return (c1 - c2) * (2 * values - (c1 + c2))


def _compute_sign_term(intensity: FloatArray, foreground: Mask, c1: float, c2: float) -> FloatArray:
    m1 = float(np.median(intensity[foreground]))
    is_foreground = 2 * np.square(intensity - c2) >= np.square(intensity - c1) + np.square(intensity - m1)
    return np.asarray(is_foreground * np.float32(2) - 1)


def _compute_curvature(phi: FloatArray, edge_weight: FloatArray) -> FloatArray:
    gradient_y, gradient_x = _compute_gradient(phi)
    scale = edge_weight / (cv2.magnitude(gradient_y, gradient_x) + 1e-6)
    return _compute_derivative(gradient_y * scale, axis=0) + _compute_derivative(gradient_x * scale, axis=1)


def _compute_masked_mean(values: FloatArray, mask: Mask) -> float:
    return float(cv2.mean(values, mask.view(np.uint8))[0])


def _compute_gradient(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    return _compute_derivative(values, axis=0), _compute_derivative(values, axis=1)


def _compute_derivative(values: FloatArray, axis: int) -> FloatArray:
    """Return the central difference along `axis`."""
    return np.asarray(cv2.Sobel(values, -1, dx=axis, dy=1 - axis, ksize=1, scale=0.5), values.dtype)


def _smooth_image(values: FloatArray) -> FloatArray:
    return np.asarray(cv2.GaussianBlur(values, (3, 3), 1), values.dtype)
