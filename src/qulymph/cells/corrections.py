"""Matching corrections to cells by position, so that they survive a change of segmenter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.segmenters.imported import ImportedPolygons
from qulymph.cells.table import CellTable, concatenate_cells

SAME_CELL_UM = 1.5
"""Two centres within this distance belong to the same cell."""
CORRECTION_RADIUS_UM = 12.0
"""The maximum distance between a correction and the centre of its cell."""

NO_MATCH = -1
"""The index that is returned where no cell or correction matches."""
NO_CELL = -1
"""The type of a correction that deletes a cell."""
NO_LABEL = -2
"""The type of a correction that supplies only a polygon."""

_MAX_BOUNDARY_DISTANCE_UM = 1
_CANDIDATE_COUNT = 4
_SAME_ADDED_CELL_UM = 0.05


@dataclass
class CorrectionArrays:
    """A slide's M corrections as columns, oldest first, in microns in the slide's frame."""

    positions_um: NDArray[np.float64]
    """(M, 2)."""
    types: NDArray[np.int64]
    """(M,) cell type indices, NO_CELL or NO_LABEL."""
    polygons_um: NDArray[np.object_]
    """(M,) shapely polygons, or None."""
    is_manual_polygon: NDArray[np.bool_]
    """(M,). True where the user drew the polygon."""


def find_cell_indices(cells: CellTable, positions_um: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the index of the nearest cell for each of the (M, 2) `positions_um`.

    The index is NO_MATCH if the position is more than 1 µm from every polygon.
    """
    if not len(cells) or not len(positions_um):
        return np.full(len(positions_um), NO_MATCH)
    from scipy.spatial import KDTree

    tree = KDTree(cells.centres_um, leafsize=64, compact_nodes=False, balanced_tree=False)
    neighbour_ranks = list(range(1, min(len(cells), _CANDIDATE_COUNT) + 1))
    _, candidate_indices = tree.query(positions_um, neighbour_ranks)
    # Polygons are built only for the candidates.
    is_candidate = np.bincount(candidate_indices.ravel(), minlength=len(cells)) > 0
    polygon_indices = is_candidate.cumsum()[candidate_indices] - 1
    polygons_um = cells.select(is_candidate).to_polygons_um()[polygon_indices]
    distances_um = shapely.distance(polygons_um, shapely.points(positions_um)[:, None])
    nearest_indices = candidate_indices[np.arange(len(positions_um)), distances_um.argmin(1)]
    return np.where(distances_um.min(1) <= _MAX_BOUNDARY_DISTANCE_UM, nearest_indices, NO_MATCH)


def _remove_superseded_polygons(polygons: NDArray[np.object_]) -> NDArray[np.object_]:
    """Remove each polygon whose centroid lies within a later one."""
    inner, outer = shapely.STRtree(polygons).query(shapely.centroid(polygons), "within")
    return np.delete(polygons, inner[inner < outer])


def _remove_cells_within(cells: CellTable, polygons_um: NDArray[np.object_]) -> CellTable:
    """Remove the cells whose centres lie within any of `polygons_um`."""
    if not len(polygons_um):
        return cells
    covered_indices, _ = shapely.STRtree(polygons_um).query(
        shapely.points(cells.centres_um), "within"
    )
    return cells.select(~np.isin(np.arange(len(cells)), covered_indices))


def apply_corrections(
    detected_cells: CellTable,
    corrections: CorrectionArrays,
    nearby_indices: NDArray[np.int64],
    measure_polygons: Callable[[ImportedPolygons], list[CellTable]],
) -> tuple[CellTable, NDArray[np.int64]]:
    """Apply the corrections at `nearby_indices` to `detected_cells`.

    A manual polygon replaces the cells detected within it, and a labelled nucleus that was not
    detected is added. `measure_polygons` turns the polygons of both into cells.

    Returns the corrected cells and the index of each one's latest correction, or NO_MATCH.
    """
    manual_indices = nearby_indices[corrections.is_manual_polygon[nearby_indices]]
    manual_polygons = corrections.polygons_um[manual_indices]
    cells = _remove_cells_within(detected_cells, manual_polygons)
    detected_count = len(cells)

    indices = nearby_indices[corrections.types[nearby_indices] != NO_LABEL]
    positions_um = corrections.positions_um[indices]
    is_label = corrections.types[indices] != NO_CELL
    cell_indices = find_cell_indices(cells, positions_um)

    is_undetected = is_label & ~corrections.is_manual_polygon[indices] & (cell_indices == NO_MATCH)
    undetected_polygons = corrections.polygons_um[indices[is_undetected]]
    undetected_polygons = undetected_polygons[shapely.is_geometry(undetected_polygons)]
    added_polygons = _remove_superseded_polygons(np.r_[undetected_polygons, manual_polygons])
    if len(added_polygons):
        added_cells = measure_polygons(ImportedPolygons.from_polygons(added_polygons))
        cells = concatenate_cells([cells, *added_cells])
        cell_indices = find_cell_indices(cells, positions_um)

    # A deletion must also match the cell's centre. Otherwise deleting a fragment would delete the
    # complete nucleus that is later detected or drawn at its position.
    matched = np.flatnonzero(cell_indices != NO_MATCH)
    is_detected = cell_indices[matched] < detected_count
    tolerances_um = np.where(is_detected, SAME_CELL_UM, _SAME_ADDED_CELL_UM)
    # A nucleus that was outlined after the deletion of an identical one stays.
    x_um, y_um = positions_um[matched].T[..., None]
    is_later = manual_indices > indices[matched, None]
    is_redrawn = (shapely.contains_xy(manual_polygons, x_um, y_um) & is_later).any(1)
    displacements_um = cells.centres_um[cell_indices[matched]] - positions_um[matched]
    is_centred = np.hypot(*displacements_um.T) <= tolerances_um
    matched = matched[is_label[matched] | (is_centred & (is_detected | ~is_redrawn))]

    correction_indices = np.full(len(cells), NO_MATCH)
    np.maximum.at(correction_indices, cell_indices[matched], indices[matched])
    is_uncorrected = correction_indices == NO_MATCH
    is_retained = is_uncorrected | (corrections.types[correction_indices] != NO_CELL)
    return cells.select(is_retained), correction_indices[is_retained]
