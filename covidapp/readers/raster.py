"""Raster images: PNG, JPEG, TIFF, BMP and WebP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from covidapp.core.arrays import Image, Volume
from covidapp.core.scan import Scan
from covidapp.core.threads import map_slices
from covidapp.core.warning_filters import suppress_warnings
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.native import build_scan

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


def read_raster(paths: Sequence[Path]) -> Scan:
    """Read one image, or several as the slices of a volume. Each page of a TIFF is a slice.

    Raises
    ------
    ScanError
        If an image is damaged or outside the size limits, or the images differ in size.
    """
    pages: list[tuple[Path, int]] = []
    sizes = set()
    for path in paths:
        with _open_image(path) as file:
            page_count = _count_pages(file)
            limits.check_size(max(len(paths), len(pages) + page_count), file.height, file.width)
            pages += [(path, page) for page in range(page_count)]
            sizes.add(tuple(sorted(file.size)))
    slices = map_slices(lambda page: decode_page(*page), pages) if len(sizes) == 1 else []
    if len({pixels.shape for pixels in slices}) != 1:
        raise ScanError("The images differ in size, so they are not the slices of one study.")
    return build_scan(np.stack(slices))


def read_longest_side(path: Path) -> int:
    return max(read_shape(path)[1:])


def read_shape(path: Path) -> tuple[int, int, int]:
    """Return (pages, rows, columns) from the header, before any EXIF rotation."""
    with _open_image(path) as file:
        return _count_pages(file), file.height, file.width


def read_mask_pages(path: Path) -> Volume:
    """Read the pages of a mask image. A palette image gives its indices, not its colours."""
    with _open_image(path) as file:
        return extract_pages(file, palette_indices=True)


def extract_pages(image: Pillow.Image, *, palette_indices: bool) -> Volume:
    """Decode all pages of a TIFF, or the current frame of any other image, and restore its current frame."""
    limits.check_size(_count_pages(image), image.height, image.width)
    pages, current_page = [], image.tell()
    with _translate_decode_errors():
        for page in range(_count_pages(image)) if _count_pages(image) > 1 else [current_page]:
            image.seek(page)
            pages.append(_convert_to_display_pixels(image, palette_indices))
        image.seek(current_page)
    if len({page.shape for page in pages}) > 1:
        raise ScanError("The pages of the image differ in size.")
    return np.stack(pages)


def decode_page(path: Path, page: int = 0) -> Image:
    with _open_image(path) as file:
        file.seek(page)
        return _convert_to_display_pixels(file, palette_indices=False)


def _convert_to_display_pixels(file: Pillow.Image, palette_indices: bool) -> Image:
    """Convert to grayscale, applying the EXIF orientation and compositing transparency onto black."""
    limits.check_size(1, file.height, file.width)
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")) or (palette_indices and image.mode == "P"):
        return np.asarray(image)
    if image.has_transparency_data:
        image = Pillow.alpha_composite(Pillow.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("L"))


def _count_pages(file: Pillow.Image) -> int:
    return getattr(file, "n_frames", 1) if file.format == "TIFF" else 1


@contextmanager
def _open_image(path: Path) -> Iterator[Pillow.Image]:
    # Given a path, Pillow maps a raw TIFF into memory, and scrambles it if it has a rotation tag.
    with _translate_decode_errors(), path.open("rb") as stream:
        # `limits.MAX_PIXELS` is lower than the threshold of Pillow's DecompressionBombWarning.
        with suppress_warnings("PIL"):
            file = Pillow.open(stream, formats=FORMATS)
        with file:
            yield file


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except Pillow.DecompressionBombError:
        raise ScanError(limits.TOO_MANY_PIXELS_MESSAGE) from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        raise ScanError("The image is truncated or damaged. Save or copy it again.") from error
