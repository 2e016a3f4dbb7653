"""Cached detection of the cells and artefacts in one tile."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.corrections import CORRECTION_RADIUS_UM
from qulymph.cells.segmenters.base import Segmenter
from qulymph.cells.segmenters.imported import ImportedPolygons, ImportedSegmenter
from qulymph.cells.table import CellTable
from qulymph.features.cell_models import CellModels
from qulymph.features.extractors import Arrays
from qulymph.slides.artefacts import encode_artefact_runs, find_artefacts, is_artefact_free
from qulymph.slides.padded_tile import read_padded_tile
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP, Tile
from qulymph.storage.cache import SlideCache

ARTEFACT_REVISION = 1
"""Increment with any change to the output of `find_artefacts`, which is cached."""

type ArtefactRuns = NDArray[np.int32]
"""(N, 4): an artefact mask in the run-length encoding of `encode_artefact_runs`."""


@dataclass(frozen=True)
class CellDetector:
    """Segments and embeds the cells of a slide, one tile at a time, without corrections."""

    slide: Slide
    cache: SlideCache
    cell_models: CellModels
    segmenter: Segmenter | ImportedSegmenter
    """The segmenter of `cell_models`, or imported polygons that replace its output."""

    def detect_tile(self, tile: Tile) -> tuple[CellTable, ArtefactRuns]:
        """Return the tile's cells that lie outside artefacts, and the artefacts.

        Cells up to CORRECTION_RADIUS_UM outside the tile are included, so that adjacent tiles match
        a correction on their boundary to the same cell.
        """
        key = "cells", self.segmenter.cache_key, ARTEFACT_REVISION, *tile
        arrays = self.cache.get(key, lambda: self._segment_tile(tile))
        cells = CellTable.from_arrays(arrays)
        cells.coarse_probabilities = self.cell_models.segmenter.get_coarse_probabilities(cells)
        return self._embed_cells(cells, tile), arrays["excluded"]

    def detect_artefacts(self, tile: Tile) -> ArtefactRuns:
        """Return the tile's artefacts without running the segmenter."""

        def compute_arrays() -> Arrays:
            padded_tile = read_padded_tile(self.slide, tile)
            return {"excluded": encode_artefact_runs(padded_tile, find_artefacts(padded_tile))}

        return self.cache.get(("artefacts", ARTEFACT_REVISION, *tile), compute_arrays)["excluded"]

    def measure_polygons(self, polygons: ImportedPolygons) -> list[CellTable]:
        """Return one table for each polygon whose centre lies inside the slide.

        Each polygon has its own cache entry, so adding one does not read the others' pixels again.
        """
        tables = []
        for centre_um, (start, end) in zip(
            polygons.centres_um, pairwise(polygons.offsets), strict=True
        ):
            if not ((centre_um >= 0) & (centre_um < self.slide.size_um)).all():
                continue
            vertices_um = polygons.vertices_um[start:end]
            polygon = ImportedPolygons(
                centre_um[None], vertices_um, np.array([0, len(vertices_um)])
            )
            segmenter = ImportedSegmenter(polygon, self.cell_models.segmenter)
            x, y = (centre_um // ANALYSIS_MPP).astype(int).tolist()
            cells, _ = replace(self, segmenter=segmenter).detect_tile(Tile(x, y, x + 1, y + 1))
            tables.append(cells)
        return tables

    def _segment_tile(self, tile: Tile) -> Arrays:
        """Compute the cache entry of `detect_tile`."""
        padded_tile = read_padded_tile(self.slide, tile)
        expanded_tile = padded_tile._replace(tile=tile.expand_by(CORRECTION_RADIUS_UM))
        cells = self.segmenter.segment_tile(expanded_tile)
        artefacts = find_artefacts(padded_tile)
        if isinstance(self.segmenter, ImportedSegmenter):
            artefacts[:] = 0  # The user supplied these nuclei, so none is excluded.
        cells = cells.select(is_artefact_free(padded_tile, artefacts, cells.centres_um))
        return {**cells.to_arrays(), "excluded": encode_artefact_runs(padded_tile, artefacts)}

    def _embed_cells(self, cells: CellTable, tile: Tile) -> CellTable:
        """Replace the segmenter's features with the cell encoder's, if there is a cell encoder."""
        encoder = self.cell_models.encoder
        if encoder is None:
            return cells

        def compute_arrays() -> Arrays:
            padded_tile = read_padded_tile(self.slide, tile)
            return {"": encoder.embed_cells(padded_tile, cells, self.cell_models.segmenter.device)}

        key = "features", encoder.key, self.segmenter.cache_key, *tile
        return replace(cells, features=self.cache.get(key, compute_arrays)[""])
