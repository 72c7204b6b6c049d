"""Synthetic anatomy on CT: disease that few annotated slices show, and normal variants that resemble disease."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Mask
from covidapp.core.box import Box
from covidapp.core.morphology import compute_convex_hull, select_largest_components
from covidapp.core.resample import Size, get_image_size
from train.data.augment import generate_smooth_noise

# The positions of a slab's slices: the center slice, then its two neighbors.
SLICE_OFFSETS = np.array([0, -1, 1], np.float32)[:, None, None]
# Lung area over convex hull area. The crescent behind the diaphragm has less, and would not look like lung if filled.
MIN_SOLIDITY = 0.62


@dataclass
class Slab:
    """A center slice and its neighbors, if any. The functions of this module modify it in place.

    Attributes
    ----------
    density, lungs
        One layer per slice. Density is 0 for air and 1 for soft tissue.
    lesions, ground_glass, consolidation, effusion
        Soft masks of the center slice.
    synthetic_mask
        Where a synthetic finding makes the masks certain, whether or not the slice is annotated.
    upscale_factor
        The slab's pixels per pixel of the source image, along one axis.
    """

    density: FloatArray
    lungs: FloatArray
    lesions: FloatArray
    ground_glass: FloatArray
    consolidation: FloatArray
    effusion: FloatArray
    synthetic_mask: FloatArray
    upscale_factor: float = 1.0

    @property
    def size(self) -> Size:
        return get_image_size(self.lungs)

    @property
    def slice_offsets(self) -> FloatArray:
        return SLICE_OFFSETS[: len(self.density)]

    def mark_lesion(self, mask: FloatArray, *, is_solid: bool) -> None:
        self.lesions, self.synthetic_mask = np.maximum(self.lesions, mask), np.maximum(self.synthetic_mask, mask)
        if is_solid:
            self.ground_glass, self.consolidation = self.ground_glass * (1 - mask), np.maximum(self.consolidation, mask)

    def remove_from_lungs(self, mask: FloatArray) -> None:
        """`mask` has one layer per slice."""
        self.lungs = self.lungs * (1 - mask)
        for lesion_mask in (self.lesions, self.ground_glass, self.consolidation):
            lesion_mask *= 1 - mask[0]

    def fill_air(self, fraction: FloatArray) -> None:
        """Replace that fraction of each voxel's air with tissue."""
        self.density += np.clip(fraction, 0, 1.05) * np.maximum(1 - self.density, 0)


def add_opacity(slab: Slab, rng: Generator) -> None:
    """Add a large ground-glass opacity or consolidation.

    Consolidation at the pleura is rare in the annotated slices, and is where lung masks fail. It is placed at the
    posterior or lateral wall, as in patients; elsewhere it would resemble the diaphragm or the heart.
    """
    size, is_solid = slab.size, rng.random() < 0.55
    rows, columns = np.nonzero(slab.lungs[0] > 0.5)
    center_index = int(rng.integers(len(rows)))
    if is_solid:
        angle = rng.triangular(-1.7, 0, 1.7)
        center_index = int(np.argmax(rows * np.cos(angle) + columns * np.sin(angle)))
    center, radii = (rows[center_index], columns[center_index]), rng.uniform(0.05, 0.24, 2) * size[0]
    field = compute_ellipse_field(size, center, radii) + 0.2 * generate_smooth_noise(size, 9, rng)
    field = field + 0.1 * _generate_slab_noise(slab, 30, rng) + slab.slice_offsets * rng.normal(0, 0.12)
    alpha = np.clip(0.5 + field * rng.uniform(1.5, 5), 0, 1)
    density = rng.uniform(0.8, 1.03) if is_solid else rng.uniform(0.2, 0.55)
    texture = 1 + rng.uniform(0.04, 0.13) * _generate_slab_noise(slab, int(rng.integers(25, 90)), rng)
    bronchi = np.clip(_generate_slab_noise(slab, 70, rng) - rng.uniform(1.1, 2.1), 0, 1)
    slab.fill_air(alpha * dilate_lungs(slab.lungs) * density * texture * (1 - bronchi))
    slab.mark_lesion((alpha[0] > 0.5) * slab.lungs[0], is_solid=is_solid)


def paste_slab_lesions(slab: Slab, source: Slab) -> None:
    """Copy all lesions of another patient's slab, so that no scanner's appearance predicts a healthy lung."""
    # Wider than the mask, to include the faint edge that the annotation omits.
    alpha = np.clip(4 * cv2.GaussianBlur(source.lesions, (0, 0), 2.5), 0, 1) * source.lungs * dilate_lungs(slab.lungs)
    slab.density += alpha * np.maximum(np.minimum(source.density, 1) - slab.density, 0)
    slab.mark_lesion(source.lesions * slab.lungs[0], is_solid=False)
    slab.ground_glass = slab.ground_glass + source.ground_glass * slab.lungs[0]
    slab.consolidation = np.maximum(slab.consolidation, source.consolidation * slab.lungs[0])


