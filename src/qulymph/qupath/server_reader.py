"""Reading pixels from QuPath's image server, for entries that no native reader reproduces."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qulymph.qupath.builders import Builder, compute_variant
from qulymph.qupath.jvm import load_java_class, load_plugin_class, start_qupath
from qulymph.slides.readers.base import NotRgbError, SlideReader, convert_decoder_error
from qulymph.slides.readers.focus import select_plane

_REVISION = 1
"""Increment with any change to the pixels that PixelReader.groovy returns."""


class ServerReader(SlideReader):
    """Adapts a QuPath ImageServer, and starts the JVM if necessary.

    `z_index` selects the plane of a Z-stack; None selects the sharpest.
    """

    def __init__(self, builder: Builder, path: Path, z_index: int | None = None) -> None:
        self.variant = compute_variant(builder)
        reader_class = load_plugin_class("PixelReader")
        try:
            self._pixel_reader = reader_class(json.dumps(builder))
        except load_java_class("java.lang.Throwable") as error:
            raise convert_decoder_error(path, error) from error
        try:
            if not self._pixel_reader.isRgb():
                raise NotRgbError(path)
            self.level_sizes = [
                (int(width), int(height)) for width, height in self._pixel_reader.getLevelSizes()
            ]
            mpp_x, mpp_y = map(float, self._pixel_reader.getPixelSize())
            self.mpp = (mpp_x, mpp_y) if mpp_x > 0 and mpp_y > 0 else None
            self.z_count = int(self._pixel_reader.getPlaneCount())
            self.z_index = select_plane(self._read_plane, self.z_count, self.level_sizes, z_index)
        except BaseException:
            self.close()
            raise
        # A pyramid that QuPath adds leaves `variant` as it is, but changes the coarse pixels.
        self.version = _REVISION, start_qupath(), self.level_sizes, self.z_index

    def _read_plane(
        self, z_index: int, level: int, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        packed = np.asarray(
            self._pixel_reader.readRegion(level, x, y, width, height, z_index), "<i4"
        )
        # The bytes of a little-endian ARGB integer are blue, green, red and alpha.
        return np.ascontiguousarray(packed.view(np.uint8).reshape(height, width, 4)[..., 2::-1])

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels of plane `z_index`."""
        return self._read_plane(self.z_index, level, x, y, width, height)

    def close(self) -> None:
        """Close the image server."""
        self._pixel_reader.close()
