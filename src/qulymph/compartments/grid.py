"""Sums of cell statistics on a square grid, accumulated one tile at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.reference import DEFAULT_AREA_UM2, LymphocyteReference
from qulymph.cells.table import CellTable
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.slides.tiling import PATCH_UM
from qulymph.slides.tissue import TissueMask

GRID_REVISION = 2
"""Increment with any change to `summarise_cells`. The shipped weights then need retraining."""
SQUARES_PER_PATCH = 7
GRID_UM = PATCH_UM / SQUARES_PER_PATCH
MEASUREMENT_CHANNEL_COUNT = 14
"""The leading channels of a block, which any segmenter provides. The coarse types follow."""
MEDIUM_CELL_CHANNEL = 5
LYMPHOCYTE_CHANNEL = 7
EPITHELIAL_CHANNEL = MEASUREMENT_CHANNEL_COUNT + COARSE_TYPES.index("epithelial")

type Window = tuple[slice, slice]
"""Rows and columns of a `CellGrid`."""


class GridBlock(NamedTuple):
    """The cell statistics of one tile."""

    origin: NDArray[np.int64]
    """The column and row of `sums[0, 0]` in the slide's grid of GRID_UM squares."""
    sums: NDArray[np.float16]
    """(rows, columns, channels). Channel 0 is the number of cells per lymphocyte area; the others
    are sums of one statistic each, with the same scale."""
    lymphocyte_area_um2: float


def _compute_statistics(cells: CellTable, reference: LymphocyteReference) -> NDArray[np.float32]:
    """Return (N, MEASUREMENT_CHANNEL_COUNT) values that are relative to `reference`."""
    haematoxylin = cells.get_measurement("Haematoxylin mean").clip(0.02)
    size = np.log(cells.get_measurement("Area µm^2").clip(1) / reference.area_um2).clip(-1.5, 2)
    darkness = np.log(haematoxylin / reference.haematoxylin).clip(-1.5, 1)
    elongation = np.log(cells.get_measurement("Elongation").clip(1, 4))

    def ramp(values: NDArray[np.float32], start: float, end: float) -> NDArray[np.float32]:
        return np.asarray(((values - start) / (end - start)).clip(0, 1))

    is_round = ramp(elongation, 0.7, 0.4)
    columns = [
        np.ones(len(cells)),
        size,
        darkness,
        elongation,
        ramp(size, -0.3, -0.8),
        ramp(size, 0.2, 0.6) * is_round,
        ramp(size, 0.7, 1.2),
        ramp(size, 0.4, 0.1) * ramp(darkness, -0.25, -0.05) * is_round,
        ramp(darkness, -0.3, -0.6),
        ramp(elongation, 0.6, 0.9),
        ramp(cells.get_measurement("Solidity"), 1, 0.9),
        (cells.get_measurement("Haematoxylin SD") / haematoxylin).clip(0, 1),
        (cells.get_measurement("Chromatin texture") / haematoxylin).clip(0, 1),
        (cells.get_measurement("Eosin mean") / reference.haematoxylin).clip(-1, 2),
    ]
    return np.stack(columns, 1, dtype=np.float32)


