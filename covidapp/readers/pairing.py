"""Matching of cases to mask files or table rows, by path name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from covidapp.core.labels import EFFUSION, LESIONS, LOBES, LUNGS, Lobe, Lung
from covidapp.readers.segment_names import interpret_segment_name

# The components of a path, case-folded and without file extensions.
NormalizedPath = tuple[str, ...]

_EXTENSION = re.compile(
    r"(_0000)?(\.nii|\.nii\.gz)?(\.seg)?\.(nii|nrrd|nhdr|mha|mhd|hdr|png|jpe?g|tiff?|bmp|webp|dcm|zip|tar|tgz)(\.\w\w2?)?$"
)
_MAP_WORDS = {
    "lung": LUNGS,
    "lesion": LESIONS,
    "infection": LESIONS,
    "lobe": LOBES,
    "effusion": EFFUSION,
}
_MAP_PATTERN = "|".join(_MAP_WORDS)
_MASK_WORDS = f"{_MAP_PATTERN}|mask|segmentation|seg|label|gt"
_MASK_SUFFIX = re.compile(rf"(^|[-_. ])(({_MASK_WORDS})s?[-_. ]?)+$")
_FILE_TYPE_SUFFIX = re.compile(rf"(^|[-_. ])(({_MASK_WORDS}|ct|image|img)s?[-_. ]?)+$")


class MaskFile(NamedTuple):
    """A mask file or a directory with a file for each lobe or lung, and what its path implies.

    `name` is the case's name, `map_name` the label map if the path mentions one, and `has_mask_suffix` is True if the
    file name ends in a word such as "mask" or "seg".
    """

    name: NormalizedPath
    path: Path
    map_name: str | None
    has_mask_suffix: bool


def normalize_path(path: str | os.PathLike[str]) -> NormalizedPath:
    text = unicodedata.normalize("NFC", os.fspath(path)).casefold()
    parts = [part for part in PureWindowsPath(text).parts if part.strip("\\/.")]
    return tuple(_EXTENSION.sub("", part) for part in parts)


def parse_mask_path(path: Path, directory: Path) -> MaskFile:
    """Parse `path` relative to `directory`. `p1.nii.gz`, `p1_lung_mask.nii.gz` and `p1/lungs.nii.gz` are all `p1`."""
    *parents, stem = normalize_path(path.relative_to(directory))
    case_name = _MASK_SUFFIX.sub("", stem)
    # The file name's suffix takes precedence, then those of its directories from the innermost outwards.
    suffix_matches = (_MASK_SUFFIX.search(part) for part in (stem, *reversed(parents), directory.name.casefold()))
    map_name = next(filter(None, (find_map_name(match[0]) for match in suffix_matches if match)), None)
    parts = [part for part in (*parents, case_name) if _MASK_SUFFIX.sub("", part)]
    return MaskFile(tuple(parts), path, map_name, case_name != stem)


def find_map_name(text: str) -> str | None:
    """Return the label map that `text` mentions last, if any."""
    words = re.findall(_MAP_PATTERN, text.casefold())
    return _MAP_WORDS[words[-1]] if words else None


def find_mask_files(directory: Path) -> list[MaskFile]:
    """Return the masks under `directory`. A directory with a file for each lobe or lung counts as one mask."""
    paths_by_parent = defaultdict(list)
    for path in sorted(directory.rglob("[!.]*")):
        if _EXTENSION.search(path.name.lower()) and path.is_file():
            paths_by_parent[path.parent].append(path)
    masks = []
    for parent, paths in paths_by_parent.items():
        parent_masks = [parse_mask_path(path, directory) for path in paths]
        if structure_files := _select_structure_files(paths):
            map_name = LOBES if len(structure_files) == len(Lobe) else LUNGS
            name = parse_mask_path(parent / map_name, directory).name
            # The files without a mask suffix are other organs.
            parent_masks = [
                mask for mask in parent_masks if mask.has_mask_suffix and mask.path not in structure_files.values()
            ]
            masks.append(MaskFile(name, parent, map_name, has_mask_suffix=True))
        masks += parent_masks
    return sorted(masks, key=lambda mask: mask.path)


def list_structure_files(directory: Path) -> dict[str, Path]:
    """Return by name the files of the five lobes in `directory`, or else of both lungs; or none if one is missing."""
    return _select_structure_files(sorted(path for path in directory.iterdir() if _EXTENSION.search(path.name.lower())))


def select_masks(masks: Sequence[MaskFile], map_name: str) -> list[MaskFile]:
    """Return the masks that are named after `map_name`, or else those whose file name states no other label map.

    Lobes can stand for the lungs. Only a file's name excludes it, since directory names are arbitrary.
    """
    return (
        [mask for mask in masks if mask.map_name == map_name]
        or [mask for mask in masks if (map_name, mask.map_name) == (LUNGS, LOBES)]
        or [mask for mask in masks if not (mask.map_name and mask.has_mask_suffix)]
    )


def _select_structure_files(paths: Sequence[Path]) -> dict[str, Path]:
    """A name with a number, such as "1_left_lung", belongs to one of several cases in the directory."""
    files = {name: path for path in paths if not re.search(r"\d", name := normalize_path(path.name)[0])}
    meanings = {name: interpret_segment_name(name) for name in files}
    for map_name, labels in ((LOBES, list(Lobe)), (LUNGS, list(Lung))):
        names = [name for name, meaning in meanings.items() if meaning.map_name == map_name and meaning.label]
        if sorted(meanings[name].label or 0 for name in names) == labels:
            return {name: files[name] for name in names}
    return {}


def match_names(
    cases: Sequence[NormalizedPath], candidates: Iterable[NormalizedPath], *, allow_shared: bool = False
) -> tuple[dict[int, int], set[int]]:
    """Match each case to one of `candidates`.

    A candidate matches if it is a contiguous part of the case's path, or ends with the whole path. The longest wins.

    Parameters
    ----------
    cases, candidates
        The paths of the cases, and the names of the masks or table rows.
    allow_shared
        Whether one candidate may match several cases. If False, such cases are ambiguous.

    Returns
    -------
    The index of the matching candidate by case index, and the indices of the cases whose match is ambiguous.
    """
    names = list(candidates)
    if len(cases) == 1 and names == [()]:
        # A mask without a case name, such as lesions.nii.gz, belongs to the only case.
        return {0: 0}, set()
    by_name, by_tail = defaultdict(list), defaultdict(list)
    for name_index, name in enumerate(map(_strip_suffixes, names)):
        by_name[name].append(name_index)
        for start in range(1, len(name)):
            by_tail[name[start:]].append(name_index)
    matches: dict[int, tuple[int, set[int]]] = {}
    stripped_cases = [_strip_suffixes(case) for case in cases]
    # The common parent directories do not distinguish the cases, so a match must extend below them.
    common_depth = next((depth for depth, parts in enumerate(zip_longest(*stripped_cases)) if len(set(parts)) > 1), 0)
    for case_index, case in enumerate(stripped_cases):
        for length in range(len(case), 0, -1):
            starts = range(max(common_depth - length + 1, 0), len(case) - length + 1)
            indices = {index for start in starts for index in by_name.get(case[start : start + length], ())}
            if indices := indices or (set(by_tail.get(case, ())) if length == len(case) else set()):
                matches[case_index] = length, indices
                break
        else:
            # A file named only "ct" or "image" has no name left after stripping.
            if indices := set(by_name.get(cases[case_index][-1:], ())):
                matches[case_index] = 1, indices
    best_lengths: dict[int, int] = defaultdict(int)
    for length, indices in matches.values():
        for index in indices:
            best_lengths[index] = max(length, best_lengths[index])
    best_matches = {
        case_index: [index for index in indices if best_lengths[index] == length]
        for case_index, (length, indices) in matches.items()
    }
    match_counts = Counter(index for indices in best_matches.values() for index in indices)
    paired = {
        case_index: indices[0]
        for case_index, indices in best_matches.items()
        if len(indices) == 1 and (allow_shared or match_counts[indices[0]] == 1)
    }
    return paired, {case_index for case_index, indices in best_matches.items() if indices} - paired.keys()


def _strip_suffixes(name: NormalizedPath) -> NormalizedPath:
    """Remove the suffixes that only describe the file's type, such as "_ct" or "_mask"."""
    return tuple(filter(None, (_FILE_TYPE_SUFFIX.sub("", part) for part in name))) or name
