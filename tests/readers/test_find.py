"""Every file belongs to a case, or is reported as skipped."""

import io
import os
import tarfile

import numpy as np
import pytest
from PIL import Image

import covidapp
from covidapp.readers.mask import read_label_volume
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets

HU = create_chest_phantom()


def get_status(case):
    if case.passed_over:
        return "skipped"
    return "rejected" if case.problem else "accepted"


def list_statuses(directory):
    cases = covidapp.find_cases(directory, passed_over=True)
    return {case.input.relative_to(directory).as_posix(): get_status(case) for case in cases}


def test_find_cases_reports_every_file(tmp_path):
    save_datasets(create_ct_datasets(HU), tmp_path / "study")
    save_datasets(create_ct_datasets(HU), tmp_path / ".625 mm")
    for name, side in (("study/xray.png", 300), ("study/icon.png", 300), ("study/small.jpg", 64), ("._xray.png", 300)):
        Image.new("L", (side, side)).save(tmp_path / name)
    for name in ("notes.txt", "study/bad.nii.gz", "scans.7z", "lone.raw", ".DS_Store"):
        (tmp_path / name).write_text("something")
    (tmp_path / "dangling.nii").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    assert list_statuses(tmp_path) == {
        **dict.fromkeys(["study", ".625 mm", "study/xray.png"], "accepted"),
        **dict.fromkeys(["study/bad.nii.gz", "scans.7z", "lone.raw", "dangling.nii", "loop", "pipe.png"], "rejected"),
        **dict.fromkeys(["study/icon.png", "study/small.jpg", "._xray.png", "notes.txt", ".DS_Store", "up"], "skipped"),
    }


def test_find_cases_rejects_directory_without_scans(tmp_path):
    (tmp_path / "notes.txt").write_text("something")
    assert list_statuses(tmp_path) == {".": "rejected", "notes.txt": "skipped"}


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
def test_read_extracts_tar(tmp_path, suffix):
    with tarfile.open(tmp_path / f"a.tar{suffix}", f"w:{suffix[1:]}") as archive:
        archive.add(save_datasets(create_ct_datasets(HU), tmp_path / "study"), "study")
    np.testing.assert_array_equal(covidapp.read(tmp_path / f"a.tar{suffix}").pixels, HU)


@pytest.mark.parametrize("truncated_length", [512 * 40, 512 * 40 + 100, 512 * 14])
def test_read_rejects_truncated_tar(tmp_path, truncated_length):
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(save_datasets(create_ct_datasets(HU), tmp_path / "study"), "study")
    with tarfile.open(tmp_path / "a.tar") as archive:
        header_offset = archive.getmembers()[4].offset
    for length in (truncated_length, header_offset):
        (tmp_path / "truncated.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:length])
        with pytest.raises(covidapp.ScanError, match="truncated"):
            covidapp.read(tmp_path / "truncated.tar")


def test_tar_extraction_prevents_symlinks_and_path_traversal(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tar")
        archive.addfile(link)
        for name in ("../../up.png", f"{tmp_path}/absolute.png"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    cases = list(covidapp.find_cases(tmp_path / "a.tar"))
    assert [case.problem for case in cases] == ["The file is empty."] * 3
    assert [file.name for file in tmp_path.iterdir()] == ["a.tar"]


def test_read_label_volume_reads_tiff_pages_as_slices(tmp_path):
    first, *rest = (Image.fromarray((hu_slice > 0).astype(np.uint8)) for hu_slice in HU)
    first.save(tmp_path / "mask.tif", save_all=True, append_images=rest)
    np.testing.assert_array_equal(read_label_volume(tmp_path / "mask.tif").canonical > 0, HU > 0)