def add_airless_lobe(slab: Slab, rng: Generator) -> None:
    """Consolidate one lung, entirely or up to a fissure, usually with an air bronchogram."""
    lung = _select_one_lung(slab, rng)
    if lung is None:
        return
    rows, columns = np.nonzero(lung)
    is_whole_lung = rng.random() < 0.4
    # A major fissure runs across the slice. Other borders have any angle.
    angle = rng.normal(rng.choice([0, np.pi]), 0.45) if rng.random() < 0.75 else rng.uniform(0, 2 * np.pi)
    y, x = np.ogrid[: slab.size[1], : slab.size[0]]
    depth = y * np.cos(angle) + x * np.sin(angle) + rng.uniform(2, 9) * generate_smooth_noise(slab.size, 5, rng)
    fissure = depth.min() - 50 if is_whole_lung else np.quantile(depth[rows, columns], rng.uniform(0.15, 0.7))
    distance = (depth - fissure).astype(np.float32) + slab.slice_offsets * rng.normal(0, 4)
    if rng.random() < 0.4:
        distance = distance + rng.uniform(2, 7) * _generate_slab_noise(slab, 24, rng)
    lobe = np.clip(0.5 + distance / rng.uniform(1.5, 9), 0, 1) * _propagate_lung(slab, lung)
    has_bronchogram = bool(rng.random() < 0.7)
    air = np.stack([_draw_air_bronchogram(lung, rng) for _ in lobe]) * slab.lungs * has_bronchogram
    _replace_with_tissue(slab, lobe, rng.uniform(0.9, 1.03) * (1 - air), rng)
    slab.mark_lesion((lobe[0] > 0.5) * slab.lungs[0], is_solid=True)


def add_effusion(slab: Slab, rng: Generator) -> None:
    """Add a meniscus of pleural fluid behind one lung."""
    lung = _select_one_lung(slab, rng)
    if lung is None:
        return
    box = Box.from_mask(lung)
    y, x = np.ogrid[: slab.size[1], : slab.size[0]]
    lateral = (x - (box.left + box.right) / 2 - rng.normal(0, 0.08) * box.width) / box.width
    thickness = np.exp(rng.uniform(np.log(0.03), np.log(0.35))) * box.height
    surface = box.bottom - thickness - rng.uniform(0.1, 0.9) * box.height * lateral**2
    depth = (y - surface).astype(np.float32) + rng.uniform(0, 3) * generate_smooth_noise(slab.size, 10, rng)
    depth = depth + slab.slice_offsets * rng.normal(0, 1.5)
    fluid = np.clip(0.5 + depth / rng.uniform(1.5, 4), 0, 1) * _propagate_lung(slab, lung)
    _replace_with_tissue(slab, fluid, np.array(rng.uniform(0.94, 1.0), np.float32), rng)
    slab.effusion = np.maximum(slab.effusion, fluid[0] * slab.lungs[0])
    slab.synthetic_mask = np.maximum(slab.synthetic_mask, slab.effusion)
    slab.remove_from_lungs(fluid)


def add_shallow_breath(slab: Slab, rng: Generator) -> None:
    """Raise the density of the whole lungs, most of all posteriorly. This is not a lesion."""
    box = Box.from_mask(slab.lungs[0] > 0.5)
    posterior = np.clip((np.arange(slab.size[1], dtype=np.float32)[:, None] - box.top) / box.height, 0, 1)
    haze = rng.uniform(0, 0.07) + rng.uniform(0.04, 0.2) * posterior ** rng.uniform(1, 5)
    haze = haze * (1 + rng.uniform(0, 0.2) * generate_smooth_noise(slab.size, 12, rng))
    slab.fill_air(haze * dilate_lungs(slab.lungs))


def add_organ(slab: Slab, rng: Generator) -> None:
    """Add a dome of tissue to the front or middle of a lung, like a high diaphragm or a large heart."""
    size = slab.size
    rows, columns = np.nonzero(slab.lungs[0] > 0.5)
    is_central = (rows < np.percentile(rows, 60)) & (np.abs(columns - columns.mean()) <= 1.05 * columns.std())
    center_index = int(rng.choice(np.flatnonzero(is_central) if is_central.any() else len(rows)))
    radius = rng.uniform(0.05, 0.15) * size[0]
    field = compute_ellipse_field(size, (rows[center_index], columns[center_index]), radius * rng.uniform(0.8, 1.3, 2))
    field = field + 0.07 * generate_smooth_noise(size, 8, rng)
    # Partial volume or motion blurs the dome's edge, which then resembles ground glass.
    edge_width = 2 ** rng.uniform(1, 3.7)
    dome = np.clip(0.5 + field * radius / edge_width + slab.slice_offsets * rng.uniform(0.5, 1.5), 0, 1)
    tissue = rng.uniform(0.92, 1.04) + rng.uniform(0, 0.04) * generate_smooth_noise(size, 9, rng)
    if rng.random() < 0.4:
        gas = generate_smooth_noise(size, int(rng.integers(8, 20)), rng) - rng.uniform(0.2, 1.2)
        tissue = tissue * (1 - np.clip(4 * gas, 0, 1) * np.clip(12 * (field - rng.uniform(0.12, 0.3)), 0, 1))
    slab.density += dome * dilate_lungs(slab.lungs) * (tissue - slab.density)
    slab.remove_from_lungs(dome)


