"""Discovery of the cases in a file, archive or directory. Every file belongs to a case or is reported as skipped."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from natsort import natsorted, ns

from covidapp.core.case_directory import is_case_directory
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.scan import Scan
from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.readers.archive import extract_archive
from covidapp.readers.case import Case, translate_file_errors
from covidapp.readers.detached import find_companion_file, find_data_file
from covidapp.readers.raster import read_longest_side
from covidapp.readers.sniff import UNSUPPORTED_SUFFIXES, VOLUME_FORMATS, FileFormat, detect_format, has_scan_suffix
from covidapp.readers.walk import DirectoryListing, walk_directory

SUPPORTED_FORMATS = "DICOM, NIfTI, Analyze, NRRD, MHA, PNG, JPEG, TIFF, BMP, WebP, or a zip or tar of those"
_UNREADABLE_MESSAGES = {
    FileFormat.EMPTY: "The file is empty.",
    FileFormat.UNKNOWN: f"The file is damaged, encrypted or of a kind that is not read. Use {SUPPORTED_FORMATS}.",
}
_SLICE_SUFFIXES = ("", ".dcm", ".dicom", ".ima")
MAX_ICON_SIDE, MAX_PREVIEW_SIDE = 128, 512
_VIEWER = re.compile(r"ihe_pdi|viewer|html|jpe?g", re.IGNORECASE)
_PREVIEW = re.compile(r"preview|thumb|(?<![a-z])(icon|logo)", re.IGNORECASE)


def read(path: str | os.PathLike[str], *, stack: bool = False, series: int | None = None) -> Scan:
    """Decode one case. It is not checked to be a chest scan; `analyze` does that.

    Parameters
    ----------
    path
        A file, archive or directory that holds one case.
    stack
        Read the raster images of a directory as the slices of one volume, in natural sort order.
    series
        The number of the DICOM series to read. The default is the one that shows the lungs best.

    Returns
    -------
    The pixels, with their geometry and units.

    Raises
    ------
    ScanError
        If the input cannot be read, or holds several cases.
    """
    if is_case_directory(Path(path)):
        raise ScanError("This directory has the results of an analysis. Give the scan itself.")
    cases = list(find_cases(Path(path), stack=stack))
    if len(cases) > 1:
        raise ScanError(
            f"The input holds {len(cases)} cases. Give one of them, go through them with covidapp.find_cases, "
            "or set stack if they are the slices of one study."
        )
    return cases[0].read(series)


def find_cases(path: str | os.PathLike[str], *, stack: bool = False, passed_over: bool = False) -> Iterator[Case]:
    """Find the cases in an input, without decoding them.

    Parameters
    ----------
    path
        A file, archive or directory.
    stack
        Treat the raster images of each directory as the slices of one volume.
    passed_over
        Also yield the skipped files, such as text files or a DICOM disc's icons. They have `passed_over` set, and the
        reason in `problem`.

    Returns
    -------
    The cases in natural sort order. An input without any scan gives one case, whose `problem` explains that.
    """
    cases = expand_archives(list_cases(Path(path), stack=stack), stack=stack)
    return (case for case in cases if passed_over or not case.passed_over)


def expand_archives(cases: Iterable[Case], *, stack: bool) -> Iterator[Case]:
    """Replace each archive with its cases. Extraction is lazy, so that a cohort of archives does not fill the disk."""
    for case in cases:
        yield from _list_archive_cases(case, stack) if case.format is FileFormat.ARCHIVE else [case]


def list_cases(path: Path, *, stack: bool, excluded_directory: Path | None = None) -> list[Case]:
    """List the cases and skipped files under `path`, except `excluded_directory`. An archive counts as one case.

    It raises no exception: an input that cannot be listed gives one case, whose `problem` has the reason.
    """
    try:
        with translate_unexpected_errors(), translate_file_errors():
            return _discover_cases(path, stack, excluded_directory)
    except ScanError as error:
        return [Case(path, problem=str(error))]


def _discover_cases(path: Path, stack: bool, excluded_directory: Path | None) -> list[Case]:
    is_directory = os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises if a parent is not readable.
    listing = (
        walk_directory(path, excluded_directory) if is_directory else DirectoryListing([_resolve_header_file(path)])
    )
    files_by_format = _group_by_format(listing)
    cases = (
        _build_dicom_cases(files_by_format.pop(FileFormat.DICOM), listing)
        if FileFormat.DICOM in files_by_format
        else []
    )
    raster_files = files_by_format.pop(FileFormat.RASTER_IMAGE, [])
    other_cases = [
        _build_volume_case(file, file_format) for file_format in VOLUME_FORMATS for file in files_by_format[file_format]
    ]
    other_cases += [Case(file, (file,), FileFormat.ARCHIVE) for file in files_by_format[FileFormat.ARCHIVE]]
    # A detached data file has no signature, so it may have been classified as unreadable or skipped.
    data_files = {file for case in other_cases for file in case.files[1:]}
    for file_format, error_message in _UNREADABLE_MESSAGES.items():
        for file in files_by_format[file_format]:
            if not is_directory or _is_scan_candidate(file, file_format):
                listing.unreadable[file] = error_message
            else:
                listing.skipped[file] = "No scan."
    preview_files = _find_preview_images(raster_files, cases, listing.files)
    listing.skipped |= dict.fromkeys(preview_files, "A preview or an icon of a study.")
    cases += _build_raster_cases([file for file in raster_files if file not in preview_files], stack)
    unreadable = {file: error_message for file, error_message in listing.unreadable.items() if file not in data_files}
    cases = _disambiguate_names(_report_excluded_files(cases, unreadable, preview_files)) + other_cases
    if all(case.passed_over for case in cases):
        no_image_message = (
            f"There is no image in this {'directory' if is_directory else 'DICOM file'}. Use {SUPPORTED_FORMATS}."
        )
        cases.append(Case(path, problem=no_image_message))
    for file, reason in listing.skipped.items():
        if is_directory and file not in data_files:
            cases.append(Case(file, problem=reason, passed_over=True))
    return natsorted(cases, key=lambda case: case.input, alg=ns.PATH | ns.IGNORECASE)


def _list_archive_cases(archive: Case, stack: bool) -> list[Case]:
    try:
        with translate_unexpected_errors(), translate_file_errors():
            directory = extract_archive(archive.input)
    except ScanError as error:
        return [replace(archive, problem=str(error))]
    extracted_cases, cases = list_cases(directory.path, stack=stack), []
    has_single_case = sum(not case.passed_over for case in extracted_cases) == 1
    for case in extracted_cases:
        is_entire_archive = has_single_case and not case.passed_over and not case.input.is_file()
        name = archive.input if is_entire_archive else archive.input / directory.get_original_path(case.input)
        is_nested = case.format is FileFormat.ARCHIVE
        error_message = (
            "This is an archive inside an archive. Unpack the outer one first." if is_nested else case.problem
        )
        if case.format is FileFormat.RASTER_IMAGE:
            # The order of a stack's slices comes from their names, which an alias does not preserve.
            files = natsorted(case.files, key=lambda file: str(directory.get_original_path(file)), alg=ns.IGNORECASE)
            case = replace(case, files=tuple(files))
        cases.append(
            replace(case, input=name, problem=error_message, temporary_directory=directory.temporary_directory)
        )
    return cases


def _resolve_header_file(file: Path) -> Path:
    """Return the .hdr of an Analyze or NIfTI pair if `file` is its .img, and otherwise `file`."""
    return (find_companion_file(file, ".hdr") if file.name.lower().endswith((".img", ".img.gz")) else None) or file


def _group_by_format(listing: DirectoryListing) -> dict[FileFormat, list[Path]]:
    """Group the files of `listing` by format. Those that cannot be opened are added to `listing.unreadable`."""
    files_by_format = defaultdict(list)
    for file in listing.files:
        try:
            with translate_unexpected_errors(), translate_file_errors():
                # Raw voxel data can match any signature by coincidence.
                is_data_file = file.name.lower().endswith((".raw", ".zraw")) or _resolve_header_file(file) != file
                files_by_format[FileFormat.UNKNOWN if is_data_file else detect_format(file)].append(file)
        except ScanError as error:
            listing.unreadable[file] = str(error)
    return files_by_format


def _is_scan_candidate(file: Path, file_format: FileFormat) -> bool:
    """Whether an unrecognised file is named like a scan, and so is rejected instead of skipped."""
    if file.suffix.lower() == ".mat" and find_companion_file(file, ".hdr"):
        # SPM stores the orientation of an Analyze pair in a .mat sidecar.
        return False
    has_known_suffix = has_scan_suffix(file) or file.name.lower().endswith(UNSUPPORTED_SUFFIXES)
    return has_known_suffix or (file_format is FileFormat.EMPTY and not file.suffix and not file.name.startswith("."))


def _build_volume_case(file: Path, file_format: FileFormat) -> Case:
    data_file = None
    # `Case.read` raises the same error later.
    with suppress(ScanError), translate_unexpected_errors():
        data_file = find_data_file(file, file_format)
    return Case(file, (file, data_file) if data_file else (file,), file_format)


def _build_dicom_cases(files: Sequence[Path], listing: DirectoryListing) -> list[Case]:
    """Group DICOM files into a case for each study. The remaining files are recorded in `listing`."""
    from covidapp.readers.dicom.attributes import ValueCache  # Slow to import.
    from covidapp.readers.dicom.header import read_header
    from covidapp.readers.dicom.oversize import find_oversize_series
    from covidapp.readers.dicom.study import find_studies, group_by_patient

    cases = [
        Case(paths[0].parent, paths, problem=error_message) for paths, error_message in find_oversize_series(files)
    ]
    rejected_files, headers = {file for case in cases for file in case.files}, []
    value_cache: ValueCache = {}
    for file in (file for file in files if file not in rejected_files):
        try:
            if header := read_header(file, value_cache):
                headers.append(header)
            else:
                listing.skipped[file] = "A DICOM file that is not a scan, such as a report or a DICOMDIR."
        except ScanError as error:
            listing.unreadable[file] = str(error)
    for patient_headers in group_by_patient(headers):
        try:
            with translate_unexpected_errors():
                studies = find_studies(patient_headers)
        except ScanError as error:
            paths = tuple(header.path for header in patient_headers)
            cases.append(Case(Path(os.path.commonpath(paths)), paths, problem=str(error)))
            continue
        for study in studies:
            paths = tuple(header.path for series in study for header in series.headers)
            cases.append(Case(Path(os.path.commonpath(paths)), paths, FileFormat.DICOM, tuple(study)))
    used_files = {file for case in cases for file in case.files}
    for header in headers:
        if header.path not in used_files:
            listing.skipped[header.path] = "A localiser, a dose report or a screen capture of a CT study."
    return cases


def _index_study_directories(cases: Sequence[Case]) -> dict[Path, Case]:
    """Map the root directory of each multi-file study to its case."""
    return {case.input: case for case in cases if len(case.files) > 1}


def _find_enclosing_study(file: Path, study_directories: dict[Path, Case]) -> Case | None:
    return next((study_directories[directory] for directory in file.parents if directory in study_directories), None)


def _find_preview_images(raster_files: Sequence[Path], studies: Sequence[Case], files: Sequence[Path]) -> set[Path]:
    """Find the previews and icons that a DICOM disc or export includes. Any other raster image is a case."""
    disc_roots = {file.parent for file in files if file.name.upper() == "DICOMDIR"} if studies else set()
    roots, preview_files = disc_roots | _index_study_directories(studies).keys(), set()
    for file in raster_files:
        root = next((directory for directory in file.parents if directory in roots), None)
        if root is None:
            continue
        name, is_on_disc = str(file.relative_to(root)), not disc_roots.isdisjoint(file.parent.parents)
        has_preview_name = _PREVIEW.search(name) or (is_on_disc and _VIEWER.search(str(file.relative_to(root).parent)))
        if has_preview_name or _is_small(file, MAX_PREVIEW_SIDE if is_on_disc else MAX_ICON_SIDE):
            preview_files.add(file)
    return preview_files


def _is_small(file: Path, max_side: int) -> bool:
    try:
        with translate_unexpected_errors():
            return read_longest_side(file) <= max_side
    except ScanError:
        return False


def _build_raster_cases(raster_files: Sequence[Path], stack: bool) -> list[Case]:
    groups = defaultdict(list)
    for file in raster_files:
        groups[file.parent if stack else file].append(file)
    return [
        Case(name if len(files) > 1 else files[0], tuple(files), FileFormat.RASTER_IMAGE)
        for name, files in groups.items()
    ]


def _report_excluded_files(cases: list[Case], unreadable: dict[Path, str], preview_files: set[Path]) -> list[Case]:
    """Flag the studies that have unreadable slices or skipped previews, and add a case for each unreadable file.

    An unreadable file with the directory and suffix of a study's slices counts as a missing slice, and is skipped. Any
    other is a rejected case.
    """
    study_directories = _index_study_directories(cases)
    slice_patterns = {
        case: {(file.parent, _normalize_suffix(file)) for file in case.files} for case in study_directories.values()
    }
    missing_counts: Counter[Case] = Counter()
    reported_cases = []
    for file, error_message in unreadable.items():
        study = _find_enclosing_study(file, study_directories)
        is_slice = study is not None and (file.parent, _normalize_suffix(file)) in slice_patterns[study]
        if study and is_slice:
            missing_counts[study] += 1
        reported_cases.append(Case(file, problem=error_message, passed_over=is_slice))
    preview_counts = Counter(_find_enclosing_study(file, study_directories) for file in preview_files)
    for case in cases:
        flags = []
        if count := preview_counts[case]:
            message = f"Previews and icons in the study's directories were skipped ({count})."
            flags.append(Flag(FlagCode.PICTURES_PASSED_OVER, message))
        if count := missing_counts[case]:
            message = f"{count} of the files among the slices could not be read and were left out."
            flags.append(Flag(FlagCode.UNREADABLE_SLICES, message))
        reported_cases.append(replace(case, flags=tuple(flags)))
    return reported_cases


def _disambiguate_names(cases: list[Case]) -> list[Case]:
    """Name studies that share a directory by their first file instead."""
    name_counts = Counter(case.input for case in cases)
    return [
        replace(case, input=natsorted(case.files, key=str)[0]) if name_counts[case.input] > 1 and case.files else case
        for case in cases
    ]


def _normalize_suffix(file: Path) -> str:
    """Return the lower-case suffix, or "" for those of DICOM slices, including the last component of a UID."""
    suffix = file.suffix.lower()
    return "" if suffix in _SLICE_SUFFIXES or suffix[1:].isdecimal() else suffix
