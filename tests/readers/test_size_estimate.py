import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import covidapp
from covidapp.readers.size_estimate import estimate_voxel_count
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets

HU = create_chest_phantom()


def estimate_directory(directory):
    (case,) = covidapp.find_cases(directory, stack=True)
    return estimate_voxel_count(case)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "hdr", "nrrd", "nhdr", "mha", "mhd", "tif"])
def test_estimate_matches_volume_file(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(HU.view(np.uint16)), tmp_path / f"scan.{suffix}")
    assert estimate_directory(tmp_path) == HU.size


def test_estimate_matches_big_endian_nifti2(tmp_path):
    nibabel.save(nibabel.Nifti2Image(HU.T, np.eye(4), nibabel.Nifti2Header(endianness=">")), tmp_path / "scan.nii")
    assert estimate_directory(tmp_path) == HU.size


def test_estimate_matches_dicom_study(tmp_path):
    assert estimate_directory(save_datasets(create_ct_datasets(HU), tmp_path)) == HU.size


def test_estimate_matches_image_stack(tmp_path):
    for index, pixels in enumerate(HU):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
    assert estimate_directory(tmp_path) == HU.size


@pytest.mark.parametrize("content", [b"NRRD0004\nsizes: 9999 9999 9999\n\n", b"\x5c\x01\x00\x00", b"\x89PNG"])
def test_estimate_is_zero_for_rejected_file(tmp_path, content):
    (tmp_path / "scan").write_bytes(content)
    assert estimate_directory(tmp_path) == 0
