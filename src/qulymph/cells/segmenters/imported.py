"""Measurement of nuclei whose polygons come from another tool or from the user."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import shapely
import xxhash
from numpy.typing import NDArray

from qulymph.cells.measurements import Instances, measure_cells
from qulymph.cells.segmenters.base import Segmenter
from qulymph.cells.table import CellTable
from qulymph.filesystem import compute_digest
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.tiling import ANALYSIS_MPP

NUCLEUS_AREA_RANGE_UM2 = (1, 1000)
_SUBPIXEL_BITS = 4


@dataclass
class ImportedPolygons:
    """N polygons, laid out as in `CellTable` except that vertices are in the slide's frame."""

    centres_um: NDArray[np.float64]
    """(N, 2)."""
    vertices_um: NDArray[np.float64]
    """(V, 2)."""
    offsets: NDArray[np.int64]
    """(N + 1,) indices into `vertices_um`."""

    @classmethod
    def from_polygons(
        cls, polygons_um: NDArray[np.object_], centres_um: NDArray[np.float64] | None = None
    ) -> Self:
        """Convert (N,) shapely polygons, omitting those outside NUCLEUS_AREA_RANGE_UM2.

        The (N, 2) `centres_um` default to the centroids.
        """
        if centres_um is None:
            centres_um = shapely.get_coordinates(shapely.centroid(polygons_um))
        min_area_um2, max_area_um2 = NUCLEUS_AREA_RANGE_UM2
        areas_um2 = shapely.area(polygons_um)
        is_nucleus = (areas_um2 >= min_area_um2) & (areas_um2 <= max_area_um2)
        exteriors = shapely.get_exterior_ring(polygons_um[is_nucleus])
        # Shapely repeats the first vertex of each exterior at its end; remove the repeats.
        end_indices = shapely.get_num_coordinates(exteriors).cumsum()
        vertices_um = np.delete(shapely.get_coordinates(exteriors), end_indices - 1, axis=0)
        offsets = np.r_[0, end_indices - np.arange(1, len(end_indices) + 1)]
        return cls(centres_um[is_nucleus], vertices_um, offsets)


class ImportedSegmenter:
    """Returns `polygons` instead of detecting nuclei. `segmenter` supplies their features.

    It belongs to one slide and is not stored in models, so it is not in `SEGMENTERS`.
    """

    def __init__(self, polygons: ImportedPolygons, segmenter: Segmenter) -> None:
        self.polygons = polygons
        self._segmenter = segmenter

    @cached_property
    def cache_key(self) -> str:
        """A digest of the polygons and of the segmenter's cache key."""
        columns = self.polygons.centres_um, self.polygons.vertices_um, self.polygons.offsets
        content = b"".join(column.tobytes() for column in columns)
        return compute_digest(self._segmenter.cache_key, xxhash.xxh3_128_hexdigest(content))

    def segment_tile(self, padded_tile: PaddedTile) -> CellTable:
        """Measure the polygons whose centres lie in `padded_tile.tile`."""
        is_in_tile = padded_tile.tile.contains_points(self.polygons.centres_um)
        all_vertex_counts = np.diff(self.polygons.offsets)
        vertex_counts = all_vertex_counts[is_in_tile]
        offsets = np.r_[0, vertex_counts.cumsum()]
        vertices_um = self.polygons.vertices_um[np.repeat(is_in_tile, all_vertex_counts)]
        vertices_px = vertices_um / ANALYSIS_MPP - padded_tile.origin_px
        centres_px = self.polygons.centres_um[is_in_tile] / ANALYSIS_MPP - padded_tile.origin_px

        labels = np.zeros(padded_tile.rgb.shape[:2], np.int32)
        # OpenCV takes fixed-point coordinates in which pixel centres are integers.
        fixed_point = ((vertices_px - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
        for index in range(len(centres_px)):
            polygon = fixed_point[offsets[index] : offsets[index + 1]]
            cv2.fillPoly(labels, [polygon], index + 1, shift=_SUBPIXEL_BITS)

        relative_vertices = vertices_px - np.repeat(centres_px, vertex_counts, axis=0)
        instances = Instances(labels, centres_px, relative_vertices.astype(np.float32), offsets)
        feature_map = self._segmenter.compute_feature_map(padded_tile)
        return measure_cells(padded_tile, instances, feature_map)
