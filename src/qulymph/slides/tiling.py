"""The patch grid, and the tiles of patches in which nuclei are detected."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PATCH_UM = 133.0
"""The width and height of a patch: the paper's 512 px at 40x."""
ANALYSIS_MPP = 0.5
"""The pixel size in µm to which every slide is resampled before nuclei are detected."""
PATCH_PX = round(PATCH_UM / ANALYSIS_MPP)
TILE_SIZE_PATCHES = 4


class Tile(NamedTuple):
    """A half-open box in the slide's frame, in pixels at ANALYSIS_MPP.

    A nucleus belongs to the tile that contains its centre.
    """

    left: int
    top: int
    right: int
    bottom: int

    def contains_points(self, positions_um: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return an (N,) mask of the (N, 2) x, y positions that lie in this tile."""
        positions_px = positions_um / ANALYSIS_MPP
        return np.asarray(((positions_px >= self[:2]) & (positions_px < self[2:])).all(1))

    def expand_by(self, margin_um: float) -> Tile:
        """Return this tile with `margin_um` added at each of its four edges."""
        margin = round(margin_um / ANALYSIS_MPP)
        return Tile(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def overlaps_box(self, start_um: NDArray[np.float64], end_um: NDArray[np.float64]) -> bool:
        """Return whether this tile overlaps the box with these minimum and maximum x, y."""
        start_px = start_um / ANALYSIS_MPP
        end_px = end_um / ANALYSIS_MPP
        return bool(((start_px < self[2:]) & (end_px > self[:2])).all())


def encode_patch_keys(patch_coordinates: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a unique (N,) integer key for (N, 2) columns and rows. Keys sort by column first."""
    return np.asarray(patch_coordinates[:, 0] << 32 | patch_coordinates[:, 1])


def plan_tiles(
    has_tissue: NDArray[np.bool_], origin: NDArray[np.int64], bounds_um: tuple[float, ...]
) -> list[Tile]:
    """Return disjoint tiles that cover the patches of the (rows, columns) mask `has_tissue`.

    `origin` is the column and row of the mask's first patch. Each tile is cropped to its tissue
    and to `bounds_um` (left, top, right, bottom).
    """
    bounds_px = np.array(bounds_um) / ANALYSIS_MPP
    tiles = []
    for row in range(0, has_tissue.shape[0], TILE_SIZE_PATCHES):
        for column in range(0, has_tissue.shape[1], TILE_SIZE_PATCHES):
            block = has_tissue[row : row + TILE_SIZE_PATCHES, column : column + TILE_SIZE_PATCHES]
            if not block.any():
                continue
            coordinates = np.argwhere(block)[:, ::-1] + origin + (column, row)
            start_px = np.maximum(coordinates.min(0) * PATCH_PX, np.floor(bounds_px[:2]))
            end_px = np.minimum((coordinates.max(0) + 1) * PATCH_PX, np.ceil(bounds_px[2:]))
            tiles.append(Tile(*np.r_[start_px, end_px].astype(int).tolist()))
    return tiles
