"""A slide's classified cells, grouped by patch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.table import CellTable
from qulymph.slides.tiling import PATCH_UM, encode_patch_keys

MIN_CELLS = 100
"""Patches with fewer cells are excluded from subtyping, as in the paper."""
SHAPE_FEATURE_COUNT = 4
# Saved models depend on these measurements, and on the mean and SD of their logarithms.
_SHAPE_MEASUREMENTS = "Area µm^2", "Elongation", "Solidity", "Circularity"
LOG_SHAPE_MEAN = np.log([25, 1.35, 0.97, 0.87])
LOG_SHAPE_STD = np.array([0.45, 0.22, 0.03, 0.1])
_MAX_MEDIAN_SAMPLE_SIZE = 100_000

type CellNodes = tuple[NDArray[np.float64], NDArray[np.uint8], NDArray[np.float16]]
"""(N, 2) centres in slide µm, (N,) cell types and (N, F) node features."""


@dataclass
class Patches:
    """P patches in row-major order, and their N cells in the same order, at 17 bytes per cell."""

    coordinates: NDArray[np.int64]
    """(P, 2) column and row in the slide's grid of `PATCH_UM` squares."""
    type_counts: NDArray[np.int64]
    """(P, cell types) number of cells."""
    positions_um: NDArray[np.float32]
    """(N, 2) x and y, relative to the top left corner of the cell's patch."""
    types: NDArray[np.uint8]
    """(N,) cell type indices."""
    node_features: NDArray[np.float16]
    """(N, F) standardised log size and shape, followed by any deep features."""

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def offsets(self) -> NDArray[np.int64]:
        """(P + 1,) indices: patch i has the cells `offsets[i]:offsets[i + 1]`."""
        return np.asarray(np.r_[0, self.type_counts.sum(1).cumsum()], np.int64)

    @property
    def cellular_indices(self) -> NDArray[np.int64]:
        """The indices of the patches with at least `MIN_CELLS` cells."""
        return np.flatnonzero(self.type_counts.sum(1) >= MIN_CELLS)

    @property
    def median_area_um2(self) -> float:
        """The median nuclear area; NaN if there are no cells."""
        stride = len(self.types) // _MAX_MEDIAN_SAMPLE_SIZE + 1
        standardised_areas = self.node_features[::stride, 0].astype(float)
        if not len(standardised_areas):
            return np.nan
        return float(np.exp(np.median(standardised_areas) * LOG_SHAPE_STD[0] + LOG_SHAPE_MEAN[0]))

    def take(self, indices: NDArray[np.int64]) -> Patches:
        """Return a copy of the patches at `indices`, with their cells."""
        offsets = self.offsets
        # The empty slice keeps the concatenation valid if `indices` is empty.
        cell_slices = [slice(0, 0), *(slice(offsets[i], offsets[i + 1]) for i in indices)]
        return Patches(
            self.coordinates[indices],
            self.type_counts[indices],
            np.concatenate([self.positions_um[rows] for rows in cell_slices]),
            np.concatenate([self.types[rows] for rows in cell_slices]),
            np.concatenate([self.node_features[rows] for rows in cell_slices]),
        )

    def clip_to_area(self, area_um: shapely.Geometry) -> Patches:
        """Return only the cells whose centres lie in `area_um`, which is in slide µm."""
        origins_um = self.coordinates * PATCH_UM
        squares = shapely.box(*origins_um.T, *(origins_um + PATCH_UM).T)
        overlapping = self.take(np.flatnonzero(shapely.intersects(area_um, squares)))
        cell_coordinates = overlapping.coordinates.repeat(overlapping.type_counts.sum(1), 0)
        centres_um = cell_coordinates * PATCH_UM + overlapping.positions_um
        mask = shapely.contains_xy(area_um, centres_um)
        nodes = centres_um[mask], overlapping.types[mask], overlapping.node_features[mask]
        return group_into_patches([nodes], self.type_counts.shape[1])

    def select_by_coordinates(self, coordinates: NDArray[np.int64]) -> Patches:
        """Return the patches whose column and row occur in the (M, 2) `coordinates`."""
        mask = np.isin(encode_patch_keys(self.coordinates), encode_patch_keys(coordinates))
        return self.take(np.flatnonzero(mask))


def create_empty_patches(coordinates: NDArray[np.int64]) -> Patches:
    """Return patches without cells at the (P, 2) `coordinates`."""
    return Patches(
        coordinates,
        type_counts=np.zeros((len(coordinates), 1), np.int64),
        positions_um=np.zeros((0, 2), np.float32),
        types=np.zeros(0, np.uint8),
        node_features=np.zeros((0, SHAPE_FEATURE_COUNT), np.float16),
    )


def concatenate_patches(parts: Sequence[Patches]) -> Patches:
    """Return the patches of all `parts`, in the given order."""
    columns = ([getattr(part, field.name) for part in parts] for field in fields(Patches))
    return Patches(*map(np.concatenate, columns))


def build_cell_nodes(
    cells: CellTable, types: NDArray[np.uint8], include_deep_features: bool = False
) -> CellNodes:
    """Return the graph nodes of `cells`, whose (N,) cell type indices are `types`."""
    measurements = np.stack([cells.get_measurement(name) for name in _SHAPE_MEASUREMENTS], 1)
    standardised = (np.log(measurements.clip(1e-3)) - LOG_SHAPE_MEAN) / LOG_SHAPE_STD
    node_features = standardised.clip(-5, 5).astype(np.float16)
    if include_deep_features:
        node_features = np.hstack([node_features, cells.features])
    return cells.centres_um, types, node_features


def _group_tile_nodes(nodes: CellNodes, type_count: int) -> Patches:
    centres_um, types, node_features = nodes
    cell_coordinates = (centres_um // PATCH_UM).astype(np.int64)
    keys, patch_indices = np.unique(encode_patch_keys(cell_coordinates), return_inverse=True)
    order = np.argsort(patch_indices, kind="stable")
    counts = np.bincount(patch_indices * type_count + types, minlength=len(keys) * type_count)
    return Patches(
        np.stack([keys >> 32, keys & 0xFFFFFFFF], 1),
        counts.reshape(-1, type_count),
        (centres_um - cell_coordinates * PATCH_UM).astype(np.float32)[order],
        types[order],
        node_features[order],
    )


def group_into_patches(tiles: Iterable[CellNodes], type_count: int) -> Patches:
    """Group the nodes of all `tiles` by patch. A patch must not occur in more than one tile."""
    parts = [_group_tile_nodes(nodes, type_count) for nodes in tiles]
    if not parts:
        no_features = np.zeros((0, SHAPE_FEATURE_COUNT), np.float16)
        no_nodes = np.zeros((0, 2)), np.zeros(0, np.uint8), no_features
        parts = [_group_tile_nodes(no_nodes, type_count)]
    patches = concatenate_patches(parts)
    return patches.take(np.lexsort(patches.coordinates.T))
