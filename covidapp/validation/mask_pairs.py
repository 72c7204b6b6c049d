"""Pairing predicted masks with reference masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from natsort import natsorted

from covidapp.core.case_directory import is_case_directory
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.errors import DataError
from covidapp.export.masks import MASK_FILE_NAMES
from covidapp.export.record_types import ReviewStatus
from covidapp.export.results_directory import is_results_directory, list_case_masks, list_masks, read_results
from covidapp.readers.pairing import (
    MaskFile,
    find_mask_files,
    match_names,
    normalize_path,
    parse_mask_path,
    select_masks,
)
from covidapp.review.cases import get_original_directory
from covidapp.validation.scored_cases import ScoredCase

NO_REFERENCE_MESSAGE, NO_PREDICTION_MESSAGE = (
    "There is no reference mask of this name.",
    "There is no predicted mask of this name.",
)
AMBIGUOUS_MESSAGE = "Several references match this name, or one matches several cases."
_APPROVED_STATUSES = (ReviewStatus.ACCEPTED, ReviewStatus.CORRECTED)


class MaskPair(NamedTuple):
    """A predicted mask and its reference.

    `map_name` is empty if the label map is unknown. A pair that lacks a file has an `error_message`.

    `case` is the pair's case in a directory that `analyze` wrote, and `predicted_lungs` that case's lung mask.
    """

    name: str
    map_name: str
    patient: str
    predicted: Path | None
    reference: Path | None
    error_message: str = ""
    case: ScoredCase | None = None
    predicted_lungs: Path | None = None


def find_mask_pairs(
    predicted: Path, reference: Path, cases: Sequence[ScoredCase], requested_map: str | None, default_map: str = LESIONS
) -> list[MaskPair]:
    """Pair the masks of two files or two directories.

    Parameters
    ----------
    cases
        The cases of `predicted`, if `analyze` wrote it.
    requested_map
        The label map to score. None infers it from the references' names.
    default_map
        The label map of the references whose names state none.

    Raises
    ------
    DataError
        If a file is paired with a directory, two masks have the same name, or there is no mask.
    """
    if is_results_directory(predicted):
        pairs = list(_pair_results(predicted, reference, cases, requested_map or default_map, requested_map))
    elif is_case_directory(predicted):
        parent, name = predicted.resolve().parent, predicted.resolve().name
        case = ScoredCase({"input": name, "case": name, "status": "ok"}, name)
        pairs = list(_pair_results(parent, reference, [case], requested_map or default_map, requested_map))
    elif predicted.is_dir() != reference.is_dir():
        raise DataError("PREDICTED and REFERENCE must be two files or two directories.")
    elif predicted.is_dir():
        pairs = [
            pair._replace(map_name=pair.map_name or requested_map or "")
            for pair in _pair_directories(predicted, reference)
        ]
    else:
        pairs = [MaskPair(predicted.name, requested_map or "", "", predicted, reference)]
    if not pairs:
        raise DataError("There is no mask in these directories.")
    return pairs


def list_reference_masks(reference: Path) -> list[MaskFile]:
    """Return the masks of a file, a case's directory or any other directory. The first two have no case name."""
    if is_case_directory(reference):
        masks = list_case_masks(reference.resolve().parent, {"case": reference.resolve().name})
    elif reference.is_dir():
        rows = read_results(reference) if is_results_directory(reference) else []
        # Once a review has begun, the masks that it has not approved are predictions and not references.
        unapproved_ids = {row["case"] for row in rows if row.get("review_status") not in _APPROVED_STATUSES}
        is_reviewed = any(row.get("review_status") for row in rows)
        return [mask for mask in list_masks(reference) if not (is_reviewed and mask.path.parent.name in unapproved_ids)]
    else:
        masks = [parse_mask_path(reference, reference.parent)]
    return [mask._replace(name=()) for mask in masks]


