import gzip
import struct
import zipfile
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import covidapp
from covidapp import ScanError
from covidapp.export.masks import write_mask
from covidapp.readers import limits
from covidapp.readers.mask import read_label_volume
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets

HU = create_chest_phantom(36, 40, 44)
GRAYSCALE = np.clip((HU + 1000) / 4.2, 0, 255).astype(np.uint8)
ORIENTATIONS = ["".join(code) for axes in permutations(["LR", "PA", "SI"]) for code in product(*axes)]


def create_itk_volume(values=HU):
    image = sitk.GetImageFromArray(values[::-1])
    image.SetSpacing((0.6, 0.8, 2.5))
    image.SetOrigin((-10, 20, 30))
    return image


@given(st.sampled_from(ORIENTATIONS), st.sampled_from([".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".nhdr"]))
def test_any_axis_order_is_reoriented_and_mask_round_trips(tmp_path_factory, orientation, suffix):
    directory, native = tmp_path_factory.mktemp("volume"), sitk.DICOMOrient(create_itk_volume(), orientation)
    sitk.WriteImage(native, directory / f"scan{suffix}")
    scan = covidapp.read(directory)
    np.testing.assert_array_equal(scan.pixels, HU)
    assert (scan.slice_mm[0], *scan.pixel_mm) == pytest.approx((2.5, 0.8, 0.6))
    write_mask((scan.pixels > 0).astype(np.uint8), scan, {}, directory / "mask")
    mask = sitk.ReadImage(directory / "mask.nii.gz")
    assert mask.IsSameImageGeometryAs(native, 1e-4, 1e-4)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(native) > 0)
    np.testing.assert_array_equal(read_label_volume(directory / "mask.nii.gz").canonical > 0, HU > 0)


@pytest.mark.parametrize(
    "native", [HU.astype(np.float64), (HU + 1024).astype(np.uint16), (HU.astype(int) + 32768).astype(np.uint16)]
)
def test_read_recovers_hu_from_float_and_offset_volumes(tmp_path, native):
    sitk.WriteImage(create_itk_volume(native), tmp_path / "scan.nii")
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU)


def test_read_treats_windowed_volume_as_grayscale(tmp_path):
    sitk.WriteImage(create_itk_volume(GRAYSCALE.astype(np.float32)), tmp_path / "scan.nii")
    scan = covidapp.read(tmp_path)
    assert scan.units == "grey"
    np.testing.assert_array_equal(scan.get_windowed_slice(0), GRAYSCALE[0])


def test_read_accepts_only_singleton_fourth_axis_and_ignores_suffix(tmp_path):
    sitk.WriteImage(sitk.JoinSeries([create_itk_volume()]), tmp_path / "scan.nrrd")
    np.testing.assert_array_equal(covidapp.read((tmp_path / "scan.nrrd").rename(tmp_path / "scan.PNG")).pixels, HU)
    sitk.WriteImage(sitk.JoinSeries([create_itk_volume()] * 2), tmp_path / "two.nii")
    with pytest.raises(ScanError, match="several volumes"):
        covidapp.read(tmp_path / "two.nii")


def test_read_accepts_slightly_skewed_nifti(tmp_path):
    sitk.WriteImage(create_itk_volume(), tmp_path / "scan.nii")
    content = bytearray((tmp_path / "scan.nii").read_bytes())
    struct.pack_into("<h", content, 252, 0)
    struct.pack_into("<f", content, 288, 0.02)
    (tmp_path / "scan.nii").write_bytes(content)
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".png", ".jpg", ".tif", ".zip"])
def test_read_rejects_truncated_file(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    if suffix in (".png", ".jpg", ".tif"):
        Image.fromarray(GRAYSCALE[0]).save(path)
    elif suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a", GRAYSCALE.tobytes())
    else:
        sitk.WriteImage(create_itk_volume(), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ScanError, match="truncated"):
        covidapp.read(path)


def test_read_rejects_data_file_outside_header_directory(tmp_path):
    (tmp_path / "upload").mkdir()
    sitk.WriteImage(create_itk_volume(), tmp_path / "scan.mhd")
    header = (tmp_path / "scan.mhd").read_text()
    for name in ("../scan.raw", str(tmp_path / "scan.raw")):
        (tmp_path / "upload/scan.mhd").write_text(header.replace("scan.raw", name))
        with pytest.raises(ScanError, match="beside it"):
            covidapp.read(tmp_path / "upload")


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "png"), ("LA", "png"), ("RGBA", "png"), ("RGB", "bmp"), ("L", "tif"), ("RGB", "webp")],
)
def test_read_converts_raster_modes_to_grayscale(tmp_path, mode, suffix):
    Image.fromarray(GRAYSCALE[0]).convert(mode).save(tmp_path / f"a.{suffix}", lossless=True)
    np.testing.assert_array_equal(
        covidapp.read((tmp_path / f"a.{suffix}").rename(tmp_path / "a")).pixels[0], GRAYSCALE[0]
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_applies_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAYSCALE[0])).save(tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels[0], GRAYSCALE[0])


