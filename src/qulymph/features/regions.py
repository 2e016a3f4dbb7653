"""Regions of interest, formed by merging adjacent high-scoring patches."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.slides.tiling import PATCH_UM

MAX_VERTEX_COUNT = 40
"""Polygons with more vertices are slow to edit in QuPath."""
PATCH_COUNT_MEASUREMENT = "Patches"


@dataclass
class Region:
    """An area of a slide that is exported as a QuPath annotation."""

    title: str
    """One or two words, since QuPath draws it over the slide."""
    class_name: str
    polygon_um: shapely.Polygon | shapely.MultiPolygon
    measurements: dict[str, float]
    description: str = ""


def select_top_patches(values: NDArray[np.float64], fraction: float) -> NDArray[np.int64]:
    """Return the indices of the highest `fraction` of the (P,) `values`, in descending order.

    The count is rounded up.
    """
    count = int(np.ceil(fraction * len(values)))
    return np.argsort(-values, kind="stable")[:count]


def _reduce_vertex_count(polygon_um: shapely.Polygon) -> shapely.Polygon:
    """Simplify `polygon_um` to a valid polygon with at most `MAX_VERTEX_COUNT` vertices."""
    tolerance_um = 0.01 * PATCH_UM
    while True:
        min_hole_area = 4 * tolerance_um**2
        holes = [
            hole for hole in polygon_um.interiors if shapely.Polygon(hole).area > min_hole_area
        ]
        simplified = shapely.Polygon(polygon_um.exterior, holes).simplify(tolerance_um)
        if shapely.get_num_coordinates(simplified) <= MAX_VERTEX_COUNT and simplified.is_valid:
            return simplified
        tolerance_um = max(1.3 * tolerance_um, 0.5 * PATCH_UM)


def propose_regions(
    patch_coordinates: NDArray[np.int64],
    values: NDArray[np.float64],
    *,
    top_fraction: float,
    max_count: int,
    title: str,
    class_name: str,
    measurement_name: str,
    bounds_um: shapely.Geometry,
) -> list[Region]:
    """Merge adjacent patches among the `top_fraction` with the highest positive `values`.

    `patch_coordinates` holds the (P, 2) columns and rows of the (P,) `values`. Returns at most
    `max_count` regions, clipped to the envelope of `bounds_um`, by descending sum of values.
    That sum is stored as the measurement `measurement_name`.
    """
    top_indices = select_top_patches(values, top_fraction)
    top_indices = top_indices[values[top_indices] > 0]
    top_coordinates = patch_coordinates[top_indices]
    boxes = shapely.box(*(top_coordinates * PATCH_UM).T, *((top_coordinates + 1) * PATCH_UM).T)
    components = shapely.get_parts(shapely.union_all(boxes))
    centroid_tree = shapely.STRtree(shapely.centroid(boxes))
    component_indices, box_indices = centroid_tree.query(components, "contains")
    sums = np.bincount(component_indices, values[top_indices][box_indices], len(components))
    regions = []
    for index in np.argsort(-sums, kind="stable")[:max_count]:
        polygon_um = _reduce_vertex_count(components[index].intersection(bounds_um.envelope))
        measurements = {
            measurement_name: float(sums[index]),
            PATCH_COUNT_MEASUREMENT: float((component_indices == index).sum()),
        }
        regions.append(Region(title, class_name, polygon_um, measurements))
    return regions
