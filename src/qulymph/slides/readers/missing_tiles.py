"""Rendering the tiles that a sparse pyramid omits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

type LevelReader = Callable[[int, int, int, int, int], NDArray[np.uint8]]
"""Returns RGB pixels for (level, x, y, width, height)."""

_MAX_SOURCE_PX = 2048


@dataclass(frozen=True)
class TileGrid:
    """The tiles of one pyramid level. Sizes are width and height, in pixels of that level."""

    level_size: tuple[int, int]
    tile_size: tuple[int, int]
    is_missing: NDArray[np.bool_]
    """Indexed by row and column."""

    def find_tiles(self, x: int, y: int, width: int, height: int) -> tuple[slice, slice]:
        """Return the rows and columns of the tiles that intersect a region."""
        tile_width, tile_height = self.tile_size
        return (
            slice(y // tile_height, -(-(y + height) // tile_height)),
            slice(x // tile_width, -(-(x + width) // tile_width)),
        )


def _scale_region(region: Sequence[int], source: TileGrid, target: TileGrid) -> list[int]:
    """Return the x, y, width and height in `target` of a region of `source`."""
    scale = np.divide(target.level_size, source.level_size)
    start = np.minimum((region[:2] * scale).round(), np.subtract(target.level_size, 1))
    end = (np.add(region[:2], region[2:]) * scale).round().clip(start + 1, target.level_size)
    return [*map(int, start), *map(int, end - start)]


def _render_region(
    read_level: LevelReader, grids: Sequence[TileGrid], level: int, region: Sequence[int]
) -> NDArray[np.uint8]:
    """Return a region downsampled from the next finer level, or white if level 0 has no data."""
    x, y, width, height = region
    footprint = grids[0].find_tiles(*_scale_region(region, grids[level], grids[0]))
    if level == 0 or grids[0].is_missing[footprint].all():
        return np.full((height, width, 3), 255, np.uint8)
    source = _scale_region(region, grids[level], grids[level - 1])
    if source[2] * source[3] > _MAX_SOURCE_PX**2 and height > 1:
        halves = (x, y, width, height // 2), (x, y + height // 2, width, height - height // 2)
        return np.vstack([_render_region(read_level, grids, level, half) for half in halves])
    pixels = read_filled_region(read_level, grids, level - 1, *source)
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def read_filled_region(
    read_level: LevelReader, grids: Sequence[TileGrid], level: int, *region: int
) -> NDArray[np.uint8]:
    """Return `read_level(level, *region)` with its missing tiles rendered from finer levels.

    Decoders return black or transparent pixels for them. Black suppresses the adjacent nuclei,
    and a blank tile in a reduced level hides level 0's tissue from tissue detection.
    """
    x, y, width, height = region
    pixels = read_level(level, x, y, width, height)
    grid = grids[level]
    rows, columns = grid.find_tiles(x, y, width, height)
    missing_tiles = np.argwhere(grid.is_missing[rows, columns]) + (rows.start, columns.start)
    if len(missing_tiles):
        pixels = pixels.copy()
    for origin in missing_tiles[:, ::-1] * grid.tile_size:
        left, top = np.maximum(origin, (x, y)).tolist()
        right, bottom = np.minimum(origin + grid.tile_size, (x + width, y + height)).tolist()
        pixels[top - y : bottom - y, left - x : right - x] = _render_region(
            read_level, grids, level, (left, top, right - left, bottom - top)
        )
    return pixels
