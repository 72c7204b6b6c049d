"""Grouping of DICOM files into studies and series: by their identifiers, and by geometry where those are unreliable."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from covidapp.core.text import pluralize
from covidapp.readers.dicom.acquisitions import split_acquisitions
from covidapp.readers.dicom.header import RADIOGRAPH_MODALITIES, Frame, Header

# A smaller series without positions is treated as separate images, like the views of an X-ray examination.
MIN_STACK_SLICES = 5
MIN_AXIAL_COSINE = 0.7
# Rounding tolerances of the direction cosines, the pixel spacing and the in-plane origin.
COSINE_TOLERANCE, SPACING_RELATIVE_TOLERANCE, ORIGIN_TOLERANCE_MM = 0.02, 0.015, 1.5
# Minimum fraction of equal slice steps in a series that is grouped by geometry alone.
MIN_UNIFORM_STEP_FRACTION = 0.6


@dataclass(frozen=True)
class Series:
    """`number` is SeriesNumber, or the one-based index in the study if those are missing or not unique."""

    number: int
    headers: tuple[Header, ...]

    @property
    def slice_count(self) -> int:
        return sum(header.frame_count for header in self.headers)

    @property
    def description(self) -> str:
        return self.headers[0].description

    @property
    def is_axial(self) -> bool:
        first = self.headers[0]
        return abs(first.normal[2]) > MIN_AXIAL_COSINE and not first.is_localizer


def group_by_patient(headers: Sequence[Header]) -> list[list[Header]]:
    """Group `headers` by patient id and name, and then by demographics and study date."""
    return [
        group
        for patient_headers in _group_headers(headers, lambda header: header.patient)
        for group in _group_by_demographics(patient_headers)
    ]


def find_studies(patient_headers: list[Header]) -> list[list[Series]]:
    """Split a group of `group_by_patient` into studies, each a list of series. A standalone image is one study."""
    studies = []
    for study_headers in _group_by_study(patient_headers):
        for directory_headers in _split_duplicate_directories(study_headers):
            studies += _split_studies(directory_headers)
    return studies


def format_series_list(study: Iterable[Series]) -> str:
    return ", ".join(f"series {series.number} ({pluralize(series.slice_count, 'image')})" for series in study)


def _group_headers(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key(header)].append(header)
    return list(groups.values())


def _group_by_demographics(headers: list[Header]) -> list[list[Header]]:
    """Separate patients to whom an anonymiser gave the same name and id. An empty attribute matches any value."""
    merged_groups: list[list[Header]] = []
    # Each merged group is indexed under every tuple that is compatible with it, which avoids quadratic time.
    compatible_groups: dict[tuple[str, ...], list[list[Header]]] = defaultdict(list)
    for group in sorted(
        _group_headers(headers, lambda header: header.demographics), key=lambda group: group[0].demographics.count("")
    ):
        demographics = group[0].demographics
        if len(compatible := compatible_groups[demographics]) == 1:
            compatible[0].extend(group)
        else:
            merged_groups.append(group)
            for key in product(*({value, ""} for value in demographics)):
                compatible_groups[key].append(group)
    return merged_groups


def _group_by_study(headers: list[Header]) -> list[list[Header]]:
    """Group one patient's files by study. Some anonymisers give every file a unique study UID."""
    studies, ungrouped = [], []
    for group in _group_headers(headers, lambda header: header.study_uid or header.path.parent):
        if _is_one_slice(group):
            ungrouped += group
        else:
            studies.append(group)
    grouping_keys: list[Callable[[Header], Hashable]] = [lambda header: header.path.parent]
    if any(headers[0].patient):
        # An export that is organised by such UIDs puts each file in a separate directory.
        grouping_keys.append(lambda _: None)
    for key in grouping_keys:
        stacks = [study for group in _group_headers(ungrouped, key) for study in _group_by_geometry(group)]
        grouped_paths = {header.path for study in stacks for header in study}
        studies, ungrouped = studies + stacks, [header for header in ungrouped if header.path not in grouped_paths]
    return studies + _group_headers(ungrouped, lambda header: header.study_uid or header.path.parent)


def _group_by_geometry(ungrouped: list[Header]) -> list[list[Header]]:
    """Find the evenly spaced stacks. They form one study, unless two share a series number, as two patients' do."""
    stacks = []
    for series in _group_by_series(ungrouped):
        frames = [Frame(header, 0) for header in series]
        acquisitions = [
            [frame.header for frame in group] for group in split_acquisitions(frames) if _is_uniformly_spaced(group)
        ]
        numbered_positions = {
            (frame.header.order, round(frame.position_mm, 1)) for frame in frames if frame.header.order.instance
        }
        if len(numbered_positions) > len({order for order, _ in numbered_positions}):
            stacks += acquisitions
        elif acquisitions or _is_uniformly_spaced(frames):
            stacks.append(series)
    series_numbers = {stack[0].series_number for stack in stacks}
    return (
        stacks
        if len(series_numbers) < len(stacks) or not stacks
        else [[header for stack in stacks for header in stack]]
    )


def _is_one_slice(headers: list[Header]) -> bool:
    """Whether all `headers` are single frames at one position: a slice and any copies of it."""
    first = headers[0]
    has_position = first.frame_count == 1 and (bool(first.positions) or first.slice_location is not None)
    return has_position and len({(header.positions, header.slice_location) for header in headers}) == 1


