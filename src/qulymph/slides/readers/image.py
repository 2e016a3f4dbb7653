"""JPEG, PNG and BMP images, read with Pillow."""

import warnings
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qulymph.slides.readers.base import (
    MAX_DECODED_PIXELS,
    ImageTooLargeError,
    NotRgbError,
    SlideReader,
    composite_on_white,
    get_decoder_version,
)
from qulymph.slides.readers.codestreams import require_intact_jpeg
from qulymph.slides.readers.scan_selection import MultipleImagesError


def _load_jpeg(path: Path, image: Image.Image) -> None:
    try:
        image.load()
    finally:
        # Pillow reports every libjpeg error, even a failed allocation, as "broken data stream".
        require_intact_jpeg(path.read_bytes(), allow_extraneous_bytes=True)


def _require_all_png_rows(path: Path, image: Image.Image) -> None:
    """Raise if the compressed data ends early. Pillow leaves such rows zero, but libpng fails."""
    last_rows = np.asarray(image.crop((0, max(image.height - 2, 0), *image.size)))
    if all(row.any() for row in last_rows):
        return
    if cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE) is None:
        raise ValueError("the PNG data ends before the last row")


def _decode_image(path: Path, image: Image.Image) -> NDArray[np.uint8]:
    """Validate `image`, which was opened from `path`, and return its RGB pixels."""
    if image.width * image.height > MAX_DECODED_PIXELS:
        raise ImageTooLargeError(path)
    if Image.getmodebase(image.mode) == "L":
        raise NotRgbError(path)
    if image.format in ("JPEG", "MPO"):  # The additional frames of an MPO file are previews.
        _load_jpeg(path, image)
    elif getattr(image, "n_frames", 1) > 1:
        raise MultipleImagesError
    elif image.format == "PNG":
        _require_all_png_rows(path, image)
    return composite_on_white(image.convert("RGBA" if image.has_transparency_data else "RGB"))


class PlainReader(SlideReader):
    """Reads formats without random access, by decoding the entire image on opening.

    As in QuPath's ImageJ reader, neither EXIF orientation nor an ICC profile is applied.
    """

    def __init__(self, path: Path, z_index: int | None = None) -> None:
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
                self._rgb = _decode_image(path, image)
                self.level_sizes = [image.size]
        except Image.DecompressionBombError as error:
            raise ImageTooLargeError(path) from error
        self.version = get_decoder_version("pillow")

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return a (height, width, 3) view of the decoded image."""
        return self._rgb[y : y + height, x : x + width]

    def close(self) -> None:
        """Release the decoded image."""
        del self._rgb
