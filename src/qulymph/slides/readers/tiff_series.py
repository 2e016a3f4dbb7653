"""Finding the scan among the series of a TIFF file, and rejecting files with several."""

import re
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.readers.scan_selection import (
    MultipleImagesError,
    StoredImage,
    is_downsampled_copy,
    select_scan,
)
from qulymph.slides.readers.tiff_tags import read_declared_mpp

_PREVIEW_NAME = re.compile(r"(slide )?(label|macro|overview|thumbnail|preview)( image)?", re.I)
_NDPI_MAGNIFICATION_TAG = 65421
_NDPI_FOCAL_PLANE_TAG = 65424


def _to_stored_image(page: Any, mpp: float | None = None) -> StoredImage:
    def read_region(x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        import zarr

        with page.aszarr() as store:
            ranges = {"Y": slice(y, y + height), "X": slice(x, x + width)}
            selection = tuple(ranges.get(axis, slice(None)) for axis in page.axes)
            pixels = np.asarray(zarr.open_array(store, mode="r")[selection])
        return np.atleast_3d(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels)

    return StoredImage((page.imagewidth, page.imagelength), mpp, read_region)


def _is_marked_as_preview(series: Any) -> bool:
    page = series.keyframe
    names = series.name, page.description, page.tags.valueof("PageName", "")
    return page.is_reduced or any(_PREVIEW_NAME.fullmatch(str(name).strip()) for name in names)


def find_scan_series(tiff: Any) -> int:
    """Return the index of the scan's series. Raise MultipleImagesError if there is a second."""
    all_series = tiff.series
    indices = [
        index for index, series in enumerate(all_series) if not _is_marked_as_preview(series)
    ]
    if not indices:
        indices = [0]
    images = []
    for index in indices:
        mpp = read_declared_mpp(tiff, index)
        images.append(_to_stored_image(all_series[index].keyframe, mpp[0] if mpp else None))
    scan_index = indices[select_scan(images)]
    series = all_series[scan_index]
    # Pages of one shape are one series, with an axis I or Q.
    if set(series.axes) & set("IQ"):
        raise MultipleImagesError
    # tifffile treats any page of a suitable shape as a pyramid level.
    for source, page in pairwise(level.keyframe for level in series.levels):
        is_tagged_as_level = page.is_reduced or page.is_subifd
        if not is_tagged_as_level and not is_downsampled_copy(
            _to_stored_image(page), _to_stored_image(source)
        ):
            raise MultipleImagesError
    return scan_index


def require_single_scan(tiff: Any, vendor: str) -> None:
    """Raise for a scanner's file of which OpenSlide would read one plane or scan of several."""
    plane_count = 1
    if vendor == "hamamatsu":
        levels = [page for page in tiff.pages if page.tags.valueof(_NDPI_MAGNIFICATION_TAG, 0) > 0]
        plane_count = len({page.tags.valueof(_NDPI_FOCAL_PLANE_TAG, 0) for page in levels})
    elif vendor == "leica":
        dimensions = ElementTree.fromstring(tiff.pages.first.description).findall(".//{*}dimension")
        plane_count = len({dimension.get("z", "0") for dimension in dimensions})
    elif vendor == "aperio":
        plane_count = tiff.pages.first.imagedepth
        sizes = [(page.imagewidth, page.imagelength) for page in tiff.pages if page.is_tiled]
        for (width, height), (next_width, next_height) in pairwise(sizes):
            expected_height = height * next_width / width
            if next_width >= width or abs(next_height - expected_height) > 0.02 * next_height + 2:
                raise NotImplementedError("it contains several images or focal planes")
    if plane_count > 1:
        raise NotImplementedError(f"it is a Z-stack of {plane_count} focal planes")
