"""An image that is already in memory."""

from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from qulymph.errors import QulymphError
from qulymph.slides.readers.base import SlideReader
from qulymph.slides.slide import MAX_IMAGE_MPP, MIN_MPP, Frame, Slide


class ArrayReader(SlideReader):
    """Reads a copy of an RGB array, so that later changes cannot invalidate `content_digest`."""

    def __init__(self, rgb: NDArray[np.uint8], mpp: float) -> None:
        self._rgb = rgb.copy()
        self.level_sizes = [(rgb.shape[1], rgb.shape[0])]
        self.mpp = mpp, mpp
        self.content_digest = xxhash.xxh3_128_hexdigest(self._rgb.data)

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return a (height, width, 3) view of the array."""
        return self._rgb[y : y + height, x : x + width]

    def close(self) -> None:
        """Release the array."""
        del self._rgb


def open_array(rgb: ArrayLike, mpp: float) -> Slide:
    """Return a `Slide` of a (height, width, 3) uint8 RGB array, or of a Pillow image in RGB.

    `mpp` is the pixel size in µm. Analyses are cached by the pixel values, as those of a file are
    by its content. Raises QulymphError for another shape or data type.
    """
    pixels = np.asarray(rgb)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8 or not pixels.size:
        raise QulymphError(
            f"rgb has the shape {pixels.shape} and the data type {pixels.dtype}; "
            "give a (height, width, 3) array of uint8."
        )
    if not MIN_MPP <= mpp <= MAX_IMAGE_MPP:
        raise QulymphError(f"mpp is {mpp}; give {MIN_MPP} to {MAX_IMAGE_MPP} µm per pixel.")
    reader = ArrayReader(pixels, float(mpp))
    return Slide(Path("<array>"), reader, Frame.from_reader(reader), reader.mpp)
