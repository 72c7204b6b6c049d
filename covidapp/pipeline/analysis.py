"""The result of analysing one scan."""

import operator
from dataclasses import InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covidapp.core.arrays import LabelMap, MaskLike
from covidapp.core.flags import Flag
from covidapp.core.labels import EFFUSION, LESIONS, LUNGS, LabelMaps, LabelSets, Lesion, Modality, PredictedLabel
from covidapp.core.scan import ImageGeometry, Scan
from covidapp.errors import OptionError
from covidapp.measure.counts import MaskCounts, count_masks
from covidapp.measure.measurements import Measurements, measure_masks
from covidapp.models.unet import PROBABILITY_SCALE, SegmentationUncertainty
from covidapp.pipeline.anatomy import Anatomy
from covidapp.pipeline.flags import find_flags
from covidapp.pipeline.options import Options
from covidapp.pipeline.prepare import PreparedScan, rotate_masks, rotate_scan
from covidapp.pipeline.provenance import Provenance
from covidapp.pipeline.user_masks import UserMaskAgreement
from covidapp.pipeline.verdict import ClassificationResult, apply_overrides

if TYPE_CHECKING:
    import nibabel
    import SimpleITK as sitk


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """The result for one case. It is plain data: it holds no model, and can be pickled.

    `measurements` and `flags` are computed on construction, so they always match the masks, also after
    `dataclasses.replace`.

    Attributes
    ----------
    canonical_scan, canonical_masks
        The scan and its label maps in the canonical orientation, for measuring and display. `scan` and `masks` are
        views of them in the input's orientation.
    prepared
        The models' input.
    label_sets
        The labels that each map can contain.
    uncertainty
        The segmenter's estimate of its own error, if it gives one.
    user_mask_agreement
        None unless the user supplied masks that differ from the predicted ones.
    canonical_lesion_probability
        `lesion_probability` in the canonical orientation, multiplied by `PROBABILITY_SCALE`.
    previous_counts
        Not stored: the `mask_counts` of an analysis of the same scan, so that only the changed slices are counted.
    """

    canonical_scan: Scan
    canonical_masks: LabelMaps
    prepared: PreparedScan
    label_sets: LabelSets
    anatomy: Anatomy
    classification: ClassificationResult
    options: Options
    provenance: Provenance
    uncertainty: SegmentationUncertainty | None = None
    user_mask_agreement: UserMaskAgreement | None = None
    edited_slices: tuple[int, ...] = ()
    canonical_lesion_probability: NDArray[np.uint8] | None = None
    previous_counts: InitVar[MaskCounts | None] = None
    mask_counts: MaskCounts = field(init=False)
    measurements: Measurements = field(init=False)
    flags: tuple[Flag, ...] = field(init=False)

    status = "ok"

    def __post_init__(self, previous_counts: MaskCounts | None) -> None:
        hu = self.canonical_scan.pixels if self.canonical_scan.has_hu(self.modality) else None
        mask_counts = count_masks(self.canonical_masks, self.label_sets, hu, previous_counts)
        measurements = measure_masks(
            self.canonical_scan,
            self.modality,
            self.canonical_masks,
            self.label_sets,
            is_laterality_known=self.is_laterality_known,
            is_apex_first=self.is_apex_first,
            mask_counts=mask_counts,
        )
        object.__setattr__(self, "mask_counts", mask_counts)
        object.__setattr__(self, "measurements", measurements)
        object.__setattr__(self, "flags", find_flags(self))

    @property
    def scan(self) -> Scan:
        """The scan in the input's orientation."""
        return rotate_scan(self.canonical_scan, self.prepared.orientation.rotation_count)

    @property
    def masks(self) -> LabelMaps:
        """The label maps by name, aligned with `scan.pixels`."""
        return rotate_masks(self.canonical_masks, self.prepared.orientation.rotation_count)

    @property
    def lungs(self) -> LabelMap:
        return self.masks[LUNGS]

    @property
    def lesions(self) -> LabelMap:
        return self.masks[LESIONS]

    @property
    def lesion_probability(self) -> NDArray[np.float32] | None:
        """The U-Net's probability of a lesion, aligned with `scan.pixels`. None unless `probabilities` was set."""
        if self.canonical_lesion_probability is None:
            return None
        values = np.rot90(self.canonical_lesion_probability, self.prepared.orientation.rotation_count, axes=(1, 2))
        return np.divide(values, PROBABILITY_SCALE, dtype=np.float32)

    @property
    def modality(self) -> Modality:
        return self.prepared.modality

    @property
    def slices(self) -> int:
        return self.canonical_scan.slice_count

    @property
    def verdict(self) -> PredictedLabel:
        """The predicted label, or `uncertain` if the flags or the severity contradict it."""
        return self._final_classification.verdict

    @property
    def title(self) -> str:
        """The verdict's display name."""
        return self._final_classification.title

    @property
    def wording(self) -> str:
        """The verdict's description."""
        return self._final_classification.description

    @property
    def _final_classification(self) -> ClassificationResult:
        flag_codes = {flag.code for flag in self.flags}
        is_user_mask = bool(self.edited_slices) or self.provenance.is_user_mask(LESIONS)
        return apply_overrides(self.classification, flag_codes, self.measurements, is_user_mask=is_user_mask)

    @property
    def caveats(self) -> tuple[str, ...]:
        """The flags' messages."""
        return tuple(flag.sentence for flag in self.flags)

    @property
    def is_laterality_known(self) -> bool:
        return self.anatomy.is_laterality_known

    @property
    def is_apex_first(self) -> bool:
        return self.anatomy.is_apex_first

    @property
    def review(self) -> bool:
        """Whether any flag requires a manual review."""
        return any(flag.review for flag in self.flags)

    @property
    def message(self) -> str:
        return " ".join(self.caveats)

    @property
    def p_normal(self) -> float | None:
        return self.classification.probabilities.get("normal")

    @property
    def p_pneumonia(self) -> float | None:
        return self.classification.probabilities.get("pneumonia")

    @property
    def p_covid(self) -> float | None:
        return self.classification.probabilities.get("covid")

    @property
    def involvement_pct(self) -> float | None:
        return self.measurements.both.involvement_pct

    @property
    def lung_ml(self) -> float | None:
        return self.measurements.both.lung_ml

    @property
    def lesion_ml(self) -> float | None:
        return self.measurements.both.lesion_ml

    @property
    def severity_25(self) -> int | None:
        return self.measurements.severity_25

    @property
    def effusion_ml(self) -> float | None:
        return self.measurements.findings_ml.get(EFFUSION)

    @property
    def most_affected_slice(self) -> int:
        return self.measurements.find_most_affected_slices(1)[0]

    def with_lesions(self, index: int, lesions: MaskLike) -> "Analysis":
        """Replace the lesions of one slice.

        Parameters
        ----------
        index
            An index into `self.lesions`; negative values count from the end. `to_numpy` may have another slice order.
        lesions
            The new mask, with the shape of one slice. It is clipped to the lungs. Its values are 0, 3 (opacity) and
            those in `label_sets["lesions"]`. A boolean mask keeps existing types, and labels new pixels as opacity.

        Returns
        -------
        A copy with new measurements and flags. The classification is unchanged, but a severity above 0 turns the
        verdict `normal` into `uncertain`.

        Raises
        ------
        OptionError
            If `index` is out of range, or `lesions` has the wrong shape or values.
        """
        index, allowed_values = self._normalize_index(index), sorted({0, Lesion.OPACITY, *self.label_sets[LESIONS]})
        if lesions.dtype == bool and lesions.shape == self.lesions.shape[1:]:
            lesions = lesions * np.where(self.lesions[index], self.lesions[index], Lesion.OPACITY.value)
        elif lesions.shape != self.lesions.shape[1:] or not np.isin(lesions, allowed_values).all():
            raise OptionError(
                f"lesions must have the shape {self.lesions.shape[1:]}, and be boolean or contain only the values "
                f"{', '.join(map(str, allowed_values))}."
            )
        masks = {**self.canonical_masks, LESIONS: self.canonical_masks[LESIONS].copy()}
        # Assigning to the rotated view writes through to the copy.
        input_masks = rotate_masks(masks, self.prepared.orientation.rotation_count)
        input_masks[LESIONS][index] = lesions * (input_masks[LUNGS][index] > 0)
        edited_slices = tuple(sorted({*self.edited_slices, index}))
        return replace(self, canonical_masks=masks, edited_slices=edited_slices, previous_counts=self.mask_counts)

    def to_numpy(self, name: str = LESIONS) -> LabelMap:
        """Return the label map `name` with the input array's shape and axis order, or raise `OptionError`."""
        return self.scan.to_input_layout(self._get_label_map(name))

    def to_sitk(self, name: str = LESIONS) -> "sitk.Image":
        """Return the label map `name` with the input's origin, spacing and direction, or raise `OptionError`."""
        grid = self.scan.grid or ImageGeometry.create_default()
        image = grid.to_sitk_image(grid.to_stored(self._get_label_map(name)))
        is_2d = not self.scan.is_volume and self.to_numpy(name).ndim == 2 and not self.scan.dicom_frames
        return image[:, :, 0] if is_2d else image

    def to_nibabel(self, name: str = LESIONS) -> "nibabel.Nifti1Image":
        """Return the label map `name` with the input's affine, or raise `OptionError`."""
        from nibabel import Nifti1Image  # Slow to import.

        grid = self.scan.grid or ImageGeometry.create_default()
        return Nifti1Image(grid.to_stored(self._get_label_map(name)).T.copy(), grid.ras_affine)

    def to_row(self) -> dict[str, Any]:
        """Return the row of results.csv, without `input` and `case`. A list of rows converts to a DataFrame."""
        from covidapp.export import record, table  # Circular import.

        row = table.build_row(record.build_record(self, ""))
        return {name: row.get(name) for name in table.list_columns() if name not in ("case", *table.SOURCE_COLUMNS)}

    def plot(self, index: int | None = None) -> Image.Image:
        """Draw a slice with its masks and legend, and for a study also a coronal view.

        Parameters
        ----------
        index
            The slice index. The default is the most affected slice.

        Returns
        -------
        An RGB image, which Jupyter displays.

        Raises
        ------
        OptionError
            If `index` is out of range.
        """
        from covidapp.render import views  # Circular import.

        index = self.most_affected_slice if index is None else self._normalize_index(index)
        return Image.fromarray(views.draw_overview(self, index))

    def __repr__(self) -> str:
        return f"<Analysis: {self.modality.display_name}, {self.verdict}, {self.involvement_pct or 0:.1f}% involved>"

    def _repr_html_(self) -> str:
        from covidapp.export import report  # Circular import.

        return report.render_notebook_html(report.render_findings(self))

    def _normalize_index(self, index: int) -> int:
        if not -self.slices <= index < self.slices:
            raise OptionError(f"There is no slice {index}. Indices run from 0 to {self.slices - 1}.")
        return operator.index(index) % self.slices

    def _get_label_map(self, name: str) -> LabelMap:
        if name not in self.masks:
            raise OptionError(f"This analysis has no mask '{name}'. It has: {', '.join(self.masks)}.")
        return self.masks[name]
