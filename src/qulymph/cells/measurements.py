"""Shape, stain, texture and network features of each nucleus."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from qulymph.cells.table import CellTable
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.stains import STAIN_LOOKUP_TABLE
from qulymph.slides.tiling import ANALYSIS_MPP


class Instances(NamedTuple):
    """N segmented nuclei, in the pixels of a padded tile."""

    labels: NDArray[np.int32]
    """(H, W): 0 for background and i + 1 for nucleus i."""
    centres: NDArray[np.float64]
    """(N, 2) x and y."""
    vertices: NDArray[np.float32]
    """(V, 2), relative to the centres."""
    offsets: NDArray[np.int64]
    """(N + 1,) indices into `vertices`, as in `CellTable`."""


def measure_cells(
    padded_tile: PaddedTile, instances: Instances, feature_map: NDArray[np.float32]
) -> CellTable:
    """Measure `instances`, pool the (F, H/k, W/k) `feature_map` and convert to slide microns."""
    count = len(instances.centres)
    vertices_um = instances.vertices * np.float32(ANALYSIS_MPP)
    shapes = measure_shapes(vertices_um, instances.offsets)
    stains = measure_stains(padded_tile.rgb, instances.labels, count)
    return CellTable(
        centres_um=(instances.centres + padded_tile.origin_px) * ANALYSIS_MPP,
        vertices_um=vertices_um,
        offsets=instances.offsets,
        measurements=np.hstack([shapes, stains]),
        features=pool_features(feature_map, instances.labels, count).astype(np.float16),
    )


@njit(cache=True, nogil=True)
def _compute_hull_area(polygon: NDArray[np.float32]) -> float:
    """Return the convex hull's area. Gift wrapping is fastest for a few dozen vertices."""
    start = 0
    for i in range(len(polygon)):
        if (polygon[i, 0], polygon[i, 1]) < (polygon[start, 0], polygon[start, 1]):
            start = i
    doubled_area = 0.0
    current = start
    for _ in range(len(polygon)):
        best = (current + 1) % len(polygon)
        for i in range(len(polygon)):
            ax, ay = polygon[best, 0] - polygon[current, 0], polygon[best, 1] - polygon[current, 1]
            bx, by = polygon[i, 0] - polygon[current, 0], polygon[i, 1] - polygon[current, 1]
            cross = np.float64(ax) * by - np.float64(ay) * bx
            if cross < 0 or (cross == 0 and bx * bx + by * by > ax * ax + ay * ay):
                best = i
        doubled_area += (
            polygon[current, 0] * polygon[best, 1] - polygon[best, 0] * polygon[current, 1]
        )
        current = best
        if polygon[current, 0] == polygon[start, 0] and polygon[current, 1] == polygon[start, 1]:
            break
    return abs(doubled_area) / 2


