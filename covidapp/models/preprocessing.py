"""Converting an 8-bit image to a network's input, in training and in serving alike."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, Mask, MaskLike, SliceSequence
from covidapp.core.box import Box
from covidapp.core.histogram import compute_percentile
from covidapp.core.morphology import create_disk_kernel, create_ellipse_mask
from covidapp.core.resample import Size, resize_image
from covidapp.methods import watershed
from covidapp.models.stored_fields import format_with_stored_keys, stored_as

# As a fraction of the image. A tighter box, as at the apex, would magnify the lungs more than any training sample.
MIN_BOX_FRACTION = 0.45
# The smaller of a box's two extents from the body's midline divided by the larger, below which a lung is missing.
MIN_SYMMETRY_RATIO = 0.65
# As a fraction of the image's width. A wider box contains both lungs.
MAX_LUNG_WIDTH_FRACTION = 0.62
# A row or column whose gray levels span no more than this is uniform.
BORDER_TOLERANCE = 6
FIELD_OF_VIEW_RADIUS = 0.92
MAX_ROI_SLICES = 24


class RoiType(StrEnum):
    """The part of the image that a network sees."""

    CONTENT = "content"
    BODY = "body"
    LUNG_BOX = "lung-box"
    LUNGS_ONLY = "lungs-only"
    WATERSHED_CT = "watershed-ct"
    WATERSHED_XRAY = "watershed-xray"


@dataclass(frozen=True)
class Roi:
    """The region of interest of one scan, and the gray levels that are normalized to 0 and 1."""

    box: Box
    lower_intensity: float
    upper_intensity: float

    def paste_to_image(self, values: FloatArray | Mask, shape: tuple[int, ...]) -> FloatArray:
        """Resize `values` to the box, and return them in a zero image of `shape`."""
        image = np.zeros(shape, np.float32)
        self.box.crop(image)[:] = resize_image(values.astype(np.float32, copy=False), (self.box.width, self.box.height))
        return image


@dataclass(frozen=True)
class Preprocessing:
    """Crop, resize, and normalize between two percentiles, which removes the effect of the export's window.

    Attributes
    ----------
    lower_percentile, upper_percentile
        The intensities that map to 0 and 1. If `needs_lungs`, they are taken inside the lungs (air) and around them.
    clip_range
        The range of normalized intensities that is kept, and rescaled to 0..1.
    equalize_histogram
        Equalize the histogram instead, since radiographs have no fixed intensity scale.
    dilation_px
        The dilation of the lung mask in `RoiType.LUNGS_ONLY`.
    context_mm
        The distance to the adjacent slices that are additional input channels, or 0 for none.
    is_bilateral
        Extend the box to the other half of the chest if the mask has only one lung.
    """

    size: Size
    region: RoiType
    lower_percentile: float = field(default=1, metadata=stored_as("dark_percentile"))
    upper_percentile: float = field(default=99, metadata=stored_as("bright_percentile"))
    clip_range: tuple[float, float] = field(default=(0.0, 1.0), metadata=stored_as("span"))
    margin: float = 0.0
    equalize_histogram: bool = field(default=False, metadata=stored_as("equalise"))
    dilation_px: int = field(default=0, metadata=stored_as("rim"))
    context_mm: float = 0.0
    is_bilateral: bool = field(default=False, metadata=stored_as("both_sides"))

    __repr__ = format_with_stored_keys

    @property
    def needs_lungs(self) -> bool:
        return self.region in (RoiType.LUNG_BOX, RoiType.LUNGS_ONLY)

    def compute_roi(self, images: SliceSequence, lungs: MaskLike | None = None, box: Box | None = None) -> Roi:
        """Return one ROI for all of `images`. A given `box` overrides the one that `region` selects."""
        box = box or self._compute_box(images, lungs)
        step = -(-len(images) // MAX_ROI_SLICES)
        sample = np.stack([box.crop(images[index])[::2, ::2] for index in range(0, len(images), step)])
        dark_pixels = bright_pixels = sample
        if self.region is RoiType.CONTENT:
            # Outside a CT's round field of view lies padding, which a min-max export puts far below air.
            in_view = create_ellipse_mask(dark_pixels.shape[1:], FIELD_OF_VIEW_RADIUS)
            dark_pixels = dark_pixels[:, in_view] if in_view.any() else dark_pixels
        if self.needs_lungs and lungs is not None:
            inside = box.crop(lungs)[::step, ::2, ::2] > 0
            if inside.any() and not inside.all():
                dark_pixels, bright_pixels = dark_pixels[inside], bright_pixels[~inside]
        return Roi(
            box,
            compute_percentile(dark_pixels, self.lower_percentile),
            compute_percentile(bright_pixels, self.upper_percentile),
        )

    def apply(self, image: Image, roi: Roi, lungs: MaskLike | None = None) -> FloatArray:
        soft_mask = (
            self.compute_soft_mask(lungs, roi) if self.region is RoiType.LUNGS_ONLY and lungs is not None else None
        )
        return self.normalize_intensity(
            resize_image(roi.box.crop(image), self.size), roi.lower_intensity, roi.upper_intensity, soft_mask
        )

    def compute_soft_mask(self, lungs: MaskLike, roi: Roi) -> FloatArray:
        """Return the fraction of lung in each pixel of the network's input."""
        return resize_image((roi.box.crop(lungs) > 0).astype(np.float32), self.size)

    def normalize_intensity(
        self, image: Image, lower_intensity: float, upper_intensity: float, soft_mask: FloatArray | None = None
    ) -> FloatArray:
        """Map an 8-bit image to 0..1. With `soft_mask`, pixels outside the dilated lungs are 0."""
        if self.equalize_histogram:
            image, lower_intensity, upper_intensity = cv2.equalizeHist(image), 0, 255
        low, high = self.clip_range
        relative = (np.arange(256) - lower_intensity) / max(upper_intensity - lower_intensity, 4)
        table = np.clip((relative - low) / (high - low), 0, 1).astype(np.float32)
        normalized: Image = cv2.LUT(image, table)
        if soft_mask is None:
            return np.asarray(normalized, np.float32)
        # Dilating bytes is three times as fast.
        return normalized * (
            cv2.dilate(cv2.convertScaleAbs(soft_mask, alpha=255), create_disk_kernel(2 * self.dilation_px + 1))
            / np.float32(255)
        )

    def _compute_box(self, images: SliceSequence, lungs: MaskLike | None) -> Box:
        center_slice = images[len(images) // 2]
        match self.region:
            case RoiType.CONTENT:
                return _find_content_box(center_slice)
            case RoiType.BODY:
                return Box.from_mask(watershed.segment_body(center_slice))
            case RoiType.WATERSHED_CT | RoiType.WATERSHED_XRAY:
                return watershed.segment_lungs(
                    center_slice, is_radiograph=self.region is RoiType.WATERSHED_XRAY
                ).crop_box
        if lungs is None:
            raise ValueError(f"the region {self.region} needs a lung mask")
        box, content = Box.from_mask(lungs), _find_content_box(center_slice)
        if self.is_bilateral and box.width < MAX_LUNG_WIDTH_FRACTION * content.width:
            box = _extend_box_bilaterally(box, content, center_slice)
        return box.expand(self.margin, content, min_fraction=MIN_BOX_FRACTION)


def _extend_box_bilaterally(box: Box, content: Box, image: Image) -> Box:
    """Mirror `box` about the body's midline, since a coarse mask omits an airless lung."""
    body = watershed.segment_body(content.crop(image))
    if not body.any():
        return box
    midline = content.left + round(float(np.nonzero(body)[1].mean()))
    shorter, longer = sorted((midline - box.left, box.right - midline))
    if shorter >= MIN_SYMMETRY_RATIO * longer:
        return box
    return replace(
        box,
        left=max(min(content.left, box.left), midline - longer),
        right=min(max(content.right, box.right), midline + longer),
    )


def _find_content_box(image: Image) -> Box:
    """Return the box of `image` without its uniform borders."""
    rows = np.ptp(image, axis=1) > BORDER_TOLERANCE
    columns = np.ptp(image, axis=0) > BORDER_TOLERANCE
    return Box.from_mask(np.outer(rows, columns))
