"""Large benchmark inputs, generated from the real scans."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian

import covidapp
from covidapp.core.labels import Lung
from covidapp.core.resample import resize_image
from covidapp.core.sampling import subsample_evenly


def create_dicom_study(scans_directory: Path, directory: Path, slice_count: int, side: int = 512) -> Path:
    """Write the COVID-19 study, resampled to `slice_count` slices of `side`², as uncompressed DICOM, if it is new."""
    if directory.exists():
        return directory
    scan = covidapp.read(scans_directory / "studies/ct-covid")
    slices = [resize_image(hu.astype(np.float32), (side, side)) for hu in scan.pixels]
    dataset = pydicom.dcmread(scan.dicom_frames[0][0], stop_before_pixels=True)
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.PixelSpacing = [round(spacing_mm * dataset.Rows / side, 6) for spacing_mm in dataset.PixelSpacing]
    directory.mkdir(parents=True)
    for index, position in enumerate(np.linspace(0, scan.slice_count - 1.001, slice_count).tolist()):
        lower_index, weight = int(position), position % 1
        hu = (1 - weight) * slices[lower_index] + weight * slices[lower_index + 1]
        dataset.set_pixel_data((hu + 1024).clip(0, 4095).astype(np.uint16), "MONOCHROME2", 12)
        dataset.ImagePositionPatient, dataset.InstanceNumber = [0, 0, round(-4 * position, 3)], index + 1
        dataset.save_as(directory / f"{index}.dcm")
    return directory


def create_reference_lungs(lungs_path: Path, directory: Path, *, swap_sides: bool) -> Path:
    """Write a copy of a lung mask that is shifted by three columns, and optionally has right and left swapped."""
    lungs = sitk.ReadImage(lungs_path)
    labels = np.roll(sitk.GetArrayViewFromImage(lungs), 3, axis=2)
    swapped_labels = np.array([0, Lung.LEFT, Lung.RIGHT], np.uint8)
    reference = sitk.GetImageFromArray(swapped_labels[labels] if swap_sides else labels)
    reference.CopyInformation(lungs)
    sitk.WriteImage(reference, path := directory / "reference.nii.gz", compressionLevel=1)
    return path


def create_cohort(scans_directory: Path, directory: Path, count: int) -> Path:
    """Write `count` copies of the COVID-19 study. Symlinks would be deduplicated into one case."""
    for index in range(count):
        shutil.copytree(scans_directory / "studies/ct-covid", directory / str(index))
    return directory


def create_radiographs(data_directory: Path, directory: Path, count: int) -> Path:
    """Write `count` JPEGs of 1024 × 1024, the usual size in public datasets."""
    directory.mkdir(parents=True)
    for index, path in enumerate(subsample_evenly(sorted(data_directory.glob("xray/images/*")), count)):
        pixels = resize_image(covidapp.read(path).get_windowed_slice(0), (1024, 1024))
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)
    return directory
