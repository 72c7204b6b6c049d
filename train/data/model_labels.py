"""Masks that are computed for training records: by the U-Net where there is no annotation, and by the watershed."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from tqdm import tqdm

from covidapp.core import morphology
from covidapp.core.arrays import LabelMap, Mask, MaskLike, Volume
from covidapp.core.files import compute_sha256, write_atomically
from covidapp.core.labels import LESIONS, LUNGS, NON_COVID, Lesion, Modality
from covidapp.core.morphology import find_nonempty_slices, open_mask
from covidapp.core.threads import map_slices
from covidapp.methods import watershed
from covidapp.models.input_classifier import INPUT_CLASSIFIER_NAME, InputClassifier
from covidapp.models.unet import UNet
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.options import Options
from covidapp.pipeline.prepare import Orientation, PreparedScan
from covidapp.pipeline.segment import SegmentationRunner
from train.data import images
from train.data.dataset import DatasetRecord, estimate_slice_spacing_mm, group_by_scan

MASK_CACHE_NAME = "model-labelled"
# Density from which tissue counts as solid, where air is 0 and soft tissue is 1.
SOLID_DENSITY_THRESHOLD = 0.55
# Slices, rows and columns around a solid core in which a lesion is accepted.
CORE_NEIGHBORHOOD = (3, 21, 21)


def add_model_labels(
    records: Sequence[DatasetRecord], weights: ModelRegistry, cache_directory: Path
) -> list[DatasetRecord]:
    """Fill in missing lung masks, and missing CT lesion masks, with the default U-Net's.

    Parameters
    ----------
    records
        Their annotated masks are never replaced.
    weights
        Supply the U-Net.
    cache_directory
        Keeps the masks, by the checksums of the U-Net and of the image.

    Returns
    -------
    The records in the same order, with the masks' paths.
    """
    labelled: dict[DatasetRecord, DatasetRecord] = {}
    scans = group_by_scan(
        record for record in records if record.modality and (not record.lung_path or _needs_lesion_mask(record))
    )
    for scan in tqdm(scans, "model-labelled masks", mininterval=1, leave=False):
        directory = cache_directory / weights.get_model(UNet, Options.segmenter, scan[0].modality).entry.sha256[:12]
        checksums = [compute_sha256(record.image_path) for record in scan]
        paths = [(directory / f"{checksum}-lung.png", directory / f"{checksum}-lesion.png") for checksum in checksums]
        if not all(lesion_path.exists() for _, lesion_path in paths):
            for (lung_path, lesion_path), lungs, lesions in zip(paths, *_segment_scan(scan, weights), strict=True):
                _write_mask(lungs, lung_path)
                _write_mask(lesions, lesion_path)
        for record, (lung_path, lesion_path) in zip(scan, paths, strict=True):
            updated = record if record.lung_path else replace(record, lung_path=lung_path, is_lung_model_labelled=True)
            if _needs_lesion_mask(record):
                updated = replace(updated, lesion_path=lesion_path, is_lesion_model_labelled=True)
            labelled[record] = updated
    return [labelled.get(record, record) for record in records]


def add_watershed_masks(records: Sequence[DatasetRecord], cache_directory: Path) -> list[DatasetRecord]:
    """Return the records with the watershed's result as a cached mask: the lungs on CT, and the crop on X-ray."""
    # The key changes with the method's source and parameters.
    method_files = sorted(path for path in Path(watershed.__file__).parent.iterdir() if path.is_file())
    method_files.append(Path(morphology.__file__))
    version = hashlib.sha256("".join(map(compute_sha256, method_files)).encode()).hexdigest()[:12]

    def add_mask(record: DatasetRecord) -> DatasetRecord:
        path = cache_directory / f"watershed-{version}" / f"{compute_sha256(record.image_path)}.png"
        if not path.exists():
            is_xray = record.modality is Modality.XRAY
            result = watershed.segment_lungs(images.load_image(record.image_path), is_radiograph=is_xray)
            crop_mask = np.zeros_like(result.lungs)
            result.crop_box.crop(crop_mask)[:] = 1
            _write_mask(crop_mask if is_xray else result.lungs, path)
        return replace(record, watershed_path=path)

    return map_slices(add_mask, records)


def _segment_scan(scan: Sequence[DatasetRecord], weights: ModelRegistry) -> tuple[Mask, LabelMap]:
    """Return the U-Net's lungs and lesions, corrected with the annotations that the records have."""
    volume = images.load_volume(scan)
    coarse_lungs = np.stack(
        [weights.get_model(InputClassifier, INPUT_CLASSIFIER_NAME).predict(image).lung_mask for image in volume]
    )
    indices = range(len(volume))
    spacing_mm = np.full(len(volume), estimate_slice_spacing_mm(scan, len(find_nonempty_slices(coarse_lungs))))
    modality = scan[0].modality or Modality.CT
    prepared = PreparedScan(modality, Orientation(), volume, list(indices), coarse_lungs, indices, spacing_mm)
    masks = SegmentationRunner(prepared, weights).get_label_maps(Options.segmenter)
    # Where the lesions are annotated, any other consolidation is heart or diaphragm that was segmented as lung.
    is_annotated = np.array([record.has_lesion_ground_truth for record in scan])[:, None, None]
    false_lung = is_annotated & (masks[LESIONS] == Lesion.CONSOLIDATION)
    lungs = np.stack([open_mask(mask, 3) for mask in masks[LUNGS] & ~false_lung])
    effusion = np.stack([images.load_mask(record, record.effusion_path) > 0 for record in scan])
    lungs, lesions = lungs & ~effusion, (masks[LESIONS] > 0) & ~effusion
    if len(scan) > 1 and scan[0].label == NON_COVID and lungs.any():
        lesions &= _find_solid_neighborhoods(volume, lungs, lesions)
    return lungs, lesions * np.uint8(Lesion.OPACITY)


def _needs_lesion_mask(record: DatasetRecord) -> bool:
    return record.modality is Modality.CT and not record.has_lesion_ground_truth


def _find_solid_neighborhoods(volume: Volume, lungs: Mask, lesions: Mask) -> Mask:
    """In a cancer patient's study a true opacity is a tumor or a collapse, and is solid in three consecutive slices.

    A blurred diaphragm, a fissure and the haze of a shallow breath are not.
    """
    air, tissue = np.percentile(volume[lungs], 2), np.median(volume[volume > volume.mean()])
    is_solid = ndimage.minimum_filter1d(volume, 3, axis=0) > air + SOLID_DENSITY_THRESHOLD * (tissue - air)
    cores = np.stack([open_mask(mask, 5) for mask in is_solid & lesions])
    return np.asarray(ndimage.maximum_filter(cores, CORE_NEIGHBORHOOD))


def _write_mask(mask: MaskLike, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        Image.fromarray(mask.astype(np.uint8)).save(temporary_path, "PNG")
