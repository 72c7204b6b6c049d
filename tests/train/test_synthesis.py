import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.phantoms import create_chest_phantom
from train.data import augment, ct_synthesis, small_lesions, xray_synthesis

seeds = st.integers(0, 2**32 - 1)


def create_healthy_slab():
    hu = create_chest_phantom(3, 224, 288)
    lungs = np.repeat([(hu[0] > -900) & (hu[0] < -700)], 3, axis=0).astype(np.float32)
    return ct_synthesis.Slab((hu + np.float32(900)) / 930, lungs, *np.zeros((5, 224, 288), np.float32))


@given(seeds)
def test_airless_lobe_is_solid_and_remains_lung(seed):
    slab = create_healthy_slab()
    ct_synthesis.add_airless_lobe(slab, np.random.default_rng(seed))
    assert np.median(slab.density[0][slab.consolidation > 0.5]) > 0.8
    np.testing.assert_array_equal(slab.lungs, create_healthy_slab().lungs)
    assert np.median(slab.density[0][slab.lungs[0] > slab.lesions]) < 0.25


@given(seeds)
def test_effusion_is_posterior_and_neither_lung_nor_lesion(seed):
    slab = create_healthy_slab()
    ct_synthesis.add_effusion(slab, np.random.default_rng(seed))
    fluid = slab.effusion > 0.5
    assert fluid.any()
    assert not (slab.lungs[0][fluid] > 0.5).any()
    assert not slab.lesions.any()
    assert not fluid[:90].any()


@pytest.mark.parametrize("add_variant", [ct_synthesis.add_shallow_breath, ct_synthesis.add_organ])
def test_normal_variants_raise_density_without_adding_lesions(add_variant):
    slab = create_healthy_slab()
    add_variant(slab, np.random.default_rng(0))
    assert slab.density.mean() > create_healthy_slab().density.mean() + 0.002
    assert not slab.lesions.any()


@given(seeds)
def test_pasted_lesions_are_small_visible_and_inside_the_lungs(seed):
    healthy, slab = create_healthy_slab(), create_healthy_slab()
    labels = np.zeros(slab.lesions.shape, np.uint8)
    row, column = np.argwhere(slab.lungs[0]).mean(axis=0).astype(int) - (0, 60)
    labels[row - 10 : row + 10, column - 10 : column + 10] = 1
    patches = small_lesions.extract_lesion_patches(slab.density[0] + 0.3 * labels, slab.lungs[0] > 0, labels)
    assert len(patches) == 1
    small_lesions.paste_small_lesions(slab, patches, np.random.default_rng(seed))
    lesions = slab.lesions > 0.5
    assert 0 < lesions.sum() < 0.25 * slab.lungs[0].sum()
    assert slab.lungs[0][lesions].all()
    assert (slab.density[0] - healthy.density[0])[lesions].mean() > 0.06


@given(seeds)
def test_breast_shadows_brighten_the_bases_and_not_the_apices(seed):
    lungs = np.zeros((128, 128), np.float32)
    lungs[14:114, 14:114] = 1
    radiograph = augment.ImageWithRange(np.full((128, 128), 60, np.uint8), 40, 240)
    added = xray_synthesis.add_breast_shadows(radiograph, lungs, np.random.default_rng(seed)).image.astype(int) - 60
    assert added.min() == 0
    assert added[60:].max() > 8
    assert added[:25].max() <= 0.2 * added.max()


@given(seeds)
def test_quantum_noise_is_unbiased_and_at_most_its_maximum(seed):
    sample = augment.ImageWithRange(np.full((96, 96), 128, np.uint8), 20, 220)
    noisy = augment.add_quantum_noise(sample, np.random.default_rng(seed), max_sigma=0.1).image
    assert noisy.mean() == pytest.approx(128, abs=2)
    assert 1 < noisy.std() < 20.5
