"""An input that exceeds a limit, or raises an exception, fails alone."""

import gzip
import io
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pydicom
import pytest
from PIL import Image

import covidapp
from covidapp.readers import limits
from covidapp.readers.dicom import header, study
from tests.support.phantoms import create_chest_phantom, create_ct_datasets, save_datasets

HU = create_chest_phantom()
GRAYSCALE = np.clip((HU + 1000) / 4.2, 0, 255).astype(np.uint8)


def encode_png(index=0):
    buffer = io.BytesIO()
    Image.fromarray(GRAYSCALE[index]).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture(params=["zip", "tar"])
def write_archive(request, tmp_path):
    def write_members(members):
        path = tmp_path / f"scans.{request.param}"
        with (zipfile.ZipFile if request.param == "zip" else tarfile.open)(path, "w") as archive:
            for name, content in members:
                if request.param == "zip":
                    archive.writestr(name, content)
                else:
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return path

    return write_members


def list_problems(path):
    return {case.input.relative_to(path).as_posix(): case.problem for case in covidapp.find_cases(path)}


def test_archive_member_past_depth_limit_fails_alone(write_archive):
    deepest = "d/" * limits.MAX_DIRECTORY_DEPTH
    names = ["a.png", f"{deepest}b.png", f"{deepest}d/c.png", "d/" * 1200 + "e.png"]
    assert list_problems(write_archive((name, encode_png()) for name in names)) == {
        "a.png": "",
        f"{deepest}b.png": "",
        f"{deepest}d": "The directory is nested deeper than the limit of 32 levels.",
    }


def test_directory_past_depth_limit_fails_alone(tmp_path):
    tmp_path.joinpath(*"d" * 40).mkdir(parents=True)
    (tmp_path / "a.png").write_bytes(encode_png())
    problems = list_problems(tmp_path)
    assert problems.pop("a.png") == ""
    assert problems == {"/".join("d" * 33): "The directory is nested deeper than the limit of 32 levels."}


@pytest.mark.parametrize(
    "name",
    ["x" * 300 + ".png", "肺" * 100 + ".png", "x" * 300 + "/b.png", ("x" * 250 + "/") * 30 + "b.png", "a.png/b.png"],
    ids=["long-file", "multibyte-file", "long-directory", "long-path", "file-as-directory"],
)
def test_archive_member_with_unusable_name_is_read_under_that_name(write_archive, name):
    archive = write_archive([("a.png", encode_png(0)), (name, encode_png(1))])
    pixels = {case.input: case.read().pixels[0] for case in covidapp.find_cases(archive)}
    np.testing.assert_equal(pixels, {archive / "a.png": GRAYSCALE[0], archive / name: GRAYSCALE[1]})


def test_stack_with_long_names_keeps_natural_order(write_archive):
    archive = write_archive((f"{'x' * 200}{index * 3}{'y' * 200}.png", encode_png(index)) for index in range(8))
    np.testing.assert_array_equal(covidapp.read(archive, stack=True).pixels, GRAYSCALE)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_archive_members_with_same_name_are_separate_cases(write_archive):
    archive = write_archive([("a.png", encode_png(0)), ("a.png", encode_png(1))])
    images = {case.read().pixels.tobytes() for case in covidapp.find_cases(archive, stack=True)}
    assert images == {GRAYSCALE[0].tobytes(), GRAYSCALE[1].tobytes()}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_last_zip_member_with_same_name_keeps_its_path(tmp_path):
    with zipfile.ZipFile(tmp_path / "scans.zip", "w") as archive:
        for index in range(2):
            archive.writestr("a.png", encode_png(index))
    cases = {case.input: case for case in covidapp.find_cases(tmp_path / "scans.zip")}
    np.testing.assert_array_equal(cases[tmp_path / "scans.zip/a.png"].read().pixels[0], GRAYSCALE[1])


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_member_is_read_with_each_compression(tmp_path, compression):
    with zipfile.ZipFile(tmp_path / "scans.zip", "w", compression) as archive:
        archive.writestr("a.png", encode_png())
    np.testing.assert_array_equal(covidapp.read(tmp_path / "scans.zip").pixels[0], GRAYSCALE[0])


