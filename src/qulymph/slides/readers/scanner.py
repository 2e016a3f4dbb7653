"""Slides in scanners' native formats, read with tiffslide and OpenSlide."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.slides.readers.base import (
    SlideReader,
    composite_on_white,
    convert_tiff_pixels,
    get_decoder_version,
)
from qulymph.slides.readers.jpeg_tiles import JpegTileLevel, has_rgb_jpeg_tiles
from qulymph.slides.readers.missing_tiles import TileGrid, read_filled_region
from qulymph.slides.readers.tiff_segments import find_missing_tiles
from qulymph.slides.readers.tiff_tags import read_declared_mpp, validate_series

SYNTHETIC_DESCRIPTION = "qulymph synthetic slide"
"""The TIFF ImageDescription that identifies a generated slide."""


class _ScannerReader(SlideReader):
    """The base of the readers whose library has OpenSlide's API."""

    _grids: Sequence[TileGrid] = ()
    """One for each level; empty if the library itself fills missing tiles."""

    @abstractmethod
    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return a region as the library decodes it, without filling missing tiles."""

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels, with missing tiles filled."""
        if not self._grids:
            return self._read_level(level, x, y, width, height)
        return read_filled_region(self._read_level, self._grids, level, x, y, width, height)

    def _load_properties(self, slide: Any, prefix: str) -> None:
        """Set the sizes, pixel size and bounds from the properties that start with `prefix`."""
        properties = slide.properties
        self.level_sizes = slide.level_dimensions
        mpp_x, mpp_y = (float(properties.get(f"{prefix}.mpp-{axis}") or 0) for axis in "xy")
        self.mpp = (mpp_x, mpp_y) if mpp_x > 0 and mpp_y > 0 else None
        bounds = [properties.get(f"{prefix}.bounds-{key}") for key in ("x", "y", "width", "height")]
        if None not in bounds and int(bounds[2]) > 0:
            x, y, width, height = map(int, bounds)
            self.bounds = x, y, width, height
        self.is_synthetic = properties.get("tiff.ImageDescription") == SYNTHETIC_DESCRIPTION


class TiffReader(_ScannerReader):
    """Reads generic tiled TIFF and SVS with tiffslide, or directly if the tiles are JPEG."""

    def __init__(self, path: Path) -> None:
        from tiffslide import TiffSlide

        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            # A file object, because tiffslide would parse a name such as "a::b.tif" as a URL.
            file = stack.enter_context(path.open("rb"))
            self._slide = stack.enter_context(TiffSlide(file))
            self._load_properties(self._slide, "tiffslide")
            tiff = self._slide.ts_tifffile
            series = tiff.series[self._slide.properties["tiffslide.series-index"]]
            validate_series(path, series)
            self._page = series.keyframe
            self._jpeg_levels: list[JpegTileLevel] = []
            # An SCN file's levels are a canvas, on which its images' tiles are offset.
            if not tiff.is_scn:
                pages = [level[0] for level in series.levels]
                self._grids = list(map(find_missing_tiles, pages))
                if all(map(has_rgb_jpeg_tiles, pages)):
                    self._jpeg_levels = list(map(JpegTileLevel, pages))
            self.version = get_decoder_version("tiffslide", "tifffile", "imagecodecs")
            if "tiff.XResolution" in self._slide.properties:
                self.mpp = read_declared_mpp(tiff, 0)
            self._resources = stack.pop_all()

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        if self._jpeg_levels:
            return self._jpeg_levels[level].read_region(x, y, width, height)
        # tiffslide takes a level 0 position, and rounds it down to a pixel of `level`.
        downsample = self._slide.level_downsamples[level]
        epsilon = 1e-6 if level > 0 else 0.0
        origin = math.ceil(x * downsample + epsilon), math.ceil(y * downsample + epsilon)
        pixels = self._slide.read_region(origin, level, (width, height), as_array=True)
        return convert_tiff_pixels(np.asarray(pixels), self._page)

    def close(self) -> None:
        """Release the decoded tiles and close the file."""
        for level in self._jpeg_levels:
            level.clear_cache()
        self._resources.close()


class OpenSlideReader(_ScannerReader):
    """Reads any format that OpenSlide supports.

    Pass `grids` for a generic TIFF, whose missing tiles OpenSlide leaves blank at every level.
    """

    def __init__(self, path: Path, grids: Sequence[TileGrid] = ()) -> None:
        from openslide import OpenSlide

        if path.suffix.lower() == ".mrxs" and not path.with_suffix("").is_dir():
            raise QulymphError(
                f"{path} is only a preview; copy its data directory {path.stem} beside it."
            )
        self._slide = OpenSlide(path)
        self._load_properties(self._slide, "openslide")
        if grids:
            # OpenSlide treats a tiled label as a level, and omits levels not tagged as reduced.
            grids_by_size = {grid.level_size: grid for grid in grids}
            self.level_sizes = list(takewhile(lambda size: size in grids_by_size, self.level_sizes))
            self._grids = [grids_by_size[size] for size in self.level_sizes]
        self.version = get_decoder_version("openslide-bin", "openslide-python")

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        # OpenSlide takes a level 0 position, and interpolates unless it is a pixel of `level`.
        downsample = self._slide.level_downsamples[level]
        origin = round(x * downsample), round(y * downsample)
        return composite_on_white(self._slide.read_region(origin, level, (width, height)))

    def close(self) -> None:
        """Close the file."""
        self._slide.close()
