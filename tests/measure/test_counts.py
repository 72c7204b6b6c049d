import numpy as np
import pytest

from covidapp.core.labels import Effusion, Lesion, Lobe, Lung
from covidapp.measure import counts
from covidapp.measure.counts import count_masks

LABELS = {"lungs": tuple(Lung), "lesions": tuple(Lesion), "lobes": tuple(Lobe), "effusion": tuple(Effusion)}
SHAPE = (6, 12, 12)
HU = np.random.default_rng(0).integers(-1100, 200, SHAPE, np.int16)


def create_masks(random):
    padding = ((0, 0), (2, 2), (2, 2))
    return {name: np.pad(random.integers(0, len(LABELS[name]) + 1, (6, 8, 8), np.uint8), padding) for name in LABELS}


def convert_to_dict(mask_counts):
    regions = {
        (name, label): vars(voxel_counts)
        for name, counts_by_label in mask_counts.regions.items()
        for label, voxel_counts in counts_by_label.items()
    }
    return {"box": mask_counts.lung_box, **regions, **mask_counts.finding_areas}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize("seed", range(6))
def test_counts_after_edit_equal_counts_from_scratch(name, seed):
    random = np.random.default_rng(seed)
    masks = create_masks(random)
    previous, edited = count_masks(masks, LABELS, HU), masks | {name: masks[name].copy()}
    edited[name][seed, seed : seed + 4, 3:7] = seed % 2
    updated = count_masks(edited, LABELS, HU, previous)
    np.testing.assert_equal(convert_to_dict(updated), convert_to_dict(count_masks(edited, LABELS, HU)))
    np.testing.assert_equal(convert_to_dict(previous), convert_to_dict(count_masks(masks, LABELS, HU)))


def test_edit_counts_only_its_slice(monkeypatch):
    masks, counted_indices = create_masks(np.random.default_rng(0)), set()
    previous, lesions = count_masks(masks, LABELS, HU), masks["lesions"].copy()
    lesions[4] = 0
    monkeypatch.setattr(counts, "count_region_voxels", lambda *arguments: counted_indices.update(arguments[-1]))
    count_masks(masks | {"lesions": lesions}, LABELS, HU, previous)
    assert counted_indices == {4}
