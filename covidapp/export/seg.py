"""DICOM SEG. Unlike other outputs it always carries the study's identity, which viewers need to match it."""

from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import highdicom
import numpy as np
import pydicom
from highdicom.seg import SegmentAlgorithmTypeValues as AlgorithmType
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from covidapp.core.arrays import MaskLike
from covidapp.core.files import write_atomically
from covidapp.core.labels import EFFUSION, LESIONS, LOBES, LUNGS, REGION_MAPS, Effusion, Label, Lesion, Lobe, Lung
from covidapp.errors import ScanError
from covidapp.pipeline.analysis import Analysis
from covidapp.readers.dicom.header import disable_dicom_validation
from covidapp.render.summary import get_legend
from covidapp.version import VERSION

_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# DICOM requires these even if empty, but anonymizers remove them.
_TYPE_2_ATTRIBUTES = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName",
)  # fmt: skip


class Concept(NamedTuple):
    type: Code
    laterality: Code | None = None


_CONCEPTS: dict[str, dict[int, Concept]] = {
    LUNGS: {Lung.RIGHT: Concept(codes.SCT.Lung, codes.SCT.Right), Lung.LEFT: Concept(codes.SCT.Lung, codes.SCT.Left)},
    LESIONS: {
        Lesion.GROUND_GLASS: Concept(codes.DCM.GroundGlassOpacity),
        # pydicom's dictionary lacks this SNOMED CT concept.
        Lesion.CONSOLIDATION: Concept(Code("95436008", "SCT", "Lung consolidation")),
        Lesion.OPACITY: Concept(codes.DCM.AbnormalOpacity),
    },
    LOBES: {
        Lobe.RUL: Concept(codes.SCT.UpperLobeOfLung, codes.SCT.Right),
        Lobe.RML: Concept(codes.SCT.MiddleLobeOfRightLung),
        Lobe.RLL: Concept(codes.SCT.LowerLobeOfLung, codes.SCT.Right),
        Lobe.LUL: Concept(codes.SCT.UpperLobeOfLung, codes.SCT.Left),
        Lobe.LLL: Concept(codes.SCT.LowerLobeOfLung, codes.SCT.Left),
    },
    EFFUSION: {Effusion.EFFUSION: Concept(codes.SCT.PleuralEffusion)},
}


class Segment(NamedTuple):
    map_name: str
    label: Label


def write_seg(analysis: Analysis, path: Path) -> None:
    """Write to `path` a binary segment for each label of each map, lungs and lesions first. Segments may overlap.

    Raises
    ------
    ScanError
        If the input is not DICOM, its files have changed, or they lack valid UIDs or geometry.
    """
    scan = analysis.scan
    if not scan.dicom_frames or scan.grid is None:
        raise ScanError("A DICOM SEG needs DICOM input.")
    if scan.has_stale_source_files:
        raise ScanError("A DICOM SEG needs the scan's files, and they are gone or have changed.")
    segments = [Segment(name, label) for name, labels in analysis.label_sets.items() for label in type(labels[0])]
    native_masks = {name: scan.grid.to_stored(mask) for name, mask in analysis.masks.items()}
    with disable_dicom_validation():
        sources = [_read_source_dataset(file) for file in dict.fromkeys(file for file, _ in scan.dicom_frames)]
        frame_indices = [frame for _, frame in scan.dicom_frames]
        is_multiframe = len(sources) == 1 and "PerFrameFunctionalGroupsSequence" in sources[0]
        if is_multiframe:
            _select_frames(sources[0], frame_indices)
        elif len(sources) != len(frame_indices):
            raise ScanError(
                "A DICOM SEG cannot be made: it needs one enhanced multi-frame file, or a file for each slice."
            )
        segment_masks = np.zeros((*native_masks[LUNGS].shape, len(segments)), bool)
        for index, slice_masks in enumerate(segment_masks):
            slice_masks[:] = np.dstack([native_masks[name][index] == label.value for name, label in segments])
        try:
            segmentation = _build_segmentation(analysis, sources, segments, segment_masks)
        except (ValueError, AttributeError, TypeError) as error:
            raise ScanError(
                "A DICOM SEG cannot be made: the slices lack positions, spacing or a common frame of reference."
            ) from error
        if is_multiframe:
            _restore_frame_numbers(segmentation, frame_indices)
        if "PlaneOrientationSequence" not in segmentation.SharedFunctionalGroupsSequence[0]:
            # Required, though it may be empty, of an image without a position in patient space.
            segmentation.PatientOrientation = sources[0].get("PatientOrientation")
        with write_atomically(path) as temporary_path:
            segmentation.save_as(temporary_path)


