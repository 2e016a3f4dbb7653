"""Radius graphs of the cells in each patch. Building one is faster than loading it from disk."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from qulymph.features.patches import Patches
from qulymph.runtime.threads import map_in_threads

RADIUS_UM = 15.6
"""The paper's 60 px at 40x."""
_PATCHES_PER_CHUNK = 64


@njit(cache=True, nogil=True)
def _find_neighbours(
    positions: NDArray[np.float32], patch_offsets: NDArray[np.int64], radius: float
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Sort each patch's cells into bins of width `radius`, and search the 3 x 3 nearest bins."""
    max_squared_distance = np.float32(radius * radius)
    # The patches of imported features can have any size.
    bins_per_row = int(positions.max() / radius) + 3 if len(positions) else 3
    row_offsets = np.zeros(len(positions) + 1, np.int32)
    neighbours = np.empty(32 * len(positions), np.int32)
    edge_count = 0
    for patch in range(len(patch_offsets) - 1):
        first_cell = patch_offsets[patch]
        points = positions[first_cell : patch_offsets[patch + 1]]
        bin_coordinates = (points / radius).astype(np.int64) + 1
        bins = bin_coordinates[:, 1] * bins_per_row + bin_coordinates[:, 0]

        # Counting sort by bin.
        bin_offsets = np.zeros(bins_per_row * bins_per_row + 1, np.int64)
        for cell in range(len(points)):
            bin_offsets[bins[cell] + 1] += 1
        bin_offsets = bin_offsets.cumsum()
        order = np.empty(len(points), np.int64)
        next_slots = bin_offsets.copy()
        for cell in range(len(points)):
            order[next_slots[bins[cell]]] = cell
            next_slots[bins[cell]] += 1

        for cell in range(len(points)):
            while edge_count + len(points) > len(neighbours):
                neighbours = np.concatenate((neighbours, neighbours))
            bin_above = bins[cell] - bins_per_row
            bin_below = bins[cell] + bins_per_row
            for middle_bin in range(bin_above, bin_below + 1, bins_per_row):
                for index in range(bin_offsets[middle_bin - 1], bin_offsets[middle_bin + 2]):
                    other = order[index]
                    # Branchless: a candidate that is not an edge is overwritten by the next.
                    neighbours[edge_count] = first_cell + other
                    dx = points[cell, 0] - points[other, 0]
                    dy = points[cell, 1] - points[other, 1]
                    edge_count += (dx**2 + dy**2 <= max_squared_distance) & (other != cell)
            row_start = row_offsets[first_cell + cell]
            row_offsets[first_cell + cell + 1] = edge_count

            # Insertion sort, because torch requires sorted column indices in each row.
            for index in range(row_start + 1, edge_count):
                while index > row_start and neighbours[index - 1] > neighbours[index]:
                    previous = neighbours[index - 1]
                    neighbours[index - 1] = neighbours[index]
                    neighbours[index] = previous
                    index -= 1
    return row_offsets, neighbours[:edge_count]


def build_radius_graph(patches: Patches) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return `(offsets, neighbours)`, the CSR adjacency of cells within `RADIUS_UM`.

    The neighbours of cell i are `neighbours[offsets[i]:offsets[i + 1]]`. The graph is symmetric,
    and has no self-loops and no edges between patches.
    """
    return _find_neighbours(patches.positions_um, patches.offsets, RADIUS_UM)


def count_edges_by_type(patches: Patches) -> NDArray[np.int64]:
    """Return the (T, T) matrix whose entry [a, b] counts the edges from cell type a to type b."""
    type_count = patches.type_counts.shape[1]

    def count_chunk_edges(start: int) -> NDArray[np.int64]:
        chunk = patches.take(np.arange(start, min(start + _PATCHES_PER_CHUNK, len(patches))))
        offsets, neighbours = build_radius_graph(chunk)
        source_types = np.repeat(chunk.types.astype(np.int64), np.diff(offsets))
        pair_indices = source_types * type_count + chunk.types[neighbours]
        return np.bincount(pair_indices, minlength=type_count**2)

    chunk_counts = map_in_threads(count_chunk_edges, range(0, len(patches), _PATCHES_PER_CHUNK))
    return sum(chunk_counts, np.zeros(type_count**2, np.int64)).reshape(type_count, type_count)
