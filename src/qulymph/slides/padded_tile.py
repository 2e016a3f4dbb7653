"""Reading the pixels of a tile with a halo around it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP, Tile

# Wider than a large nucleus plus the network's receptive field, so that a nucleus on a tile
# boundary is complete and identical in both tiles.
_HALO_PX = 48
STRIDE_PX = 24


class PaddedTile(NamedTuple):
    """The pixels of a tile and its halo, at ANALYSIS_MPP."""

    slide: Slide
    tile: Tile
    rgb: NDArray[np.uint8]
    """(height, width, 3); both sizes are multiples of STRIDE_PX."""
    origin_px: NDArray[np.int64]
    """The x and y of the top left corner of `rgb` in the slide's frame."""
    valid_size_px: NDArray[np.float64]
    """The width and height of the part of `rgb` that lies on the slide."""


def read_padded_tile(slide: Slide, tile: Tile) -> PaddedTile:
    """Read `tile` with its halo, aligned to STRIDE_PX.

    The alignment gives a pixel the same phase relative to the network's stride in every tile.
    """
    slide_size_px = slide.size_um / ANALYSIS_MPP
    start_px = np.maximum(np.array(tile[:2]) - _HALO_PX, 0) // STRIDE_PX * STRIDE_PX
    end_px = np.minimum(np.array(tile[2:]) + _HALO_PX, slide_size_px)
    width, height = (np.ceil((end_px - start_px) / STRIDE_PX).astype(int) * STRIDE_PX).tolist()
    rgb = slide.read_region(start_px[0], start_px[1], width, height, ANALYSIS_MPP)
    valid_size_px = np.minimum((width, height), slide_size_px - start_px)
    return PaddedTile(slide, tile, rgb, start_px, valid_size_px)
