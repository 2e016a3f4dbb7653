"""Making tifffile raise on damaged tiles and strips, and convert their colours."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qulymph.slides.readers.codestreams import is_untransformed_jpeg2000, require_intact_jpeg
from qulymph.slides.readers.missing_tiles import TileGrid

JPEG_COMPRESSIONS = (7, 33007, 34892)
JPEG2000_COMPRESSIONS = (33003, 33004, 33005, 34712)


def _require_full_length(page: Any, data: bytes, decoded: Any) -> None:
    """Raise for a truncated tile or strip, which tifffile pads with black and only logs."""
    from tifffile import TIFF

    pixels, (_, _, top, left, _), (_, rows, columns, samples) = decoded
    # Padding ends in a zero, so only such segments are decompressed again to be measured.
    if page.compression not in TIFF.IMAGE_COMPRESSIONS and not pixels.flat[-1]:
        pixel_count = min(rows, page.imagelength - top) * min(columns, page.imagewidth - left)
        if len(TIFF.DECOMPRESSORS[page.compression](data)) < pixel_count * samples:
            raise ValueError("a tile or strip is truncated")


def _convert_ycbcr(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(pixels[0], "YCbCr").convert("RGB"))[None]


def install_checked_decoder(page: Any) -> None:
    """Wrap `page.decode`, which decodes each tile or strip, with validation and conversion."""
    decode = page.decode
    # Aperio's code 33003 means YCbCr, regardless of the tag. Bio-Formats uses it for RGB.
    is_ycbcr_jpeg2000 = page.compression in JPEG2000_COMPRESSIONS and (
        page.photometric.name == "YCBCR" or (page.compression == 33003 and not page.parent.is_ome)
    )

    def decode_checked(data: bytes | None, index: int, **options: Any) -> Any:
        decoded = decode(data, index, **options)
        if data is None:
            return decoded
        data = bytes(data)
        _require_full_length(page, data, decoded)
        if page.compression in JPEG_COMPRESSIONS and not options.get("jpegheader"):
            tables = options.get("jpegtables")
            require_intact_jpeg(tables[:-2] + data[2:] if tables else data)
        if is_ycbcr_jpeg2000 and decoded[0].shape[-1] == 3 and is_untransformed_jpeg2000(data):
            return _convert_ycbcr(decoded[0]), *decoded[1:]
        return decoded

    page.decode = decode_checked


def find_missing_tiles(page: Any) -> TileGrid:
    """Return the tile grid of `page`, in which an untiled page is a single tile.

    A tile is missing if any of its colour planes is.
    """
    layout = page.keyframe
    level_size = layout.imagewidth, layout.imagelength
    if not layout.is_tiled:
        return TileGrid(level_size, level_size, np.zeros((1, 1), bool))
    tile_size = layout.tilewidth, layout.tilelength
    column_count, row_count = -(-np.array(level_size) // tile_size)
    is_missing = (np.array(page.databytecounts) == 0) | (np.array(page.dataoffsets) == 0)
    is_missing = is_missing[: np.prod(layout.chunked)].reshape(-1, row_count, column_count)
    return TileGrid(level_size, tile_size, is_missing.any(0))
