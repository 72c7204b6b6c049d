"""Regenerates the README's screenshot of the app on a synthetic chest CT: python -m docs.make_picture"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from tests.support.app import launch_chromium, run_app
from tests.support.browser import upload_files

SHAPE, SPACING_MM = (100, 384, 384), (3.0, 0.9, 0.9)
rng = np.random.default_rng(1)
# Coordinates in mm from the centre: inferior, posterior and the patient's left.
INFERIOR, POSTERIOR, LEFT = np.meshgrid(
    *((np.arange(length) - length / 2) * mm for length, mm in zip(SHAPE, SPACING_MM, strict=True)),
    indexing="ij",
    sparse=True,
)


def compute_ellipsoid_distance(center, radii):
    """Return the normalised distance from `center`, which is below 1 inside the ellipsoid with `radii`."""
    return np.sqrt(
        sum(
            ((axis - offset) / size) ** 2
            for axis, offset, size in zip((INFERIOR, POSTERIOR, LEFT), center, radii, strict=True)
        )
    )


def create_noise(sigma_mm):
    """Return unit-variance Gaussian noise, smoothed with a sigma of `sigma_mm`."""
    noise = gaussian_filter(rng.standard_normal(SHAPE, dtype=np.float32), np.divide(sigma_mm, SPACING_MM))
    return noise / noise.std()


def create_chest():
    """Return a volume in HU with ribs, organs, vessels, ground glass and consolidation."""
    body = compute_ellipsoid_distance((0, 0, 0), (1e4, 118, 162))
    hu = np.select([body < 0.88, body < 1], [40.0, -100.0], -1000.0)
    hu[(abs(body - 0.835) < 0.022) & ((INFERIOR + 0.7 * POSTERIOR) % 28 < 11)] = 600
    hu[(create_noise(7) > 0.5) & (body < 0.8) & (INFERIOR < -70)] = -100
    organs = (compute_ellipsoid_distance((45, -30, 16), (75, 50, 58)) < 1) | (
        compute_ellipsoid_distance((165, -10, -50), (85, 100, 95)) < 1
    )
    organs |= (compute_ellipsoid_distance((175, -10, 60), (85, 100, 95)) < 1) | (
        compute_ellipsoid_distance((0, 62, 0), (1e4, 42, 26)) < 1
    )
    lung_ellipsoids = [compute_ellipsoid_distance((60, 5, side * 58), (195, 92, 72)) < 1 for side in (-1, 1)]
    lungs = (
        (lung_ellipsoids[0] | lung_ellipsoids[1])
        & (body < 0.8)
        & (abs(LEFT) > 18 + 4 * create_noise(25))
        & ~organs
        & (INFERIOR < 130)
    )
    vessels = np.exp(-(create_noise(6) ** 2 + create_noise(6) ** 2) / 0.03) * np.clip(1.25 - 1.3 * body, 0.15, 1)
    patches = [((10, 35, -102), (45, 32, 26)), ((30, 55, 80), (50, 24, 34)), ((-35, -20, 100), (30, 24, 18))]
    ground_glass = sum(
        np.clip(3 * (1 - compute_ellipsoid_distance(*patch) + 0.14 * create_noise(5)), 0, 1) for patch in patches
    )
    consolidation = np.clip(
        4 * (1 - compute_ellipsoid_distance((12, 42, -108), (26, 17, 13)) + 0.2 * create_noise(3)), 0, 1
    )
    hu = np.where(
        lungs,
        np.minimum(-870 + 900 * vessels + ground_glass * (330 + 50 * create_noise(2)) + 480 * consolidation, 40),
        hu,
    )
    hu[compute_ellipsoid_distance((0, 58, 0), (1e4, 17, 18)) < 1] = 350
    hu[(compute_ellipsoid_distance((0, 0, 0), (1e4, 9, 9)) < 1) & (INFERIOR < -35)] = -1000
    return (gaussian_filter(hu, (0.4, 0.9, 0.9)) + 14 * create_noise(0.5)).astype(np.int16)


with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
    image, path = sitk.GetImageFromArray(create_chest()[::-1].copy()), Path(directory, "synthetic-phantom.nii")
    image.SetSpacing(SPACING_MM[::-1])
    sitk.WriteImage(image, path)
    with run_app([sys.executable, "-m", "covidapp", "serve"]) as (url, _):
        page = browser.new_page(viewport={"width": 1280, "height": 770})
        page.goto(url)
        upload_files(page, path)
        page.wait_for_selector("body[data-phase=result]", timeout=0)
        page.wait_for_selector("#chain-stages img", timeout=0)
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(__file__).with_name("app.jpg"), quality=82)
