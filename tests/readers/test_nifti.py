import gzip

import nibabel as nib
import numpy as np
import pytest

import covidapp
from covidapp.export.masks import write_mask
from tests.support.phantoms import create_chest_phantom

HU = create_chest_phantom(36, 40, 44)
AFFINE = np.array([[-0.6, 0, 0, 10], [0, -0.8, 0, -20], [0, 0, 2.5, 30], [0, 0, 0, 1]])
NATIVE = HU[::-1].T


def assert_equals_phantom(scan):
    np.testing.assert_array_equal(scan.pixels, HU)
    assert (scan.slice_mm[0], *scan.pixel_mm) == pytest.approx((2.5, 0.8, 0.6))


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        (nib.Nifti2Image, "a.nii"),
        (nib.Nifti2Image, "a.nii.gz"),
        (nib.Nifti1Pair, "a.hdr"),
        (nib.Nifti2Pair, "a.hdr.gz"),
    ],
)
def test_read_accepts_nifti2_and_either_file_of_pair(tmp_path, image_class, name):
    nib.save(image_class(NATIVE, AFFINE), tmp_path / name)
    for path in (tmp_path, *tmp_path.iterdir()):
        assert_equals_phantom(covidapp.read(path))
    (case,) = covidapp.find_cases(tmp_path, passed_over=True)
    assert set(case.files) == set(tmp_path.iterdir())


def test_read_rejects_header_without_data_file(tmp_path):
    nib.save(nib.Nifti1Pair(NATIVE, AFFINE), tmp_path / "a.hdr")
    (tmp_path / "a.img").unlink()
    with pytest.raises(covidapp.ScanError, match="only a header"):
        covidapp.read(tmp_path)


@pytest.mark.parametrize("shear", [0, 0.7])
def test_sform_overrides_pixdim_and_is_preserved_in_mask(tmp_path, shear):
    affine = AFFINE.copy()
    affine[1, 2] = shear
    image = nib.Nifti1Image(NATIVE, None)
    image.set_sform(affine, 1)
    nib.save(image, tmp_path / "a.nii")
    scan = covidapp.read(tmp_path)
    assert_equals_phantom(scan)
    mask = nib.load(write_mask((scan.pixels > 0).astype(np.uint8), scan, {}, tmp_path / "mask"))
    np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
    np.testing.assert_array_equal(mask.dataobj, NATIVE > 0)


def test_read_decodes_big_endian_scaled_nifti_with_qform_only(tmp_path):
    image = nib.Nifti1Image((NATIVE + 1100).astype(">u2"), None, nib.Nifti1Header(endianness=">"), dtype=">u2")
    image.set_qform(AFFINE, 1)
    image.header.set_slope_inter(1, -1100)
    (tmp_path / "no-suffix").write_bytes(gzip.compress(image.to_bytes()))
    assert_equals_phantom(covidapp.read(tmp_path))


@pytest.mark.parametrize(("image_class", "name"), [(nib.Nifti1Image, "a.nii"), (nib.AnalyzeImage, "a.hdr")])
def test_read_without_orientation_gives_spacing_but_no_slice_direction(tmp_path, image_class, name):
    image = image_class(NATIVE, None)
    image.header.set_zooms((0.6, 0.8, 2.5))
    nib.save(image, tmp_path / name)
    scan = covidapp.read(tmp_path)
    assert_equals_phantom(scan)
    assert not scan.is_head_first
