import numpy as np
import pytest

from covidapp.core.labels import Lesion, Lobe, Lung, Modality
from covidapp.core.scan import Scan, Units
from covidapp.measure.measurements import measure_masks
from covidapp.measure.severity import compute_lobe_score, compute_severity
from covidapp.pipeline.apex import is_apex_first


def measure_phantom(scan, modality, lungs, lesions, *, has_lesion_types=True, **options):
    labels = {"lungs": tuple(Lung), "lesions": tuple(Lesion) if has_lesion_types else (Lesion.OPACITY,)}
    return measure_masks(scan, modality, {"lungs": lungs, "lesions": lesions}, labels, **options)


def create_phantom():
    """Create a scan with voxels of 4 µL, of which the right lung has 9,000 and the left 6,000."""
    lungs, lesions = np.zeros((2, 32, 40, 50), np.uint8)
    lungs[1:31, 5:25, 5:20], lungs[1:31, 5:25, 30:40] = 1, 2
    lesions[1:11, 5:15, 5:14], lesions[21:31, 5:25, 30:39] = 1, 2
    lesions[0, 35:, 45:] = 1
    hu = np.choose(lesions, [-850, -600, -50]).astype(np.int16)
    return Scan(hu, Units.HU, (1.0, 2.0), (2.0,) * 32, is_head_first=True), lungs, lesions


def test_measurements_match_phantom_of_known_volume():
    scan, lungs, lesions = create_phantom()
    measurements = measure_phantom(scan, Modality.CT, lungs, lesions)
    right, left, both = measurements.right, measurements.left, measurements.both
    assert right.lung_ml == pytest.approx(36)
    assert right.lesion_ml == pytest.approx(3.6)
    assert right.involvement_pct == pytest.approx(10)
    assert right.ground_glass_pct == pytest.approx(10)
    assert right.mean_hu == pytest.approx(-825)
    assert left.lung_ml == pytest.approx(24)
    assert left.consolidation_ml == pytest.approx(7.2)
    assert left.involvement_pct == pytest.approx(30)
    assert left.ground_glass_ml == pytest.approx(0)
    assert left.lesion_mean_hu == pytest.approx(-50)
    assert both.lung_ml == pytest.approx(60)
    assert both.involvement_pct == pytest.approx(18)
    assert right.thirds_pct == pytest.approx({"upper": 30, "middle": 0, "lower": 0})
    assert left.thirds_pct == pytest.approx({"upper": 0, "middle": 0, "lower": 90})
    assert list(both.density_pct.values()) == pytest.approx([0, 82, 6, 12, 0])
    assert measurements.lesion_count == 2
    assert measurements.largest_lesion_ml == pytest.approx(7.2)
    assert str(measurements.severity) == "CT-2"


def test_single_slice_has_percentages_but_no_volume_or_severity():
    scan, lungs, lesions = create_phantom()
    measurements = measure_phantom(
        Scan(scan.pixels[5:6], Units.HU, (1, 2), (2,)), Modality.CT, lungs[5:6], lesions[5:6]
    )
    assert measurements.right.involvement_pct == 30
    assert measurements.both.lung_ml is None
    assert measurements.both.thirds_pct is None
    assert measurements.largest_lesion_ml is None
    assert measurements.severity is None


def test_radiograph_has_thirds_by_row_and_rale_score():
    scan, lungs, lesions = create_phantom()
    measurements = measure_phantom(
        Scan(scan.pixels[5:6]), Modality.XRAY, lungs[5:6], 3 * lesions[5:6], has_lesion_types=False
    )
    assert measurements.right.thirds_pct == pytest.approx({"upper": 60, "middle": 30, "lower": 0})
    assert str(measurements.severity) == "RALE 2/8"
    assert measurements.both.ground_glass_pct is None
    assert measurements.both.mean_hu is None


@pytest.mark.parametrize("slice_step", [1, -1])
def test_thirds_follow_apex_detected_from_lung_shape(slice_step):
    scan, lungs, lesions = create_phantom()
    # Make the base crescent-shaped, as it is around the diaphragm.
    lungs[21:, 5:20, 9:20] = 0
    measurements = measure_phantom(
        Scan(scan.pixels),
        Modality.CT,
        lungs[::slice_step],
        lesions[::slice_step],
        is_apex_first=is_apex_first(lungs[::slice_step]),
    )
    assert measurements.left.thirds_pct["lower"] == pytest.approx(90)
    assert measurements.both.lung_ml is None


@pytest.mark.parametrize(
    ("involvement_pct", "expected_grade"),
    [(None, 0), (0.4, 0), (0.5, 1), (25, 1), (25.1, 2), (50, 2), (75, 3), (75.1, 4), (100, 4)],
)
def test_compute_severity_grade_boundaries(involvement_pct, expected_grade):
    assert compute_severity(Modality.CT, 0, involvement_pct).score == expected_grade
    assert compute_severity(Modality.XRAY, involvement_pct, 100).score == expected_grade + 4


@pytest.mark.parametrize(
    ("involvement_pct", "expected_score"),
    [
        (0, 0),
        (0.4, 0),
        (0.5, 1),
        (4.9, 1),
        (5, 2),
        (25, 2),
        (25.1, 3),
        (49.9, 3),
        (50, 4),
        (75, 4),
        (75.1, 5),
        (100, 5),
    ],
)
def test_compute_lobe_score_boundaries(involvement_pct, expected_score):
    assert compute_lobe_score(involvement_pct) == expected_score


def test_lobes_are_measured_as_regions_and_effusion_as_volume():
    scan, lungs, lesions = create_phantom()
    slice_index = np.arange(32)[:, None, None]
    lobes = np.where(lungs == 1, 1 + (slice_index > 10) + (slice_index > 20), 0) + np.where(
        lungs == 2, 4 + (slice_index > 20), 0
    )
    effusion = np.zeros_like(lungs)
    effusion[5:15, 25:30, 5:20] = 1
    masks = {"lungs": lungs, "lesions": lesions, "lobes": lobes, "effusion": effusion}
    measurements = measure_masks(scan, Modality.CT, masks, {"lesions": tuple(Lesion), "lobes": tuple(Lobe)})
    involvement_by_lobe = {key: region.involvement_pct for key, region in measurements.regions.items()}
    assert involvement_by_lobe == pytest.approx({"rul": 30, "rml": 0, "rll": 0, "lul": 0, "lll": 90})
    assert measurements.regions["rul"].lung_ml == pytest.approx(12)
    assert measurements.findings_ml["effusion"] == pytest.approx(3)
    assert measurements.severity_25 == 3 + 5