def summarise_cells(
    cells: CellTable, coarse_probabilities: NDArray[Any] | None, reference: LymphocyteReference
) -> GridBlock:
    """Sum the statistics of one tile's `cells` by grid square."""
    if not len(cells):
        return GridBlock(np.zeros(2, np.int64), np.zeros((0, 0, 0), np.float16), reference.area_um2)
    statistics = np.nan_to_num(_compute_statistics(cells, reference))
    if coarse_probabilities is not None:
        statistics = np.hstack([statistics, coarse_probabilities])
    coordinates = (cells.centres_um // GRID_UM).astype(np.int64)
    origin = coordinates.min(0)
    columns, rows = (coordinates - origin).T
    shape = rows.max() + 1, columns.max() + 1
    indices = np.ravel_multi_index((rows, columns), shape)
    sums = np.stack([np.bincount(indices, values, np.prod(shape)) for values in statistics.T], 1)
    sums *= reference.area_um2 / GRID_UM**2
    return GridBlock(origin, sums.reshape(*shape, -1).astype(np.float16), reference.area_um2)


@dataclass(eq=False)
class CellGrid:
    """The cell statistics of a rectangle of the slide. Only tiles with cells take memory."""

    origin: NDArray[np.int64]
    """The column and row of the rectangle's first square."""
    tissue_fraction: NDArray[np.float32]
    """`TissueMask.tissue_fraction`: one value for each SQUARES_PER_PATCH x SQUARES_PER_PATCH."""
    blocks: list[GridBlock]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns of squares."""
        row_count, column_count = self.tissue_fraction.shape
        return row_count * SQUARES_PER_PATCH, column_count * SQUARES_PER_PATCH

    @cached_property
    def channel_count(self) -> int:
        """The number of channels that all blocks have."""
        counts = (block.sums.shape[2] for block in self.blocks)
        return min(counts, default=MEASUREMENT_CHANNEL_COUNT)

    @property
    def lymphocyte_area_um2(self) -> float:
        """The nuclear area to which the statistics are relative."""
        return self.blocks[0].lymphocyte_area_um2 if self.blocks else DEFAULT_AREA_UM2

    @cached_property
    def _block_bounds(self) -> NDArray[np.int64]:
        """(blocks, 4): top, left, bottom and right, relative to `origin`."""
        starts = np.array([block.origin - self.origin for block in self.blocks], np.int64)
        starts = starts.reshape(-1, 2)[:, ::-1]
        shapes = np.array([block.sums.shape[:2] for block in self.blocks], np.int64)
        return np.hstack([starts, starts + shapes.reshape(-1, 2)])

    def read_sums(self, window: Window) -> NDArray[np.float32]:
        """Return the (rows, columns, channel_count) sums in `window`; 0 outside all blocks."""
        rows, columns = window
        start = np.array([rows.start, columns.start])
        shape = np.array([rows.stop, columns.stop]) - start
        sums = np.zeros((*shape, self.channel_count), np.float32)
        bounds = self._block_bounds - np.tile(start, 2)
        clipped = bounds.clip(0, np.tile(shape, 2))
        for index in np.flatnonzero((clipped[:, 2:] > clipped[:, :2]).all(1)):
            top, left, bottom, right = clipped[index]
            source = self.blocks[index].sums[top - bounds[index, 0] :, left - bounds[index, 1] :]
            sums[top:bottom, left:right] += source[: bottom - top, : right - left, : sums.shape[2]]
        return sums

    def rasterise(self, geometry_um: shapely.Geometry) -> tuple[Window, NDArray[np.bool_]]:
        """Return the window around `geometry_um`, and a mask of the squares centred inside it."""
        bounds = np.nan_to_num(geometry_um.bounds).reshape(2, 2) // GRID_UM - self.origin
        bounds = (bounds + [[0], [1]]).clip(0, self.shape[::-1]).astype(int)
        (left, top), (right, bottom) = bounds.tolist()
        x_um = (np.arange(left, right) + self.origin[0] + 0.5) * GRID_UM
        y_um = (np.arange(top, bottom) + self.origin[1] + 0.5) * GRID_UM
        # Copied, because threads cannot share the index that Shapely builds on a geometry.
        mask = shapely.contains_xy(shapely.from_wkb(geometry_um.wkb), x_um[None], y_um[:, None])
        return (slice(top, bottom), slice(left, right)), mask

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the grid as arrays, for the cache."""
        sums = [block.sums[..., : self.channel_count].ravel() for block in self.blocks]
        return {
            "origin": self.origin,
            "tissue_fraction": self.tissue_fraction,
            "block_bounds": self._block_bounds,
            "sums": np.concatenate([np.zeros(0, np.float16), *sums]).reshape(
                -1, self.channel_count
            ),
            "lymphocyte_area_um2": np.array([self.lymphocyte_area_um2]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Restore a grid from the result of `to_arrays`."""
        (lymphocyte_area_um2,) = arrays["lymphocyte_area_um2"].tolist()
        blocks = []
        start = 0
        for top, left, bottom, right in arrays["block_bounds"]:
            end = start + (bottom - top) * (right - left)
            sums = arrays["sums"][start:end].reshape(bottom - top, right - left, -1)
            blocks.append(GridBlock(arrays["origin"] + (left, top), sums, lymphocyte_area_um2))
            start = end
        return cls(arrays["origin"], arrays["tissue_fraction"], blocks)


def build_cell_grid(blocks: Iterable[GridBlock], tissue: TissueMask) -> CellGrid:
    """Collect `blocks` on the rectangle of `tissue`."""
    non_empty_blocks = [block for block in blocks if block.sums.size]
    origin = tissue.origin * SQUARES_PER_PATCH
    return CellGrid(origin, tissue.tissue_fraction, non_empty_blocks)