def _pair_results(
    directory: Path, reference: Path, cases: Sequence[ScoredCase], default_map: str, requested_map: str | None
) -> Iterator[MaskPair]:
    if (reference.is_file() or is_case_directory(reference)) and len(cases) > 1:
        raise DataError(f"There are {len(cases)} cases, so REFERENCE must be a directory with a mask for each.")
    reference_files = list_reference_masks(reference)
    by_map: dict[str, list[MaskFile]] = defaultdict(list)
    for file in reference_files:
        by_map[file.map_name or default_map].append(file)
    if requested_map:
        by_map = {requested_map: by_map.get(requested_map) or select_masks(reference_files, requested_map)}
    for name, references in by_map.items():
        paired, ambiguous = match_names(
            [normalize_path(case.row["input"]) for case in cases], (file.name for file in references)
        )
        for index, case in enumerate(cases):
            case_masks = _list_predicted_masks(directory, case)
            predicted_paths = [file.path for file in case_masks if file.map_name == name]
            reference_path = references[paired[index]].path if index in paired else None
            if not case.is_accepted:
                error_message = f"The case was refused. {case.row['message']}"
            elif len(predicted_paths) != 1:
                error_message = f"The case's directory has {len(predicted_paths)} masks of the {name}; expected 1."
            else:
                error_message = (
                    AMBIGUOUS_MESSAGE if index in ambiguous else "" if reference_path else NO_REFERENCE_MESSAGE
                )
            # A map that both sides lack, such as the lobes of a slice, is not an error.
            if (predicted_paths or reference_path or not case.is_accepted) and not case.is_excluded:
                yield MaskPair(
                    case.row["input"],
                    name,
                    case.patient,
                    predicted_paths[0] if len(predicted_paths) == 1 else None,
                    reference_path,
                    error_message,
                    case,
                    next((file.path for file in case_masks if file.map_name == LUNGS), None),
                )
        for index in sorted(set(range(len(references))) - set(paired.values())):
            yield MaskPair(
                "/".join(references[index].name), name, "", None, references[index].path, NO_PREDICTION_MESSAGE
            )


def _list_predicted_masks(directory: Path, case: ScoredCase) -> list[MaskFile]:
    """Return the masks of `case` from before any review."""
    case_directory = directory / Path(case.row["case"]).name
    if (original_directory := get_original_directory(case_directory)) == case_directory:
        return list_case_masks(directory, case.row)
    return [mask for mask in find_mask_files(original_directory) if mask.path.name in MASK_FILE_NAMES]


def _pair_directories(predicted: Path, reference: Path) -> list[MaskPair]:
    """Match by path without extension, case-insensitively; then match the rest by name without "_mask"."""
    predictions, references = _index_masks_by_path(predicted), _index_masks_by_path(reference)
    unpaired, unpaired_references = (
        sorted(predictions.keys() - references.keys()),
        sorted(references.keys() - predictions.keys()),
    )
    paired, _ = match_names(
        [predictions[key].name for key in unpaired], (references[key].name for key in unpaired_references)
    )
    for index, reference_index in paired.items():
        maps = predictions[unpaired[index]].map_name, references[unpaired_references[reference_index]].map_name
        if None in maps or maps[0] == maps[1]:
            references[unpaired[index]] = references.pop(unpaired_references[reference_index])
    pairs = []
    for name in natsorted({*predictions, *references}):
        mask, reference_mask = predictions.get(name), references.get(name)
        error_message = (
            NO_PREDICTION_MESSAGE if mask is None else NO_REFERENCE_MESSAGE if reference_mask is None else ""
        )
        map_name = (reference_mask and reference_mask.map_name) or (mask and mask.map_name) or ""
        pairs.append(
            MaskPair(
                name,
                map_name,
                name,
                mask.path if mask else None,
                reference_mask.path if reference_mask else None,
                error_message,
            )
        )
    return pairs


def _index_masks_by_path(directory: Path) -> dict[str, MaskFile]:
    masks: dict[str, MaskFile] = {}
    for mask in find_mask_files(directory):
        name = "/".join(normalize_path(mask.path.relative_to(directory)))
        if masks.setdefault(name, mask) is not mask:
            raise DataError(f"Two masks in one directory are both named {name}.")
    return masks
