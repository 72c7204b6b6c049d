"""Seeded mutation fuzzing of the parsers. Each input must give a result or a `CovidappError`, within the caps.

Usage: python -m tests.support.fuzzing [--seed SEED] [--count COUNT] [TARGET...]

A failure prints its target and seed, which reproduce it with `--count 1`. The caps need Linux.
"""

import argparse
import gzip
import io
import re
import resource
import signal
import struct
import sys
import tarfile
import tempfile
import traceback
import zipfile
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pydicom
import SimpleITK as sitk
from PIL import Image

import covidapp
from covidapp.errors import CovidappError
from covidapp.readers.label_table import read_label_table
from covidapp.readers.pairing import match_names, normalize_path, parse_mask_path
from tests.support.phantoms import (
    compress_jpeg_lossless,
    create_chest_phantom,
    create_ct_datasets,
    create_enhanced_dataset,
)

# For each input: the CPU time, and the growth of the address space.
MAX_CPU_SECONDS, MAX_MEMORY_BYTES = 5, 2**31
HU = create_chest_phantom(5, 32, 32)
BOUNDARY_INTEGERS = (0, 1, 2, 8, 17, 127, 128, 255, 256, 2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1)
BOUNDARY_NUMBERS = ("0", "-1", "1", "0.5", "1e-300", "9e11", "1e300", "nan", "inf", "", "99999999999", "1\\2", "x")
NAME_PARTS = (
    "/", "/", "/", "\\", "..", ".", " ", "_", "-", ":", "p1", "p2", "01", "ct", "mask", "seg", "lung", "lesions",
    ".png", ".nii.gz", ".hdr", ".img", ".mat", "DICOMDIR", "._", "é", "e\u0301", "²",
    "肺" * 90, "x" * 250, "9" * 5000, "d/" * 40,
)  # fmt: skip
DICOM_KEYWORDS = (
    "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "SamplesPerPixel",
    "NumberOfFrames", "RescaleSlope", "RescaleIntercept", "PixelSpacing", "ImagePositionPatient", "SliceLocation",
    "ImageOrientationPatient", "SpacingBetweenSlices", "InstanceNumber", "SeriesNumber", "AcquisitionNumber",
    "AcquisitionTime", "WindowWidth", "WindowCenter", "Modality", "SeriesInstanceUID", "StudyInstanceUID",
)  # fmt: skip


class CpuTimeout(BaseException):
    """Not an `Exception`, so that the code under test cannot convert it to a rejection."""


def mutate_bytes(content, random):
    """Apply a few edits, mostly near the two ends, where formats have their headers and indices."""
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 4])):
        offset = random.choice([random.randrange(1024), -1 - random.randrange(256), random.randrange(2**20)])
        offset %= len(content) or 1
        numbers = list(re.finditer(rb"\d+", content[:1024]))
        match random.randrange(6):
            case 0:
                del content[offset : offset + random.choice([1, 16, len(content)])]
            case 1:
                content[offset:offset] = random.randbytes(random.randint(1, 8))
            case 2 if numbers:
                number = random.choice(numbers)
                content[number.start() : number.end()] = random.choice(BOUNDARY_NUMBERS).encode()
            case 3:
                content[offset : offset + 1] = random.randbytes(1)
            case _:
                width = random.choice([2, 4])
                content[offset : offset + width] = struct.pack("<I", random.choice(BOUNDARY_INTEGERS))[:width]
    return bytes(content)


def generate_name(random):
    return "".join(random.choices(NAME_PARTS, k=random.randint(1, 6)))


def encode_dicom(dataset):
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, enforce_file_format=True)
    return buffer.getvalue()


def create_datasets():
    """Create a study with constant UIDs, so that a seed always gives the same bytes."""
    datasets = create_ct_datasets(HU, study_uid="1.2.3.4")
    for index, dataset in enumerate(datasets):
        dataset.SeriesInstanceUID, dataset.FrameOfReferenceUID = "1.2.3.5", "1.2.3.6"
        dataset.SOPInstanceUID = f"1.2.3.7.{index}"
    return datasets


@cache
def create_dicom_files():
    return [encode_dicom(dataset) for dataset in create_datasets()]


