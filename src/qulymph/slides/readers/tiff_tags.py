"""Validating the tags of a TIFF file, and reading its pixel size from them."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from qulymph.slides.readers.base import (
    MAX_DECODED_PIXELS,
    ImageTooLargeError,
    NotRgbError,
    TruncatedFileError,
)
from qulymph.slides.readers.tiff_segments import install_checked_decoder

_MAX_PLAUSIBLE_MPP = 10.0
"""A coarser value is a print resolution, such as 72 or 300 dpi, and not the specimen's scale."""
_MICRONS_PER_UNIT = {
    "nm": 1e-3,
    **dict.fromkeys(("µm", "μm", "um", "\\u00B5m", "micron", "microns"), 1.0),
    "mm": 1e3,
    "cm": 1e4,
    "inch": 25_400,
}
_MICRONS_PER_RESOLUTION_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
"""By the value of the ResolutionUnit tag."""


def require_complete_page(path: Path, page: Any) -> None:
    """Raise TruncatedFileError if `page` lacks a tile or strip, or extends beyond the file.

    A tile may have a length of zero, since scanners omit blank tiles. A strip may not.
    """
    lengths = page.databytecounts
    segment_count = len(lengths) if page.keyframe.is_tiled else np.count_nonzero(lengths)
    end_offset = np.add(page.dataoffsets, lengths).max()
    if segment_count < np.prod(page.keyframe.chunked) or end_offset > page.parent.filehandle.size:
        raise TruncatedFileError(path)


def validate_series(path: Path, series: Any) -> None:
    """Raise unless `series` is complete 8-bit RGB, and install its checked decoders."""
    photometric = series.keyframe.photometric.name
    if photometric == "SEPARATED":
        raise NotImplementedError("its colours are CMYK")
    if series.dtype != np.uint8 or photometric not in ("RGB", "YCBCR"):
        raise NotRgbError(path)
    # Only the JPEG and JPEG 2000 decoders convert YCbCr to RGB.
    if photometric == "YCBCR" and "JP" not in series.keyframe.compression.name:
        raise NotImplementedError("its colours are YCbCr")
    if series.is_truncated:
        raise NotImplementedError("it is a stack without a directory for each plane")
    for level in series.levels:
        if np.prod(level.keyframe.chunks, dtype=float) > 3 * MAX_DECODED_PIXELS:
            raise ImageTooLargeError(path)
        for page in level:
            if page is None:
                raise TruncatedFileError(path)
            require_complete_page(path, page)
        install_checked_decoder(level.keyframe)


def _read_ome_mpp(tiff: Any, series_index: int) -> tuple[float, float]:
    """Return the pixel size in the OME-XML description, with zero for a missing value."""
    series = tiff.series[series_index]
    if series.kind != "ome":
        return 0, 0
    pixels = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")[series_index]
    # Resizing tools copy the description of the original image unchanged.
    if int(pixels.get("SizeX", 0)) != series.keyframe.imagewidth:
        return 0, 0
    mpp_x, mpp_y = (
        float(pixels.get(name, "0").replace(",", "."))
        * _MICRONS_PER_UNIT.get(pixels.get(f"{name}Unit", "µm"), 0)
        for name in ("PhysicalSizeX", "PhysicalSizeY")
    )
    return mpp_x, mpp_y


def _read_resolution_mpp(tiff: Any, series_index: int) -> tuple[float, float]:
    """Return the pixel size in the resolution tags, with zero for a missing value.

    The units in an ImageJ description take precedence over the ResolutionUnit tag.
    """
    page = tiff.series[series_index].keyframe
    imagej_metadata = tiff.imagej_metadata or {}
    tag_unit_um = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0)
    x_unit_um = _MICRONS_PER_UNIT.get(imagej_metadata.get("unit", ""), tag_unit_um)
    y_unit_um = _MICRONS_PER_UNIT.get(imagej_metadata.get("yunit", ""), x_unit_um)
    x_resolution, y_resolution = page.resolution
    return (
        x_unit_um / x_resolution if x_resolution else 0,
        y_unit_um / y_resolution if y_resolution else 0,
    )


def read_declared_mpp(tiff: Any, series_index: int) -> tuple[float, float] | None:
    """Return the x and y pixel size of a series in µm, or None if it has no plausible one.

    The OME-XML description takes precedence over the resolution tags.
    """
    for mpp in _read_ome_mpp(tiff, series_index), _read_resolution_mpp(tiff, series_index):
        if 0 < min(mpp) <= max(mpp) < _MAX_PLAUSIBLE_MPP:
            return mpp
    return None
