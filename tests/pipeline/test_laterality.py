import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from covidapp.core.scan import Scan, Units
from covidapp.pipeline.laterality import split_left_right
from tests.support.phantoms import create_chest_phantom

PHANTOM_HU = create_chest_phantom(1, 200, 256)
PHANTOM_LUNGS = (PHANTOM_HU[0] > -900) & (PHANTOM_HU[0] < -700)
PHANTOM = Scan(PHANTOM_HU, Units.HU).get_windowed_slice(0)


@given(st.integers(0, 150), st.booleans())
def test_split_left_right_is_translation_invariant(padding, are_joined):
    lungs = PHANTOM_LUNGS.copy()
    lungs[90:93, 100:160] = are_joined
    laterality = split_left_right(*(np.pad(array, ((0, 0), (padding, 0)))[None] for array in (lungs, PHANTOM)))[
        0, :, padding:
    ]
    assert set(laterality[:, :105][PHANTOM_LUNGS[:, :105] & lungs[:, :105]]) == {1}
    assert set(laterality[:, 160:][PHANTOM_LUNGS[:, 160:]]) == {2}


@given(st.floats(-0.5, 0.5), st.integers(-18, 18))
def test_split_left_right_follows_junction_line(slant, offset):
    y, x = np.indices(PHANTOM_LUNGS.shape)
    line = 128 + offset + slant * (y - 65)
    lungs = PHANTOM_LUNGS | ((y > 45) & (y < 85) & (np.abs(x - 128) < 60))
    image = np.where(lungs, 80 + 70 * (np.abs(x - line) < 1), 235).astype(np.uint8)
    laterality = split_left_right(lungs[None], image[None])[0]
    near_junction = lungs & (y < 80) & (np.abs(x - line) > 3)
    assert (laterality == np.where(x < line, 1, 2))[near_junction].mean() > 0.99


def test_split_left_right_labels_single_lung_uniformly():
    assert set(np.unique(split_left_right((PHANTOM_LUNGS & (np.arange(256) > 128))[None], PHANTOM[None]))) == {0, 2}
