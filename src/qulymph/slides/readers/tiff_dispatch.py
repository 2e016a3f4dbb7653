"""Selecting the reader of a TIFF file.

OpenSlide, which QuPath uses too, is the reference. tiffslide reads what OpenSlide cannot, and the
layouts for which the differential tests show equal pixels: it takes less than half the time,
and does not interpolate reduced levels.
"""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from qulymph.slides.readers.base import NotRgbError, SlideReader, TruncatedFileError
from qulymph.slides.readers.codestreams import has_subsampled_chroma
from qulymph.slides.readers.exported_tiff import ExportedTiffReader
from qulymph.slides.readers.scanner import OpenSlideReader, TiffReader
from qulymph.slides.readers.tiff_segments import JPEG_COMPRESSIONS, find_missing_tiles
from qulymph.slides.readers.tiff_series import find_scan_series, require_single_scan
from qulymph.slides.readers.tiff_tags import read_declared_mpp, require_complete_page

_OPENSLIDE_COMPRESSIONS = (1, 5, 7, 8, 32773, 32946, 33003, 33005, 50000)
"""None, LZW, JPEG, Deflate, PackBits, Deflate, Aperio's two JPEG 2000 codes and Zstandard."""


def _is_rgb_jpeg_with_jfif_marker(page: Any) -> bool:
    """Return whether `page` has RGB JPEG tiles with a JFIF marker, which implies YCbCr.

    tifffile follows the marker, and OpenSlide follows the photometric tag.
    """
    if page.compression not in JPEG_COMPRESSIONS or page.photometric.name != "RGB":
        return False
    if page.planarconfig != 1 or not any(page.databytecounts):
        return False
    index = next(index for index, length in enumerate(page.databytecounts) if length)
    page.parent.filehandle.seek(page.dataoffsets[index])
    jpeg = page.parent.filehandle.read(page.databytecounts[index])
    # Subsampled components are chroma, regardless of the tag.
    return jpeg[6:10] == b"JFIF" and not has_subsampled_chroma(jpeg)


def _is_complete_standard_jpeg(page: Any) -> bool:
    """Return whether tiffslide and OpenSlide decode the tiled `page` to the same pixels."""
    return (
        page.compression in JPEG_COMPRESSIONS
        and all(page.databytecounts)
        and not _is_rgb_jpeg_with_jfif_marker(page)
    )


def _open_scanner_file(path: Path, tiff: Any, vendor: str) -> SlideReader:
    """Open a file that OpenSlide detects as the format of `vendor`."""
    require_single_scan(tiff, vendor)
    for page in tiff.pages:
        if page.is_tiled:
            require_complete_page(path, page)
    first_page = tiff.pages.first
    if first_page.samplesperpixel < 3 or first_page.bitspersample != 8:
        raise NotRgbError(path)
    if first_page.compression not in _OPENSLIDE_COMPRESSIONS:
        return TiffReader(path)
    reference = OpenSlideReader(path)
    if vendor == "leica":
        with suppress(Exception), closing(TiffReader(path)) as legacy_reader:
            reference.legacy_bounds = legacy_reader.bounds
    elif vendor != "philips":
        reference.legacy_bounds = 0, 0, *reference.level_sizes[0]
    if vendor == "aperio" and all(
        _is_complete_standard_jpeg(page) for page in tiff.pages if page.is_tiled
    ):
        with suppress(Exception):  # tiffslide cannot parse a description in every locale.
            reader = TiffReader(path)
            if reader.level_sizes == reference.level_sizes:
                reference.close()
                return reader
            reader.close()
    if reference.mpp is None:
        with suppress(Exception):  # tifffile cannot parse a description in every locale.
            reference.mpp = read_declared_mpp(tiff, 0)
    return reference


def _open_generic_tiff(path: Path, tiff: Any, z_index: int | None) -> SlideReader:
    """Open a file whose first page is tiled, and is the scan."""
    series = tiff.series[0]
    page = series.keyframe
    level_pages = [level[0] for level in series.levels]
    for level_page in level_pages:
        require_complete_page(path, level_page)
    needs_colour_conversion = page.photometric.name == "SEPARATED" or (
        page.photometric.name == "YCBCR" and "JP" not in page.compression.name
    )
    reader: SlideReader
    if (needs_colour_conversion and page.bitspersample == 8) or _is_rgb_jpeg_with_jfif_marker(page):
        reader = OpenSlideReader(path, list(map(find_missing_tiles, level_pages)))
        reader.mpp = read_declared_mpp(tiff, 0)
    elif series.axes == "YXS" and isinstance(page.tags.valueof("ImageDescription", ""), str):
        reader = TiffReader(path)
    else:
        reader = ExportedTiffReader(path, z_index)
    if find_missing_tiles(page).is_missing.any():
        from openslide import OpenSlideError

        # Without OpenSlide, as for JPEG 2000, QuPath does not crop the image.
        with suppress(OpenSlideError), closing(OpenSlideReader(path)) as reference:
            reader.bounds = reference.bounds
        reader.legacy_bounds = 0, 0, *reader.level_sizes[0]
        reader.has_implicit_bounds = reader.bounds is not None
    return reader


def open_tiff(path: Path, z_index: int | None) -> SlideReader:
    """Open any TIFF-based file with the reader that suits its vendor and layout."""
    from openslide import OpenSlide
    from tifffile import TiffFile

    with TiffFile(path) as tiff:
        if not tiff.pages or not any(tiff.pages.first.databytecounts):
            raise TruncatedFileError(path)
        vendor = OpenSlide.detect_format(path)
        if tiff.is_ome or tiff.is_imagej:
            return ExportedTiffReader(path, z_index)
        if vendor not in (None, "generic-tiff"):
            return _open_scanner_file(path, tiff, vendor)
        if tiff.is_ndpi or tiff.is_scn or tiff.is_philips or tiff.is_bif:
            # OpenSlide detects these by the same tags, unless the chain of directories is broken.
            raise TruncatedFileError(path)
        if not tiff.pages.first.is_tiled:
            return TiffReader(path) if tiff.is_svs else ExportedTiffReader(path, z_index)
        if vendor is None and tiff.is_svs:
            raise TruncatedFileError(path)
        if find_scan_series(tiff) != 0:
            return ExportedTiffReader(path, z_index)
        return _open_generic_tiff(path, tiff, z_index)