def test_read_stacks_directory_or_zip_in_natural_order(tmp_path):
    (tmp_path / "slices").mkdir()
    with zipfile.ZipFile(tmp_path / "slices.zip", "w") as archive:
        for index, image in enumerate(GRAYSCALE[:12]):
            Image.fromarray(image).save(tmp_path / f"slices/{'sS'[index % 2]}{index}.png")
            archive.write(tmp_path / f"slices/{'sS'[index % 2]}{index}.png", f"s{index}.png")
        archive.writestr("__MACOSX/._s1.png", "junk")
    for path in (tmp_path / "slices", tmp_path / "slices.zip"):
        np.testing.assert_array_equal(covidapp.read(path, stack=True).pixels, GRAYSCALE[:12])
        with pytest.raises(ScanError, match="holds 12 cases"):
            covidapp.read(path)


def test_zip_extraction_prevents_path_traversal_and_is_deleted_with_scan(tmp_path, monkeypatch):
    run_directory = tmp_path / "a/b"
    run_directory.mkdir(parents=True)
    monkeypatch.setattr("covidapp.core.temporary._run_directory", run_directory)
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as archive:
        for file in save_datasets(create_ct_datasets(HU[:3]), tmp_path / "study").iterdir():
            archive.writestr(f"../../{file.name}", file.read_bytes())
    scan = covidapp.read(tmp_path / "study.zip")
    assert scan.slice_count == 3
    del scan
    assert list((tmp_path / "a").rglob("*")) == [run_directory]


def test_read_rejects_encrypted_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "x")
        archive.filelist[0].flag_bits |= 1
    with pytest.raises(ScanError, match="encrypted"):
        covidapp.read(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"hello", "kind that is not read"),
        pytest.param(gzip.compress(b"hello"), "kind that is not read", id="gzip"),
        (None, "no such file"),
    ],
)
def test_read_error_gives_reason_without_file_name(tmp_path, content, message):
    if content is not None:
        (tmp_path / "CANARY.png").write_bytes(content)
    with pytest.raises(ScanError, match=message) as raised:
        covidapp.read(tmp_path / "CANARY.png")
    assert "CANARY" not in str(raised.value)


def test_read_rejects_blank_image(tmp_path):
    Image.new("L", (64, 64), 7).save(tmp_path / "a.png")
    with pytest.raises(ScanError, match="blank"):
        covidapp.read(tmp_path)


def test_read_checks_size_limits_from_headers(tmp_path, monkeypatch):
    header = (
        "ObjectType = Image\nNDims = 3\nDimSize = 2048 2048 900\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.mha").write_text(header)
    Image.new("1", (14_000, 14_000)).save(tmp_path / "a.png", compress_level=1)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "x" * 100)
    monkeypatch.setattr(limits, "MAX_ARCHIVE_BYTES", 99)
    for name in ("a.mha", "a.png", "a.zip"):
        with pytest.raises(ScanError, match="limit"):
            covidapp.read(tmp_path / name)


def test_check_size_accepts_large_realistic_scans():
    assert limits.check_size(2000, 512, 512) is None
    assert limits.check_size(1, 5000, 5000) is None


def test_real_raster_images_with_hu_offset_match_their_dicom(scans):
    dicom = covidapp.read(scans / "ct-slices/covid-patient1-date2.dcm").pixels
    for name in ("hu-plus-1024.tif", "hu-plus-32768.png"):
        np.testing.assert_array_equal(covidapp.read(scans / "ct-slices" / name).pixels.clip(-1024), dicom.clip(-1024))
    assert covidapp.read(scans / "xrays/12-bit-in-16.png").units == "grey"
