"""Small synthetic scans, and their DICOM encodings."""

import imagecodecs
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid

PIXEL_MM = (0.8, 0.6)
SLICE_SPACING_MM = 2.5


def create_chest_phantom(slice_count=8, rows=48, columns=64):
    """Create a volume in HU, in canonical orientation. It is asymmetric, so any flip or rotation changes it."""
    y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j]
    hu = np.full((slice_count, rows, columns), -1000, np.int16)
    hu[:, np.hypot(y / 0.85, x / 0.95) < 1] = 30
    hu[:, np.hypot(y / 0.6, (x + 0.45) / 0.33) < 1] = -850
    hu[:, np.hypot((y - 0.1) / 0.5, (x - 0.45) / 0.28) < 1] = -800
    return hu + np.random.default_rng(0).integers(-20, 20, hu.shape, dtype=np.int16)


def create_phantom_masks(hu):
    """Create the lungs, lobes and typed lesions of a chest phantom. The lobes are slabs."""
    is_body = np.maximum.accumulate(hu > -500, axis=2) & np.maximum.accumulate(hu[..., ::-1] > -500, axis=2)[..., ::-1]
    is_left = np.arange(hu.shape[2]) >= hu.shape[2] // 2
    lungs = ((hu < -500) & is_body) * (1 + is_left)
    depth, row = np.ogrid[0 : 1 : len(hu) * 1j, 0 : 1 : hu.shape[1] * 1j]
    lobes = np.where(is_left, 4 + (depth > 0.5)[..., None], 1 + np.digitize(depth, [0.35, 0.6])[..., None])
    lesions = np.where(is_left, 2 * ((depth > 0.6) & (row > 0.6))[..., None], ((depth < 0.45) & (row < 0.5))[..., None])
    masks = {"lungs": lungs, "lobes": lobes, "lesions": lesions}
    return {name: (mask * (lungs > 0)).astype(np.uint8) for name, mask in masks.items()}


def create_ct_datasets(hu, *, flip_rows=False, flip_columns=False, study_uid=None, series_number=2):
    """Create a dataset for each slice, head first. The flips simulate a prone or feet-first patient."""
    study_uid, series_uid, frame_of_reference_uid = study_uid or generate_uid(), generate_uid(), generate_uid()
    rows, columns = hu.shape[1:]
    datasets = []
    for index, pixels in enumerate(hu):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        native = pixels[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1] + 1100
        dataset.set_pixel_data(native.astype(np.uint16), "MONOCHROME2", 16)
        dataset.update(
            {
                "SOPClassUID": CTImageStorage,
                "StudyInstanceUID": study_uid,
                "SeriesInstanceUID": series_uid,
                "FrameOfReferenceUID": frame_of_reference_uid,
                "SeriesNumber": series_number,
                "InstanceNumber": index + 1,
                "Modality": "CT",
                "PatientID": "CANARY",
                "RescaleIntercept": -1100,
                "RescaleSlope": 1,
                "PixelSpacing": list(PIXEL_MM),
                "SliceThickness": 1,
                "ImageOrientationPatient": [-1 if flip_columns else 1, 0, 0, 0, -1 if flip_rows else 1, 0],
                "ImagePositionPatient": [
                    round(flip_columns * (columns - 1) * PIXEL_MM[1], 3),
                    round(flip_rows * (rows - 1) * PIXEL_MM[0], 3),
                    100 - index * SLICE_SPACING_MM,
                ],
            }
        )
        datasets.append(dataset)
    return datasets


def create_enhanced_dataset(datasets):
    """Merge single-frame datasets into one Enhanced CT dataset, reusing the first."""

    def create_item(**values):
        dataset = Dataset()
        dataset.update(values)
        return dataset

    merged = datasets[0]
    frames = [
        create_item(PlanePositionSequence=[create_item(ImagePositionPatient=source.ImagePositionPatient)])
        for source in datasets
    ]
    merged.set_pixel_data(np.stack([source.pixel_array for source in datasets]), "MONOCHROME2", 16)
    merged.SOPClassUID = EnhancedCTImageStorage
    merged.PerFrameFunctionalGroupsSequence = frames
    merged.SharedFunctionalGroupsSequence = [
        create_item(
            PlaneOrientationSequence=[create_item(ImageOrientationPatient=merged.ImageOrientationPatient)],
            PixelMeasuresSequence=[create_item(PixelSpacing=merged.PixelSpacing, SliceThickness=1)],
            PixelValueTransformationSequence=[create_item(RescaleIntercept=-1100, RescaleSlope=1, RescaleType="HU")],
        )
    ]
    remove_attributes(
        merged, "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleIntercept", "RescaleSlope"
    )
    return merged


def compress_jpeg_lossless(dataset):
    """Convert an uncompressed single-frame dataset in place, and return it."""
    words = dataset.pixel_array.view(np.uint16) & (2**dataset.BitsStored - 1)
    stream = imagecodecs.jpeg8_encode(words, lossless=True, predictor=1, bitspersample=dataset.BitsStored)
    dataset.PixelData = pydicom.encaps.encapsulate([stream])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    return dataset


def remove_attributes(dataset, *keywords):
    for keyword in keywords:
        dataset.pop(keyword, None)
    return dataset


def save_datasets(datasets, directory, prefix="IM"):
    """Write the files without extensions, and with names that are not in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, dataset in zip(np.random.default_rng(1).permutation(len(datasets)), datasets, strict=True):
        pydicom.dcmwrite(directory / f"{prefix}{name}", dataset, enforce_file_format=True)
    return directory
