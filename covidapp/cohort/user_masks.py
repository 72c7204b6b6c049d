"""Pairing cases with the masks given by --lung-mask, --lesion-mask and --lobe-mask."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from covidapp.cohort.tasks import CaseTask
from covidapp.errors import DataError, OptionError
from covidapp.export.results_directory import list_masks
from covidapp.pipeline.user_masks import MASK_TITLES
from covidapp.readers.case import Case
from covidapp.readers.find import expand_archives
from covidapp.readers.pairing import MaskFile, match_names, normalize_path, select_masks
from covidapp.readers.segment_names import interpret_segment_name


class MaskFinder:
    """Finds each case's masks. `sources` maps a label map name to a file or a directory."""

    def __init__(self, sources: Mapping[str, Path], inputs: Sequence[Path]) -> None:
        self._sources = sources
        self._candidates = {name: _find_candidate_masks(name, source, inputs) for name, source in sources.items()}
        self._mask_paths = {
            os.path.realpath(mask_file.path) for masks in self._candidates.values() for mask_file in masks
        }
        # Other masks in the same directory must not be analysed as scans either.
        for source in (path for path in sources.values() if path.is_dir()):
            self._mask_paths |= {
                os.path.realpath(mask_file.path) for mask_file in list_masks(source) if mask_file.has_mask_suffix
            }
        self._paired_masks: dict[str, dict[Path, Path | None]] = {}

    def skip_mask_files(self, cases: Sequence[Case]) -> list[Case]:
        """Return `cases`, with the mask files marked as skipped. If all are, a scan was given as its own mask."""
        if all(case.passed_over or self._is_mask(case) for case in cases):
            return list(cases)
        return [replace(case, passed_over=True, problem="A mask.") if self._is_mask(case) else case for case in cases]

    def _is_mask(self, case: Case) -> bool:
        """A directory of lobe files may hold the scan too, whose name is no structure's."""
        path = Path(os.path.realpath(case.input))
        is_structure = str(path.parent) in self._mask_paths and interpret_segment_name(normalize_path(path)[-1]).label
        return bool(is_structure) or (str(path) in self._mask_paths and not path.is_dir())

    def pair_cases(self, cases: Sequence[Case], *, stack: bool) -> None:
        """Pair all cases at once, since a mask that matches two cases must be assigned to neither."""
        inputs = (
            [case.input for case in expand_archives(cases, stack=stack) if not case.passed_over]
            if self._sources
            else []
        )
        for name, source in self._sources.items():
            if source.is_file():
                if len(inputs) > 1:
                    raise OptionError(
                        f"There are {len(inputs)} cases, so --{MASK_TITLES[name]}-mask must be a directory."
                    )
                self._paired_masks[name] = dict.fromkeys(inputs, source)
                continue
            masks = self._candidates[name]
            paired, ambiguous = match_names(
                [normalize_path(os.path.abspath(path)) for path in inputs],  # noqa: PTH100
                (mask_file.name for mask_file in masks),
            )
            self._paired_masks[name] = {inputs[case]: masks[mask].path for case, mask in paired.items()}
            self._paired_masks[name] |= {inputs[case]: None for case in ambiguous}

    def create_task(self, case: Case) -> CaseTask:
        """Return the task for `case`. If a mask is missing, the case is rejected instead of using a predicted one."""
        masks = {}
        for name, mask_by_input in self._paired_masks.items():
            if mask := mask_by_input.get(case.input):
                masks[name] = mask
                continue
            message = f"There is no {MASK_TITLES[name]} mask of this name."
            if case.input in mask_by_input:
                message = f"Several {MASK_TITLES[name]} masks match this name, or one matches several cases."
            return CaseTask(replace(case, problem=case.problem or message), {})
        return CaseTask(case, masks)


def _find_candidate_masks(name: str, source: Path, inputs: Sequence[Path]) -> list[MaskFile]:
    if source.is_file():
        return [MaskFile((), source, name, has_mask_suffix=True)]
    if not source.is_dir():
        raise DataError(f"The path given to --{MASK_TITLES[name]}-mask does not exist.")
    masks = list_masks(source)
    if any(path.resolve().is_relative_to(source.resolve()) for path in inputs):
        # The directory also contains the scans.
        masks = [mask_file for mask_file in masks if mask_file.has_mask_suffix]
    masks = select_masks(masks, name)
    if not masks:
        raise DataError(f"There is no {MASK_TITLES[name]} mask in the directory given to --{MASK_TITLES[name]}-mask.")
    return masks
