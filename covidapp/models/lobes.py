"""Lobe estimation from the shape of a lung mask. Fissures are not detected."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from covidapp.core.arrays import FloatArray, LabelMap, create_empty_mask
from covidapp.core.box import Box
from covidapp.core.labels import LOBES_BY_LUNG, Lobe, Lung
from covidapp.core.resample import resize_image
from covidapp.core.threads import map_slices
from covidapp.models.network import Network

# The number of cells along each axis of a lung's bounding box.
GRID_SIZE = 24


@dataclass(frozen=True, eq=False)
class LungGrid:
    """A coarse grid over one lung of a volume in canonical orientation, apex first.

    `relative_heights` is the centre of each slice in `slice_range`, as a fraction of the lung's height.
    `size_mm` is the lung's (height, depth, width).
    """

    side: Lung
    slice_range: range
    box: Box
    relative_heights: FloatArray
    size_mm: FloatArray

    @classmethod
    def from_mask(cls, lungs: LabelMap, side: Lung, slice_mm: FloatArray, pixel_mm: tuple[float, float]) -> "LungGrid":
        # The `Lung` values are distinct bits, so a bitwise OR projects both lungs at once.
        lung_slices = np.flatnonzero(np.bitwise_or.reduce(lungs, axis=(1, 2)) & side.value)
        box = Box.from_mask(np.bitwise_or.reduce(lungs, axis=0) & side.value)
        spacing_mm = slice_mm[lung_slices[0] : lung_slices[-1] + 1]
        size_mm = np.array([spacing_mm.sum(), box.height * pixel_mm[0], box.width * pixel_mm[1]])
        return cls(
            side,
            range(lung_slices[0], lung_slices[-1] + 1),
            box,
            (spacing_mm.cumsum() - spacing_mm / 2) / spacing_mm.sum(),
            size_mm,
        )

    def sample_volume(self, volume: LabelMap) -> LabelMap:
        """Sample `volume` at the centre of each cell."""
        centers = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
        slice_indices = np.interp(centers, self.relative_heights, self.slice_range).round().astype(int)
        rows, columns = ((centers * length).astype(int) for length in (self.box.height, self.box.width))
        return np.asarray(self.box.crop(volume)[np.ix_(slice_indices, rows, columns)])

    def extract_features(self, lungs: LabelMap) -> FloatArray:
        """Encode the position of each cell within the lung, as an array of (features, GRID_SIZE, GRID_SIZE²)."""
        inside = self.sample_volume(lungs) == self.side.value
        coordinates = (np.indices(inside.shape) + 0.5) * (2 / GRID_SIZE) - 1
        mean, std = coordinates[:, inside].mean(axis=1), coordinates[:, inside].std(axis=1) + 1e-3
        centered = coordinates - mean[:, None, None, None]
        standardized = centered / (2 * std[:, None, None, None])
        features = [*coordinates, *standardized, *(a * b for a, b in combinations_with_replacement(standardized, 2))]
        # Whitened coordinates, which are invariant to the lung's tilt.
        variances, axes = np.linalg.eigh(4 * standardized[:, inside] @ standardized[:, inside].T / inside.sum())
        features += list(np.tensordot(axes / np.sqrt(variances + 1e-3) @ axes.T, standardized, 1))
        # Coordinates with the lung's physical aspect ratio.
        cube_side_mm = np.cbrt(inside.mean() * self.size_mm.prod())
        features += list(centered * (0.65 * self.size_mm / cube_side_mm)[:, None, None, None])
        # The amount of lung before and after the cell, along each axis.
        for axis in range(3):
            cumulative, total = inside.cumsum(axis), inside.sum(axis, keepdims=True)
            relative_position = np.clip((2 * cumulative - 1) / np.maximum(total, 1) - 1, -1, 1)
            features += [
                relative_position,
                2 * cumulative / GRID_SIZE - 0.5,
                2 * (total - cumulative) / GRID_SIZE - 0.5,
            ]
        return np.stack(features).reshape(-1, GRID_SIZE, GRID_SIZE**2).astype(np.float32)


class LobeModel(Network):
    def segment_lobes(
        self, lungs: LabelMap, sides: list[Lung], slice_mm: FloatArray, pixel_mm: tuple[float, float]
    ) -> LabelMap:
        """Divide lungs into lobes.

        Parameters
        ----------
        lungs
            `Lung` labels in canonical orientation, apex first.
        sides
            The lungs to divide. Each must be completely in the field of view.
        slice_mm, pixel_mm
            The extent of each slice, and the (row, column) spacing.

        Returns
        -------
        `Lobe` labels, with 0 in a lung that is not in `sides`.
        """
        lobes = create_empty_mask(lungs.shape, np.uint8)
        map_slices(
            lambda side: self._segment_lung_lobes(lungs, LungGrid.from_mask(lungs, side, slice_mm, pixel_mm), lobes),
            sides,
        )
        return lobes

    def _segment_lung_lobes(self, lungs: LabelMap, grid: LungGrid, lobes: LabelMap) -> None:
        lung_lobes = LOBES_BY_LUNG[grid.side]
        logits = self.run_inference(grid.extract_features(lungs))[0].reshape(-1, GRID_SIZE, GRID_SIZE, GRID_SIZE)
        logits = logits[[self.spec.classes.index(lobe.key) for lobe in lung_lobes]]
        levels = np.clip(grid.relative_heights * GRID_SIZE - 0.5, 0, GRID_SIZE - 1.001)
        for index, level in zip(grid.slice_range, levels.tolist(), strict=True):
            lower_level, weight = int(level), level % 1
            labels = _select_most_probable_lobe(
                (1 - weight) * logits[:, lower_level] + weight * logits[:, lower_level + 1], lung_lobes, grid.box
            )
            np.copyto(grid.box.crop(lobes[index]), labels, where=grid.box.crop(lungs[index]) == grid.side.value)


def _select_most_probable_lobe(logits: FloatArray, lobes: Sequence[Lobe], box: Box) -> LabelMap:
    """Upsample the coarse `logits` of `lobes` to the size of `box`, and return the argmax lobe per pixel."""
    size = box.width, box.height
    # Most slices contain one or two lobes, so only the lobes that win a coarse cell are upsampled.
    first, *remaining = np.flatnonzero(np.bincount(logits.argmax(axis=0).ravel())).tolist()
    labels = np.full(size[::-1], lobes[first], np.uint8)
    max_logits = resize_image(logits[first], size) if remaining else logits[first]
    for index in remaining:
        upsampled = resize_image(logits[index], size)
        np.copyto(labels, np.uint8(lobes[index]), where=upsampled > max_logits)
        np.maximum(max_logits, upsampled, out=max_logits)
    return labels
