"""TIFF files that converters and viewers export, read with tifffile."""

import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.readers.base import (
    MAX_DECODED_PIXELS,
    SlideReader,
    convert_tiff_pixels,
    get_decoder_version,
)
from qulymph.slides.readers.focus import select_plane
from qulymph.slides.readers.missing_tiles import read_filled_region
from qulymph.slides.readers.tiff_segments import find_missing_tiles
from qulymph.slides.readers.tiff_series import find_scan_series
from qulymph.slides.readers.tiff_tags import read_declared_mpp, validate_series


class ExportedTiffReader(SlideReader):
    """Reads OME-TIFF, ImageJ TIFF and untiled TIFF.

    tiffslide supports neither their pixel sizes nor planar colour, always reads the first series,
    and would decode an entire strip for every patch.
    """

    def __init__(self, path: Path, z_index: int | None = None) -> None:
        import tifffile

        with ExitStack() as stack:
            tiff = stack.enter_context(tifffile.TiffFile(path))
            series_index = find_scan_series(tiff)
            series: Any = tiff.series[series_index]
            validate_series(path, series)
            if series.axes.removeprefix("Z") not in ("YXS", "SYX"):
                raise NotImplementedError(f"it has the axes {series.axes}")
            self.mpp = read_declared_mpp(tiff, series_index)
            self.level_sizes = [(level.sizes["X"], level.sizes["Y"]) for level in series.levels]
            self.z_count = series.sizes.get("Z", 1)
            self._is_planar = series.axes.endswith("SYX")
            self._levels = series.levels
            self._arrays_by_level: dict[int, Any] = {}
            self._loaded_z_index = 0
            self._lock = threading.Lock()
            self._resources = stack  # Selecting a plane already opens Zarr stores.
            self.z_index = select_plane(self._read_plane, self.z_count, self.level_sizes, z_index)
            self._grids = [find_missing_tiles(level[self.z_index]) for level in series.levels]
            self.version = (*get_decoder_version("tifffile", "imagecodecs"), self.z_index)
            self._resources = stack.pop_all()

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels of plane `z_index`, with missing tiles filled."""
        read_level = partial(self._read_plane, self.z_index)
        return read_filled_region(read_level, self._grids, level, x, y, width, height)

    def close(self) -> None:
        """Release the decoded levels and close the file."""
        self._arrays_by_level.clear()
        self._resources.close()

    def _open_array(self, page: Any) -> Any:
        """Return `page` decoded if it is untiled and small enough, or else as a lazy Zarr array."""
        import zarr

        if not page.keyframe.is_tiled and page.size <= 3 * MAX_DECODED_PIXELS:
            return page.asarray()
        return zarr.open_array(self._resources.enter_context(page.aszarr()), mode="r")

    def _read_plane(
        self, z_index: int, level: int, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        with self._lock:
            if z_index != self._loaded_z_index:  # Only one plane is in memory at a time.
                self._arrays_by_level = {}
                self._loaded_z_index = z_index
            if level not in self._arrays_by_level:
                self._arrays_by_level[level] = self._open_array(self._levels[level][z_index])
            array = self._arrays_by_level[level]
        if self._is_planar:
            pixels = array[:, y : y + height, x : x + width].transpose(1, 2, 0)
        else:
            pixels = array[y : y + height, x : x + width]
        return convert_tiff_pixels(pixels, self._levels[level].keyframe)
