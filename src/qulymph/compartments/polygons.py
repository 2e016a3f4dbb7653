"""Smooth polygons for the regions of a raster, without gaps or overlaps between them."""

import numpy as np
import shapely
from numpy.typing import NDArray

_SMOOTHING_FACTORS = (0.6, -0.62) * 12
"""Taubin's alternating steps, which smooth a curve without shrinking it."""
_MAX_DISPLACEMENT = 0.44
"""In pixels. With the tolerance it is under half a pixel, so no edge crosses a pixel centre."""
_SIMPLIFICATION_TOLERANCE = 0.05


def _find_edges(ids: NDArray[np.int32]) -> NDArray[np.int64]:
    """Return the (E, 2, 2) x, y ends of the pixel edges between different `ids`; outside is 0."""
    padded = np.pad(ids, 1)
    vertical = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])[:, ::-1]
    horizontal = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])[:, ::-1]
    starts = np.r_[vertical, horizontal]
    return np.stack([starts, np.r_[vertical + (0, 1), horizontal + (1, 0)]], 1)


def _smooth_edges(edges: NDArray[np.int64]) -> NDArray[np.float64]:
    """Smooth the graph of (E, 2, 2) `edges`. Vertices at which three regions meet stay fixed."""
    # Vertices are complex numbers x + iy.
    corners, indices = np.unique(edges @ [1, 1j], return_inverse=True)
    sources = indices.ravel()
    targets = indices.reshape(-1, 2)[:, ::-1].ravel()
    is_movable = np.bincount(sources) == 2
    smoothed = []
    for original in corners.real, corners.imag:
        values = original
        for factor in _SMOOTHING_FACTORS:
            laplacian = np.bincount(sources, values[targets]) / 2 - values
            values = values + factor * laplacian * is_movable
        smoothed.append(values.clip(original - _MAX_DISPLACEMENT, original + _MAX_DISPLACEMENT))
    return np.asarray(np.stack(smoothed, 1)[indices.reshape(-1, 2)])


def trace_polygons(ids: NDArray[np.int32]) -> tuple[NDArray[np.object_], NDArray[np.int32]]:
    """Return the polygon, in pixels, and the id of each 4-connected region of non-zero `ids`."""
    edges = _find_edges(ids)
    if not len(edges):
        return np.empty(0, object), np.empty(0, np.int32)
    lines = shapely.line_merge(shapely.multilinestrings(_smooth_edges(edges)))
    lines = shapely.simplify(lines, _SIMPLIFICATION_TOLERANCE)
    polygons = shapely.get_parts(shapely.polygonize(shapely.get_parts(lines)))
    # Smoothing moves no edge past a pixel centre, but another interior point may lie in a
    # neighbour's pixel. Of the four centres around it, take one that the polygon contains.
    points = shapely.get_coordinates(shapely.point_on_surface(polygons))
    polygon_ids = np.zeros(len(polygons), np.int32)
    for offset in (-0.5, -0.5), (-0.5, 0.5), (0.5, -0.5), (0.5, 0.5):
        columns, rows = (points + offset).astype(int).clip(0, np.array(ids.shape[::-1]) - 1).T
        is_inside = shapely.contains_xy(polygons, columns + 0.5, rows + 0.5)
        polygon_ids[is_inside] = ids[rows, columns][is_inside]
    return polygons[polygon_ids > 0], polygon_ids[polygon_ids > 0]


def get_polygons(geometry: shapely.Geometry, min_area: float = 0) -> list[shapely.Polygon]:
    """Return the polygons in `geometry` that are larger than `min_area`."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, shapely.Polygon) and part.area > min_area]
