"""The radius graph of all cells of a slide, including the edges across patches and tiles."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.spatial import KDTree

from qulymph.features.graphs import RADIUS_UM
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.tiling import PATCH_UM, encode_patch_keys


def iterate_neighbour_tables(tile_centres_um: Sequence[NDArray[np.float64]]) -> Iterator[pa.Table]:
    """Yield, for each tile, the directed edges from its cells to all others within RADIUS_UM.

    Each tile has (N, 2) centres with N > 0, and cells are numbered consecutively over the tiles.
    The columns are `cell` and `neighbour`, by which the rows are sorted, `distance_um` and
    `same_patch`.
    """
    first_ids = np.cumsum([0, *map(len, tile_centres_um)])
    minima = np.array([centres.min(0) for centres in tile_centres_um])
    maxima = np.array([centres.max(0) for centres in tile_centres_um])

    def build_table(tile_index: int) -> pa.Table:
        start_um = minima[tile_index] - RADIUS_UM
        end_um = maxima[tile_index] + RADIUS_UM
        nearby_tiles = np.flatnonzero(((minima <= end_um) & (maxima >= start_um)).all(1)).tolist()
        ids = np.concatenate([np.arange(*first_ids[index : index + 2]) for index in nearby_tiles])
        candidates_um = np.concatenate([tile_centres_um[index] for index in nearby_tiles])
        is_near = ((candidates_um >= start_um) & (candidates_um <= end_um)).all(1)
        ids = ids[is_near]
        candidates_um = candidates_um[is_near]

        tree = KDTree(tile_centres_um[tile_index])
        pairs = tree.sparse_distance_matrix(KDTree(candidates_um), RADIUS_UM, output_type="ndarray")
        sources = pairs["i"] + np.searchsorted(ids, first_ids[tile_index])
        order = np.argsort(sources * len(ids) + pairs["j"])
        order = order[(sources != pairs["j"])[order]]
        sources = sources[order]
        targets = pairs["j"][order]
        patch_keys = encode_patch_keys((candidates_um // PATCH_UM).astype(np.int64))
        return pa.table(
            {
                "cell": ids[sources],
                "neighbour": ids[targets],
                "distance_um": pairs["v"][order].astype(np.float32),
                "same_patch": patch_keys[sources] == patch_keys[targets],
            }
        )

    yield from map_in_threads(build_table, range(len(tile_centres_um)))