def _select_frames(source: pydicom.Dataset, frame_indices: list[int]) -> None:
    """Keep only the analysed frames: highdicom rejects a source in which two phases share their positions."""
    source.PerFrameFunctionalGroupsSequence = [
        source.PerFrameFunctionalGroupsSequence[index] for index in frame_indices
    ]
    source.NumberOfFrames = len(frame_indices)


def _restore_frame_numbers(segmentation: pydicom.Dataset, frame_indices: list[int]) -> None:
    """Convert the references to the frames that `_select_frames` kept into the file's own frame numbers."""
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        # The frames of one slice share this item.
        frame.DerivationImageSequence = deepcopy(frame.DerivationImageSequence)
        for source in (item for group in frame.DerivationImageSequence for item in group.SourceImageSequence):
            if "ReferencedFrameNumber" in source:
                source.ReferencedFrameNumber = frame_indices[source.ReferencedFrameNumber - 1] + 1


def _read_source_dataset(file: Path) -> pydicom.Dataset:
    if not file.is_file():
        raise ScanError("A DICOM SEG cannot be made: the study's files are no longer where they were read.")
    dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if not all(pydicom.uid.UID(dataset.get(keyword) or "").is_valid for keyword in _REQUIRED_UIDS):
        raise ScanError(
            "A DICOM SEG cannot be made: the study's UIDs are missing or invalid, so it could not refer to the slices."
        )
    for keyword in _TYPE_2_ATTRIBUTES:
        dataset.setdefault(keyword, None)
    # Some radiographs state a spacing of 0 for an unknown one.
    if not all(np.ravel(dataset.get("PixelSpacing") or 0)):
        dataset.pop("PixelSpacing", None)
    return dataset


def _build_segmentation(
    analysis: Analysis, sources: list[pydicom.Dataset], segments: list[Segment], segment_masks: MaskLike
) -> highdicom.seg.Segmentation:
    return highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=segment_masks,
        segmentation_type=highdicom.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[
            _build_segment_description(analysis, number, segment) for number, segment in enumerate(segments, 1)
        ],
        series_instance_uid=highdicom.UID(),
        series_number=900,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="covidapp",
        manufacturer_model_name="covidapp",
        software_versions=VERSION,
        device_serial_number="none",
        series_description="Lungs and lesions, edited (research only)"
        if analysis.edited_slices
        else "Lungs and lesions (research only)",
    )


def _get_algorithm_type(analysis: Analysis, map_name: str) -> AlgorithmType:
    """A user's mask is called manual, since no algorithm behind it is known."""
    if analysis.provenance.is_user_mask(map_name):
        return AlgorithmType.MANUAL
    return AlgorithmType.SEMIAUTOMATIC if analysis.edited_slices else AlgorithmType.AUTOMATIC


def _build_segment_description(analysis: Analysis, number: int, segment: Segment) -> highdicom.seg.SegmentDescription:
    legend, algorithm_type = get_legend(analysis, segment.map_name), _get_algorithm_type(analysis, segment.map_name)
    algorithm = highdicom.AlgorithmIdentificationSequence("covidapp", codes.DCM.ArtificialIntelligence, VERSION)
    is_anatomy = segment.map_name == LUNGS or segment.map_name in REGION_MAPS
    category = codes.SCT.AnatomicalStructure if is_anatomy else codes.SCT.MorphologicallyAbnormalStructure
    default_concept = Concept(codes.SCT.Lung if is_anatomy else codes.SCT.Lesion)
    concept = _CONCEPTS.get(segment.map_name, {}).get(segment.label, default_concept)
    description = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=legend.get_full_name(segment.label),
        segmented_property_category=category,
        segmented_property_type=concept.type,
        algorithm_type=algorithm_type,
        algorithm_identification=None if algorithm_type is AlgorithmType.MANUAL else algorithm,
        display_color=highdicom.color.CIELabColor.from_rgb(*legend.colors[segment.label]),
    )
    if concept.laterality:
        modifier = highdicom.sr.CodedConcept.from_code(concept.laterality)
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [modifier]
    return description