@pytest.mark.slow
@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_member_with_false_size_is_rejected_in_bounded_memory(tmp_path, compression):
    true_bytes = 128 * 2**20
    with zipfile.ZipFile(tmp_path / "scans.zip", "w", compression) as archive:
        archive.writestr("a.png", bytes(true_bytes))
        archive.getinfo("a.png").file_size = 2**20
    tracemalloc.start()
    try:
        with pytest.raises(covidapp.ScanError, match="truncated or damaged"):
            covidapp.read(tmp_path / "scans.zip")
        assert tracemalloc.get_traced_memory()[1] < 0.75 * true_bytes
    finally:
        tracemalloc.stop()


def test_corrupt_bzip2_member_is_reported_as_damage(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "scans.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.png", encode_png())
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(20) + content[120:])
    with pytest.raises(covidapp.ScanError, match="truncated or damaged"):
        covidapp.read(path)


def test_archive_with_too_many_directories_is_rejected(write_archive, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARCHIVE_FILES", 5)
    with pytest.raises(covidapp.ScanError, match="limit of 5 files or directories"):
        covidapp.read(write_archive([("d/" * 6 + "a.png", encode_png())]))


def test_tar_hard_link_has_content_of_its_target(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png())
    (tmp_path / "b.png").hardlink_to(tmp_path / "a.png")
    with tarfile.open(tmp_path / "scans.tar", "w") as archive:
        for name in ("a.png", "b.png"):
            archive.add(tmp_path / name, name)
    pixels = [case.read().pixels[0] for case in covidapp.find_cases(tmp_path / "scans.tar")]
    np.testing.assert_array_equal(pixels, GRAYSCALE[[0, 0]])


def test_tar_with_oversize_extended_header_is_rejected(tmp_path):
    member = tarfile.TarInfo("x" * 2**21).tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "scans.tgz").write_bytes(gzip.compress(member + bytes(1024), 1))
    with pytest.raises(covidapp.ScanError, match="damaged"):
        covidapp.read(tmp_path / "scans.tgz")


def test_file_name_of_maximum_length_does_not_fail_directory(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png())
    (tmp_path / ("x" * 251 + ".mat")).write_text("something")
    assert list_problems(tmp_path)["a.png"] == ""


def test_dicom_frame_count_is_checked_before_frames_are_listed(tmp_path):
    (dataset,) = create_ct_datasets(HU[:1])
    dataset.NumberOfFrames = 2**31 - 1
    with pytest.raises(covidapp.ScanError, match="limit is 3,000"):
        covidapp.read(save_datasets([dataset], tmp_path))


def test_deflated_dicom_is_limited_by_inflated_size(tmp_path, monkeypatch):
    (dataset,) = create_ct_datasets(HU[:1])
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    save_datasets([dataset], tmp_path)
    monkeypatch.setattr(header, "MAX_INFLATED_BYTES", 2 * HU[0].nbytes)
    np.testing.assert_array_equal(covidapp.read(tmp_path).pixels, HU[:1])
    monkeypatch.setattr(header, "MAX_INFLATED_BYTES", HU[0].nbytes)
    with pytest.raises(covidapp.ScanError, match="inflates"):
        covidapp.read(tmp_path)


def raise_unexpected_error(*_):
    raise RecursionError("CANARY")


@pytest.mark.parametrize("function", ["walk_directory", "extract_archive", "detect_format"])
def test_unexpected_error_in_discovery_gives_rejected_case(tmp_path, monkeypatch, function):
    zipfile.ZipFile(tmp_path / "scans.zip", "w").close()
    monkeypatch.setattr(f"covidapp.readers.find.{function}", raise_unexpected_error)
    (case,) = covidapp.find_cases(tmp_path)
    assert "RecursionError" in case.problem
    assert "CANARY" not in case.problem


def test_unexpected_error_in_grouping_fails_only_that_patient(tmp_path, monkeypatch):
    for patient_id in "AB":
        datasets = create_ct_datasets(HU[:2])
        for dataset in datasets:
            dataset.PatientID = patient_id
        save_datasets(datasets, tmp_path / patient_id)
    find_studies = study.find_studies
    monkeypatch.setattr(
        study, "find_studies", lambda headers: (find_studies if "A" in headers[0].patient else int)(headers)
    )
    assert {name: bool(problem) for name, problem in list_problems(tmp_path).items()} == {"A": False, "B": True}
