import numpy as np
import pytest

from covidapp.core.labels import Lesion
from covidapp.measure.pattern import LesionPattern, measure_lesion_pattern


def measure_squares(*centers, label=Lesion.GROUND_GLASS, scale=1):
    lungs, lesions = np.zeros((1, 120, 160), bool), np.zeros((1, 120, 160), np.uint8)
    lungs[0, 10:110, 10:70] = lungs[0, 10:110, 90:150] = True
    for row, column in centers:
        lesions[0, row - 5 : row + 5, column - 5 : column + 5] = label
    lungs, lesions = (mask.repeat(scale, 1).repeat(scale, 2) for mask in (lungs, lesions))
    return measure_lesion_pattern(lungs, lesions, 80 * scale)


def test_pattern_without_lesions_is_zero():
    assert measure_squares() == LesionPattern()


def test_bilateral_subpleural_posterior_ground_glass_is_high_in_every_value():
    pattern = measure_squares((100, 15), (100, 145))
    assert pattern.bilaterality == 1
    assert pattern.ground_glass_fraction == 1
    assert pattern.peripherality > 0.6
    assert pattern.multifocality == pytest.approx(np.log(2))
    assert pattern.dependent_offset == pytest.approx(0.4, abs=0.01)


def test_single_central_consolidation_is_low_in_every_value():
    pattern = measure_squares((60, 60), label=Lesion.CONSOLIDATION)
    assert pattern.peripherality < -1
    assert pattern._replace(peripherality=0) == pytest.approx(LesionPattern())


@pytest.mark.parametrize("seed", range(3))
def test_pattern_is_independent_of_resolution(seed):
    centers = np.random.default_rng(seed).integers((15, 15), (105, 65), (3, 2))
    assert measure_squares(*centers, scale=4) == pytest.approx(measure_squares(*centers), abs=0.03)