@cache
def create_image_files():
    """Return the content of a valid file of each format, by file name."""
    files = {"enhanced.dcm": encode_dicom(create_enhanced_dataset(create_datasets()))}
    files["lossless.dcm"] = encode_dicom(compress_jpeg_lossless(create_datasets()[0]))
    with tempfile.TemporaryDirectory() as name:
        for suffix in ("nii", "nrrd", "mha"):
            sitk.WriteImage(sitk.GetImageFromArray(HU), Path(name, f"a.{suffix}"))
        for suffix in ("png", "jpg", "tif", "bmp", "webp"):
            Image.fromarray((HU[0] // 8 + 130).astype(np.uint8)).save(Path(name, f"a.{suffix}"))
        return files | {path.name: path.read_bytes() for path in sorted(Path(name).iterdir())}


def read_all_cases(path):
    """Read every case, and then raise the first rejection."""
    rejections = []
    for case in covidapp.find_cases(path):
        # Discovery converts every exception to a problem, but one that no reader anticipates is still a failure.
        assert not re.search(r"\(\w*(Error|error|Exception)\)|not enough memory", case.problem), case.problem
        try:
            assert case.read().pixels.ndim == 3
        except CovidappError as error:
            rejections.append(error)
    if rejections:
        raise rejections[0]


def fuzz_formats(random, directory):
    name, content = random.choice(list(create_image_files().items()))
    content = mutate_bytes(content, random)
    is_gzipped = name.endswith(".nii") and random.random() < 0.5
    (directory / name).write_bytes(gzip.compress(content, 1, mtime=0) if is_gzipped else content)
    read_all_cases(directory)


def fuzz_dicom_bytes(random, directory):
    files = create_dicom_files()[: random.choice([1, 2, 5])]
    mutated_index = random.randrange(len(files))
    for index, content in enumerate(files):
        (directory / f"{index}.dcm").write_bytes(mutate_bytes(content, random) if index == mutated_index else content)
    read_all_cases(directory)


def fuzz_dicom_attributes(random, directory):
    datasets = [pydicom.dcmread(io.BytesIO(content)) for content in create_dicom_files()[: random.choice([1, 2, 5])]]
    for tag in map(pydicom.tag.Tag, random.sample(DICOM_KEYWORDS, random.randint(1, 3))):
        vr, multiplicity = pydicom.datadict.dictionary_VR(tag), pydicom.datadict.dictionary_VM(tag)
        value = "\\".join(random.choices(BOUNDARY_NUMBERS[: random.choice([4, 7, None])], k=int(multiplicity[0])))
        encoded = value.encode() + b" " * (len(value) % 2)
        encoded = struct.pack("<H", random.choice(BOUNDARY_INTEGERS) % 2**16) if vr == "US" else encoded
        for dataset in random.sample(datasets, random.choice([1, len(datasets)])):
            dataset[tag] = pydicom.dataelem.RawDataElement(tag, vr, len(encoded), encoded, 0, False, True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / f"{index}.dcm")
    read_all_cases(directory)


def fuzz_archives(random, directory):
    names, content = [generate_name(random) for _ in range(4)], create_image_files()["a.png"]
    buffer, is_zip, is_damaged = io.BytesIO(), random.random() < 0.5, random.random() < 0.6
    if is_zip:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in dict.fromkeys(["valid.png", *names]):
                archive.writestr(zipfile.ZipInfo(name), content, random.choice([0, 8, 12, 14]))
    else:
        with tarfile.open(None, "w", buffer, format=random.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])) as archive:
            for name in ["valid.png", *names]:
                member = tarfile.TarInfo(name)
                member.type = random.choice([b"0", b"0", b"1", b"2", b"5", b"6"]) if name in names else b"0"
                member.size, member.linkname = len(content) * member.isfile(), random.choice(["valid.png", *names])
                archive.addfile(member, io.BytesIO(content))
    encoded = buffer.getvalue() if is_zip or random.random() < 0.5 else gzip.compress(buffer.getvalue(), 1, mtime=0)
    (directory / "a").write_bytes(mutate_bytes(encoded, random) if is_damaged else encoded)
    if not is_damaged:
        problems = {case.input: case.problem for case in covidapp.find_cases(directory / "a")}
        assert problems.get(directory / "a/valid.png") == "", set(problems.values())
    read_all_cases(directory / "a")


def fuzz_tables(random, directory):
    text = 'Labels\nfile,class,patient\np1.png,covid,1\n"p,2.png",normal,2\n\né.png,pneumonia,3\n'
    content = text.replace(",", random.choice(",;\t|")).encode(random.choice(["utf-8", "utf-16", "cp1252"]))
    (directory / "a.csv").write_bytes(mutate_bytes(content, random))
    assert all(row.name for row in read_label_table(directory / "a.csv"))


def fuzz_pairing(random, directory):
    cases = [normalize_path(generate_name(random)) for _ in range(random.randint(1, 5))]
    paths = [directory / f"{generate_name(random)}.png".lstrip("/") for _ in range(random.randint(1, 5))]
    paired, ambiguous = match_names(cases, [parse_mask_path(path, directory).name for path in paths])
    assert len(set(paired.values())) == len(paired)
    assert ambiguous.isdisjoint(paired)


TARGETS = {
    "formats": fuzz_formats,
    "dicom-bytes": fuzz_dicom_bytes,
    "dicom-attributes": fuzz_dicom_attributes,
    "archives": fuzz_archives,
    "tables": fuzz_tables,
    "pairing": fuzz_pairing,
}


def run_input(target, seed):
    """Return "accepted", "rejected" or "failed"."""
    address_space_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes + MAX_MEMORY_BYTES, hard_limit))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        with tempfile.TemporaryDirectory() as name:
            TARGETS[target](Random(f"{target} {seed}"), Path(name))
    except CovidappError:
        return "rejected"
    except (Exception, CpuTimeout):
        print(f"{target} fails with seed {seed}:\n{traceback.format_exc(-3)[-1500:]}")
        return "failed"
    return "accepted"


def raise_timeout(*_):
    raise CpuTimeout


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="*", default=list(TARGETS), metavar="TARGET")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="inputs for each target")
    arguments = parser.parse_args()
    signal.signal(signal.SIGPROF, raise_timeout)
    failure_count = 0
    for target in arguments.targets:
        outcomes = Counter(run_input(target, arguments.seed + index) for index in range(arguments.count))
        print(f"{target}: {dict(outcomes)}")
        failure_count += outcomes["failed"]
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
