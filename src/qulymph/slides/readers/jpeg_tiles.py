"""Reading a level of JPEG tiles in the calling thread.

tiffslide passes every tile through Zarr's one event loop, which serialises the worker threads.
"""

from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from qulymph.slides.readers.tiff_segments import find_missing_tiles

_JPEG_COMPRESSION = 7
_CACHE_BYTES = 24_000_000
"""Per level. Adjacent patches share tiles."""


def has_rgb_jpeg_tiles(page: Any) -> bool:
    """Return whether `JpegTileLevel` can read `page`."""
    layout = page.keyframe
    return bool(
        layout.is_tiled
        and layout.compression == _JPEG_COMPRESSION
        and layout.axes == "YXS"
        and layout.samplesperpixel == 3
        and layout.jpegheader is None
    )


class JpegTileLevel:
    """The pixels of a TIFF `page` that has passed `validate_series`. Thread-safe."""

    def __init__(self, page: Any) -> None:
        self._page = page
        self._grid = find_missing_tiles(page)
        page.parent.filehandle.set_lock(True)
        tile_width, tile_height = self._grid.tile_size
        self._tile_shape = tile_height, tile_width, 3
        capacity = _CACHE_BYTES // (tile_height * tile_width * 3)
        self._get_tile = lru_cache(capacity)(self._decode_tile)

    def read_region(self, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels, which are black in missing tiles."""
        pixels = np.zeros((height, width, 3), np.uint8)
        tile_width, tile_height = self._grid.tile_size
        row_count, column_count = self._grid.is_missing.shape
        rows, columns = self._grid.find_tiles(x, y, width, height)
        for row, column in product(range(row_count)[rows], range(column_count)[columns]):
            if self._grid.is_missing[row, column]:
                continue
            left, top = column * tile_width - x, row * tile_height - y
            tile = self._get_tile(row * column_count + column)
            source = tile[max(-top, 0) : height - top, max(-left, 0) : width - left]
            pixels[max(top, 0) : top + tile_height, max(left, 0) : left + tile_width] = source
        return pixels

    def clear_cache(self) -> None:
        """Release the decoded tiles."""
        self._get_tile.cache_clear()

    def _decode_tile(self, index: int) -> NDArray[np.uint8]:
        page = self._page
        file = page.parent.filehandle
        with file.lock:
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index])
        tables = page.jpegtables
        if page.keyframe.photometric.name == "YCBCR":
            # One pass decodes and validates. On any warning, the checked decoder decides.
            with suppress(ValueError):
                jpeg = tables[:-2] + data[2:] if tables else data
                buffer = np.empty(self._tile_shape, np.uint8)
                tile = np.asarray(simplejpeg.decode_jpeg(jpeg, buffer=buffer), np.uint8)
                if tile.shape == self._tile_shape:
                    return tile
        decoded, _, _ = page.keyframe.decode(data, index, jpegtables=tables, _fullsize=True)
        return np.asarray(decoded, np.uint8).reshape(self._tile_shape)