@njit(cache=True, nogil=True)
def measure_shapes(
    vertices: NDArray[np.float32], offsets: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return (N, 5): area, perimeter, circularity, solidity and elongation (length / width).

    Polygon i is `vertices[offsets[i]:offsets[i + 1]]`. Lengths are in the unit of `vertices`.
    """
    shapes = np.empty((len(offsets) - 1, 5), np.float32)
    for index in range(len(shapes)):
        polygon = vertices[offsets[index] : offsets[index + 1]]
        # x, y, xx, xy and yy are the first and second moments of area, by Green's theorem.
        area = perimeter = x = y = xx = xy = yy = 0.0
        for i in range(len(polygon)):
            ax, ay = polygon[i - 1, 0], polygon[i - 1, 1]
            bx, by = polygon[i, 0], polygon[i, 1]
            cross = ax * by - bx * ay
            area += cross / 2
            perimeter += np.sqrt((bx - ax) ** 2 + (by - ay) ** 2)
            x += cross * (ax + bx) / 6
            y += cross * (ay + by) / 6
            xx += cross * (ax * ax + ax * bx + bx * bx) / 12
            yy += cross * (ay * ay + ay * by + by * by) / 12
            xy += cross * (ax * by + 2 * ax * ay + 2 * bx * by + bx * ay) / 24
        x, y = x / area, y / area
        xx = xx / area - x * x
        xy = xy / area - x * y
        yy = yy / area - y * y
        eigenvalue_gap = np.sqrt((xx - yy) ** 2 + 4 * xy * xy)
        area = abs(area)
        shapes[index, 0] = area
        shapes[index, 1] = perimeter
        shapes[index, 2] = 4 * np.pi * area / perimeter**2
        shapes[index, 3] = area / max(_compute_hull_area(polygon), area)
        shapes[index, 4] = np.sqrt((xx + yy + eigenvalue_gap) / max(xx + yy - eigenvalue_gap, 1e-6))
    return shapes


@njit(cache=True, nogil=True)
def _get_density(table: NDArray[np.float32], rgb: NDArray[np.uint8], y: int, x: int) -> float:
    """Return one stain's optical density at a pixel, from that stain's (3, 256) lookup table."""
    return np.float64(table[0, rgb[y, x, 0]] + table[1, rgb[y, x, 1]] + table[2, rgb[y, x, 2]])


@njit(cache=True, nogil=True)
def _compute_stain_statistics(
    rgb: NDArray[np.uint8], labels: NDArray[np.int32], count: int, tables: NDArray[np.float32]
) -> NDArray[np.float32]:
    sums = np.zeros((count, 6))
    haematoxylin_table = tables[0]
    eosin_table = tables[1]
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label == 0:
                continue
            haematoxylin = _get_density(haematoxylin_table, rgb, y, x)
            eosin = _get_density(eosin_table, rgb, y, x)
            for index, term in enumerate((1.0, haematoxylin, haematoxylin * haematoxylin, eosin)):
                sums[label - 1, index] += term
            for row, column in ((y - 1, x), (y, x - 1)):
                if row >= 0 and column >= 0 and labels[row, column] == label:
                    neighbour = _get_density(haematoxylin_table, rgb, row, column)
                    sums[label - 1, 4] += abs(haematoxylin - neighbour)
                    sums[label - 1, 5] += 1
    statistics = np.empty((count, 4), np.float32)
    for index in range(count):
        area, haematoxylin_sum, square_sum, eosin_sum, difference_sum, pair_count = sums[index]
        area = max(area, 1.0)
        haematoxylin_mean = haematoxylin_sum / area
        statistics[index, 0] = haematoxylin_mean
        statistics[index, 1] = np.sqrt(max(square_sum / area - haematoxylin_mean**2, 0.0))
        statistics[index, 2] = eosin_sum / area
        statistics[index, 3] = difference_sum / max(pair_count, 1.0)
    return statistics


def measure_stains(
    rgb: NDArray[np.uint8], labels: NDArray[np.int32], count: int
) -> NDArray[np.float32]:
    """Return (count, 4) optical density statistics of the nuclei in the (H, W) `labels`.

    The columns are haematoxylin's mean and SD, eosin's mean, and the mean absolute difference in
    haematoxylin between adjacent pixels.
    """
    return _compute_stain_statistics(rgb, labels, count, STAIN_LOOKUP_TABLE)


@njit(cache=True, nogil=True)
def pool_features(
    feature_map: NDArray[np.float32], labels: NDArray[np.int32], count: int
) -> NDArray[np.float32]:
    """Return (count, F): the mean of the (F, H/k, W/k) `feature_map` over each nucleus."""
    stride = labels.shape[0] // feature_map.shape[1]
    sums = np.zeros((count, len(feature_map)), np.float32)
    areas = np.full((count, 1), 1e-6, np.float32)
    for y in range(0, labels.shape[0], 2):
        for x in range(0, labels.shape[1], 2):
            label = labels[y, x]
            if label:
                areas[label - 1, 0] += 1
                for channel in range(len(feature_map)):
                    sums[label - 1, channel] += feature_map[channel, y // stride, x // stride]
    return sums / areas