def add_bowel_gas(slab: Slab, rng: Generator) -> None:
    """Add pockets of gas to the anterior abdomen, which few annotated patients have."""
    size = slab.size
    tissue = (slab.density.min(axis=0) > 2 / 3) & (slab.lungs[0] < 0.5)
    interior = cv2.GaussianBlur(cv2.erode(tissue.astype(np.float32), np.ones((17, 17), np.uint8)), (0, 0), 2)
    center = rng.uniform(0.2, 0.5) * size[1], rng.uniform(0.2, 0.8) * size[0]
    region = compute_ellipse_field(size, center, rng.uniform(0.1, 0.35, 2) * size[0])
    pockets = generate_smooth_noise(size, int(rng.integers(6, 24)), rng) + 0.25 * _generate_slab_noise(slab, 40, rng)
    slab.density *= 1 - np.clip(4 * (pockets + 1.5 * region.clip(max=0.4) - 1), 0, 1) * interior


def thicken_slice(slab: Slab, rng: Generator) -> None:
    """Blend the neighbors into the center slice, which simulates the partial volume of a thick slice."""
    slab.density[0] += rng.uniform(0.2, 0.6) * (slab.density[1:].mean(axis=0) - slab.density[0])


def compute_ellipse_field(size: Size, center: tuple[float, float], radii: FloatArray) -> FloatArray:
    """Return 1 at the center (row, column) of an ellipse, 0 on its edge, and negative values outside it."""
    y, x = np.ogrid[: size[1], : size[0]]
    return np.asarray(1 - np.hypot((y - center[0]) / radii[0], (x - center[1]) / radii[1]), np.float32)


def dilate_lungs(lungs: FloatArray) -> FloatArray:
    """Include the pleura, so that a synthetic finding leaves no dark line along the chest wall."""
    return np.stack([cv2.dilate(mask.astype(np.float32), np.ones((7, 7), np.uint8)) for mask in lungs])


def _select_one_lung(slab: Slab, rng: Generator) -> Mask | None:
    """Return the lung in one half of the center slice, if it is large and compact enough."""
    is_left_half = np.arange(slab.size[0]) < slab.size[0] // 2
    lung = select_largest_components((slab.lungs[0] > 0.5) & (is_left_half if rng.random() < 0.5 else ~is_left_half), 1)
    if lung.mean() < 0.008:
        return None
    return lung if lung.sum() > MIN_SOLIDITY * compute_convex_hull(lung).sum() else None


def _propagate_lung(slab: Slab, lung: Mask) -> FloatArray:
    """Return the dilated mask of that lung in every slice of the slab."""
    neighborhood = cv2.dilate(lung.view(np.uint8), np.ones((25, 25), np.uint8))
    other_lung = (slab.lungs[0] > 0.5) & ~lung
    return dilate_lungs(slab.lungs * (neighborhood * ~other_lung))


def _draw_air_bronchogram(lung: Mask, rng: Generator) -> FloatArray:
    """Draw short branches that point away from the hilum, and dots where bronchi cross the slice."""
    air = np.zeros(lung.shape, np.uint8)
    points = np.argwhere(lung)[:, ::-1]
    hilum = np.array([lung.shape[1] / 2, points[:, 1].mean()])
    for start in points[rng.integers(len(points), size=1 + rng.poisson(len(points) * rng.uniform(3e-4, 2.5e-3)))]:
        direction = (start - hilum) / (np.linalg.norm(start - hilum) + 1)
        for _ in range(rng.integers(1, 4)):
            end = start + (direction + rng.normal(0, 0.4, 2)) * rng.exponential(5)
            endpoints = start.astype(int).tolist(), end.astype(int).tolist()
            cv2.line(air, *endpoints, (int(rng.integers(110, 256)),), int(rng.choice([1, 1, 2, 3])), cv2.LINE_AA)
            start = end
    return np.asarray(cv2.GaussianBlur(air, (0, 0), 0.7) / np.float32(255))


def _replace_with_tissue(slab: Slab, alpha: FloatArray, density: FloatArray, rng: Generator) -> None:
    """Replace air and vessels with tissue that has the scan's own noise level. Ribs are preserved."""
    center = slab.density[0]
    residuals = np.abs(center - cv2.GaussianBlur(center, (0, 0), 1.2))[np.abs(center - 1) < 0.15]
    sigma = 1.5 * float(np.median(residuals)) if residuals.size else 0
    tissue = density + rng.standard_normal(slab.density.shape, dtype=np.float32) * sigma
    tissue += rng.uniform(0, 0.025) * _generate_slab_noise(slab, int(rng.integers(10, 60)), rng)
    is_replaceable = np.maximum(slab.lungs, np.clip(12 * (np.max(density) - slab.density), 0, 1))
    slab.density += alpha * is_replaceable * (tissue - slab.density)


def _generate_slab_noise(slab: Slab, cell_count: int, rng: Generator) -> FloatArray:
    return np.stack([generate_smooth_noise(slab.size, cell_count, rng) for _ in slab.density])
