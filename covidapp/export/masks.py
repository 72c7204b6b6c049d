"""Mask files, on exactly the input's voxel grid."""

from pathlib import Path

import numpy as np
from isal import igzip
from PIL import Image

from covidapp.core.arrays import LabelMap, Volume
from covidapp.core.files import write_atomically
from covidapp.core.scan import ImageGeometry, Scan
from covidapp.core.threads import map_slices
from covidapp.pipeline.analysis import Analysis
from covidapp.render.palette import LEGENDS, Color

MASK_FILE_NAMES = tuple(f"{name}{suffix}" for name in LEGENDS for suffix in (".nii.gz", ".png"))


def write_masks(analysis: Analysis, directory: Path) -> list[Path]:
    """Write a file for each label map into `directory`, and return the paths."""

    def write_label_map(name: str) -> Path:
        return write_mask(analysis.masks[name], analysis.scan, LEGENDS[name].colors, directory / name)

    files = map_slices(write_label_map, list(analysis.masks))
    # Delete the files of label maps that only a previous analysis in this directory had.
    for name in set(MASK_FILE_NAMES).difference(file.name for file in files):
        (directory / name).unlink(missing_ok=True)
    return files


def write_mask(mask: LabelMap, scan: Scan, colors: dict[int, Color], stem: Path) -> Path:
    """Write `mask`, which has the shape of `scan.pixels`, to `stem` plus a suffix, and return the path.

    A volume is written as .nii.gz, and a single image as an indexed .png with `colors` as its palette.
    """
    path = get_mask_path(scan, stem)
    if path.suffix != ".png":
        write_nifti(mask, scan, path)
        return path
    image = Image.fromarray(np.ascontiguousarray((scan.grid.to_stored(mask) if scan.grid else mask)[0]))
    image.putpalette([channel for value in range(len(colors) + 1) for channel in colors.get(value, (0, 0, 0))])
    image.save(path, compress_level=1, bits=8)
    return path


def get_mask_path(scan: Scan, stem: Path) -> Path:
    """Add the suffix of `scan`'s masks. A single slice from a volume file gets a volume, to keep the input's grid."""
    return stem.with_suffix(".nii.gz" if scan.is_volume or (scan.grid and not scan.dicom_frames) else ".png")


def write_nifti(volume: Volume, scan: Scan, path: Path) -> None:
    """Write `volume`, which has the shape of `scan.pixels`, on the input's grid."""
    from nibabel.nifti1 import Nifti1Header  # Slow to import.

    native = scan.grid.to_stored(volume) if scan.grid else volume
    header = Nifti1Header()
    header.set_data_dtype(np.uint8 if native.dtype == bool else native.dtype)
    header.set_data_shape(native.shape[::-1])
    header.set_xyzt_units("mm")
    affine = (scan.grid or ImageGeometry.create_default()).ras_affine
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    # Written slice by slice, since a full copy of a long study would raise the peak memory.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0) as gzip_file,
    ):
        header.write_to(gzip_file)
        for native_slice in native:
            gzip_file.write(native_slice.tobytes())