def _is_uniformly_spaced(frames: list[Frame]) -> bool:
    """Whether most slice steps equal the previous one, which allows a change of spacing within the series."""
    steps = np.diff(np.unique([round(frame.position_mm, 2) for frame in frames]))
    if len(steps) + 1 < MIN_STACK_SLICES:
        return False
    return bool(np.isclose(steps[1:], steps[:-1], rtol=0.1).mean() >= MIN_UNIFORM_STEP_FRACTION)


def _split_duplicate_directories(headers: list[Header]) -> list[list[Header]]:
    """Split directories that share UIDs if they also repeat the same slices, because anonymisers reuse UIDs."""
    studies: list[list[Header]] = []
    seen_keys: set[Hashable] = set()
    for directory_headers in _group_headers(headers, lambda header: header.path.parent):
        slice_keys = {
            (header.series_number or header.series_uid, header.order.instance or header.positions)
            for header in directory_headers
        }
        if not studies or len(slice_keys & seen_keys) > len(slice_keys) / 2:
            studies.append([])
            seen_keys = set()
        studies[-1] += directory_headers
        seen_keys |= slice_keys
    return studies


def _split_studies(headers: list[Header]) -> list[list[Series]]:
    groups, studies = _group_by_series(headers), []
    cross_sectional = [group for group in groups if _is_cross_sectional(group)]
    standalone = [header for group in groups if not _is_cross_sectional(group) for header in group]
    if any(len(group) > 1 or group[0].frame_count > 1 for group in cross_sectional):
        studies.append(_number_series(cross_sectional))
        # In a CT study, a standalone image that is not a radiograph is a localiser or a dose report.
        standalone = [header for header in standalone if header.modality in RADIOGRAPH_MODALITIES]
    else:
        standalone += [group[0] for group in cross_sectional]
    return studies + [_number_series([[header]]) for header in standalone]


def _group_by_series(headers: list[Header]) -> list[list[Header]]:
    """Group by series UID and geometry. UIDs and numbers that are unique to each file are ignored."""
    by_uid = _group_headers(headers, lambda header: header.series_uid)
    singletons = [group for group in by_uid if len(group) == 1 or _is_one_slice(group)]
    # Radiographs legitimately have one series each. Slices have a position or distinct instance numbers.
    has_distinct_instances = len({group[0].order.instance for group in singletons}) == len(singletons)
    singletons = [group for group in singletons if has_distinct_instances or _is_one_slice(group)]
    per_file_uids = {group[0].series_uid for group in singletons} if len(singletons) >= MIN_STACK_SLICES else set()
    number_counts = Counter(group[0].series_number for group in singletons)
    has_shared_numbers = max(number_counts.values(), default=0) > 1

    def get_series_key(header: Header) -> Hashable:
        if header.frame_count > 1 and not header.positions:
            return header.path
        if header.series_uid and header.series_uid not in per_file_uids:
            return header.series_uid, header.series_number, header.is_localizer
        number = header.series_number if has_shared_numbers or not header.series_uid else None
        return number, header.description, header.image_type

    series: list[list[Header]] = []
    for group in _group_headers(headers, get_series_key):
        has_uid = bool(group[0].series_uid) and group[0].series_uid not in per_file_uids
        stacks: list[list[Header]] = []
        for header in group:
            matching_stack = next(
                (stack for stack in stacks if _have_same_geometry(stack[0], header, require_same_origin=not has_uid)),
                None,
            )
            if matching_stack is None:
                stacks.append([header])
            else:
                matching_stack.append(header)
        series += stacks
    return series


def _have_same_geometry(first: Header, second: Header, *, require_same_origin: bool) -> bool:
    """Whether two images can be slices of one stack."""

    def is_close(a: Sequence[float] | None, b: Sequence[float] | None, tolerance: float) -> bool:
        return a == b or (
            a is not None and b is not None and all(abs(x - y) <= tolerance for x, y in zip(a, b, strict=True))
        )

    if first.shape != second.shape or not is_close(first.orientation, second.orientation, COSINE_TOLERANCE):
        return False
    if not is_close(first.pixel_mm, second.pixel_mm, SPACING_RELATIVE_TOLERANCE * max(first.pixel_mm or [0])):
        return False
    if not require_same_origin or not first.positions or not second.positions:
        return True
    # Slices advance along their normal, or under a tilted gantry along the table.
    shift = np.subtract(second.positions[0], first.positions[0])
    lateral_shift = min(np.linalg.norm(np.cross(shift, direction)) for direction in (first.normal, (0, 0, 1)))
    return bool(lateral_shift <= ORIGIN_TOLERANCE_MM)


def _is_cross_sectional(series: list[Header]) -> bool:
    first = series[0]
    if (
        first.is_rescaled_to_hu
        or first.frame_count > 1
        or len({(header.positions, header.slice_location) for header in series}) > 1
    ):
        return True
    return first.modality not in RADIOGRAPH_MODALITIES and (bool(first.positions) or len(series) >= MIN_STACK_SLICES)


def _number_series(groups: list[list[Header]]) -> list[Series]:
    groups = sorted(groups, key=lambda group: (group[0].series_number or 0, -len(group), group[0].series_uid))
    numbers = [group[0].series_number for group in groups]
    has_unique_numbers = None not in numbers and len(set(numbers)) == len(numbers)
    return [
        Series((group[0].series_number or 0) if has_unique_numbers else index, tuple(group))
        for index, group in enumerate(groups, 1)
    ]
