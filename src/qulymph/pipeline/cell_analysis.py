"""The tissue and the corrected, classified cells of one slide."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.corrections import (
    CORRECTION_RADIUS_UM,
    NO_CELL,
    NO_LABEL,
    CorrectionArrays,
    apply_corrections,
)
from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.rule_based import CellRules, classify_by_reference, classify_by_shape
from qulymph.cells.segmenters.imported import ImportedPolygons, ImportedSegmenter
from qulymph.cells.table import CellTable, CellType, concatenate_cells
from qulymph.features.cell_models import CellModels
from qulymph.features.patches import (
    CellNodes,
    Patches,
    build_cell_nodes,
    group_into_patches,
)
from qulymph.features.regions import Region
from qulymph.filesystem import compute_digest
from qulymph.pipeline.detection import ARTEFACT_REVISION, ArtefactRuns, CellDetector
from qulymph.pipeline.excluded import build_excluded_regions
from qulymph.pipeline.reference import load_reference
from qulymph.pipeline.tissue import detect_tissue, load_tissue
from qulymph.progress import Progress, Stage
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM, Tile, plan_tiles
from qulymph.slides.tissue import TISSUE_REVISION, TissueMask
from qulymph.storage.cache import SlideCache
from qulymph.storage.corrections import (
    MANUAL_POLYGON_SOURCE,
    Correction,
    CorrectionStore,
    collect_cell_types,
    stack_positions_px,
)

type TypedCells = tuple[CellTable, NDArray[np.uint8]]
"""Cells, and for each its index into `CellAnalysis.cell_types`."""
type CorrectionIndices = NDArray[np.int64]
"""For each cell, the index of the correction that labels it; -1 for none."""

_MAX_TYPE_COUNT = 256
"""Cell types are stored as uint8."""


@dataclass(frozen=True, eq=False, repr=False)
class CellAnalysis:
    """The stages of a `SlideAnalysis` that end with classified cells.

    Each stage is computed on first use and cached on disk, so `slide` must stay open. Only
    `load_cells` holds all cell polygons in memory; the other methods process one tile at a time.
    Positions are in µm from the slide's top left corner. An image that is too coarse to resolve
    nuclei has no tiles, and therefore no cells.
    """

    slide: Slide
    cell_models: CellModels
    cache: SlideCache
    slide_identity: str
    """The identity under which the slide's corrections are stored."""
    region_um: shapely.Geometry
    """The analysed region. A cell is included if its centre lies inside."""
    is_whole_slide: bool
    imported_polygons: ImportedPolygons | None
    """Nuclei from another tool, which replace the segmenter's."""
    correction_store: CorrectionStore | None
    corrections: list[Correction]
    """The slide's corrections that were active when the analysis was created."""
    progress: Progress
    _artefact_runs: dict[Tile, ArtefactRuns] = field(default_factory=dict, init=False)
    _predicted_types: dict[Tile, NDArray[np.uint8]] = field(default_factory=dict, init=False)
    _reference_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def uses_segmenter(self) -> bool:
        """Whether the nuclei are segmented rather than imported."""
        return self.imported_polygons is None

    @cached_property
    def key(self) -> str:
        """A digest of everything that determines the corrected cells, before classification."""
        return compute_digest(
            self.cache.key,
            self._detector.segmenter.cache_key,
            self._region_key,
            [correction.id for correction in self.corrections],
            ARTEFACT_REVISION,
        )

    @cached_property
    def cell_types(self) -> tuple[CellType, ...]:
        """The cell classifier's types, followed by those that occur only in corrections."""
        return collect_cell_types(self.corrections, self.cell_models.cell_classifier.cell_types)

    @cached_property
    def tissue(self) -> TissueMask:
        """The tissue inside `region_um`. Raises QulymphError if the stain is not H&E."""
        self.progress(Stage.TISSUE_DETECTION, 0, 1)
        tissue = detect_tissue(self.slide, self.cache, self.region_um, self.is_whole_slide)
        self.progress(Stage.TISSUE_DETECTION, 1, 1)
        return tissue

    @cached_property
    def tiles(self) -> list[Tile]:
        """The tiles that cover the tissue, and imported or corrected nuclei wherever they lie."""
        if not self.slide.resolves_nuclei:
            return []
        patch_mask = self.tissue.has_tissue & self.uses_segmenter
        positions_um = self.correction_arrays.positions_um
        if self.imported_polygons:
            positions_um = np.r_[positions_um, self.imported_polygons.centres_um]
        coordinates = (positions_um // PATCH_UM).astype(int) - self.tissue.origin
        is_inside = ((coordinates >= 0) & (coordinates < patch_mask.shape[::-1])).all(1)
        columns, rows = coordinates[is_inside].T
        patch_mask[rows, columns] = True
        return plan_tiles(patch_mask, self.tissue.origin, self.region_um.bounds)

    @cached_property
    def correction_arrays(self) -> CorrectionArrays:
        """`corrections` in µm, with labels as indices into `cell_types`."""
        mpp = self.slide.mpp
        type_indices = {cell_type.name: index for index, cell_type in enumerate(self.cell_types)}
        types = []
        polygons_um = []
        for correction in self.corrections:
            if correction.is_deletion:
                types.append(NO_CELL)
            else:
                types.append(type_indices.get(correction.label or "", NO_LABEL))
            polygon_px = correction.polygon_px
            polygons_um.append(shapely.polygons(polygon_px * mpp) if polygon_px else None)
        is_manual = [correction.source == MANUAL_POLYGON_SOURCE for correction in self.corrections]
        return CorrectionArrays(
            stack_positions_px(self.corrections) * mpp,
            np.array(types, int),
            np.array(polygons_um, object),
            np.array(is_manual, bool),
        )

    @cached_property
    def lymphocyte_reference(self) -> LymphocyteReference:
        """The small lymphocytes of the entire slide, whichever region is analysed."""

        def detect_slide_tissue() -> TissueMask:
            if self.is_whole_slide:
                return self.tissue
            return load_tissue(self.slide, self.cache, shapely.box(0, 0, *self.slide.size_um))[0]

        # Tiles are classified in threads, and `cached_property` has no lock.
        with self._reference_lock:
            return load_reference(self._detector, detect_slide_tissue)

    @cached_property
    def patches(self) -> Patches:
        """The corrected, classified cells grouped by patch."""
        return self._build_patches(len(self.cell_types))

    @cached_property
    def excluded_regions(self) -> list[Region]:
        """The regions of ink, folds and blur, whose cells are discarded."""
        return build_excluded_regions(self._collect_artefact_runs(), self.region_um)

    @cached_property
    def excluded_um(self) -> shapely.Geometry:
        """The union of `excluded_regions`."""
        return shapely.union_all([region.polygon_um for region in self.excluded_regions])

    @cached_property
    def _detector(self) -> CellDetector:
        segmenter = self.cell_models.segmenter
        if self.imported_polygons:
            imported_segmenter = ImportedSegmenter(self.imported_polygons, segmenter)
            return CellDetector(self.slide, self.cache, self.cell_models, imported_segmenter)
        return CellDetector(self.slide, self.cache, self.cell_models, segmenter)

    @property
    def _region_key(self) -> str:
        return compute_digest(self.region_um.wkb, TISSUE_REVISION)

    def validate_stain(self) -> None:
        """Raise QulymphError if the slide is not H&E. Tissue detection includes this check."""
        _ = self.tissue

    def find_tiles_near(self, positions_um: NDArray[np.float64]) -> list[Tile]:
        """Return the tiles within CORRECTION_RADIUS_UM of any of the (N, 2) positions."""
        return [
            tile
            for tile in self.tiles
            if tile.expand_by(CORRECTION_RADIUS_UM).contains_points(positions_um).any()
        ]

    def map_tiles[T](
        self, stage: str, function: Callable[[Tile], T], tiles: list[Tile] | None = None
    ) -> Iterator[T]:
        """Yield `function(tile)` in order for `tiles`, by default all, computing in threads."""
        if tiles is None:
            tiles = self.tiles
        self.progress(stage, 0, len(tiles))
        for done_count, result in enumerate(map_in_threads(function, tiles), 1):
            yield result
            self.progress(stage, done_count, len(tiles))

    def load_corrected_cells(self, tile: Tile) -> tuple[CellTable, CorrectionIndices]:
        """Return the cells in both `tile` and `region_um`, after additions and deletions."""
        # First, because a small slide's reference segments the same tiles.
        is_relative = self.cell_models.cell_classifier.rules is CellRules.RELATIVE
        reference = self.lymphocyte_reference if is_relative else None
        cells, artefact_runs = self._detector.detect_tile(tile)
        self._artefact_runs[tile] = artefact_runs
        correction_indices = np.full(len(cells), -1)
        positions_um = self.correction_arrays.positions_um
        is_nearby = tile.expand_by(CORRECTION_RADIUS_UM).contains_points(positions_um)
        if is_nearby.any():
            cells, correction_indices = apply_corrections(
                cells,
                self.correction_arrays,
                np.flatnonzero(is_nearby),
                self._detector.measure_polygons,
            )
        is_inside = tile.contains_points(cells.centres_um)
        if not self.is_whole_slide:
            # Copied, because threads cannot share the index that Shapely builds on a geometry.
            region_um = shapely.from_wkb(self.region_um.wkb)
            is_inside &= shapely.contains_xy(region_um, cells.centres_um)
        cells = cells.select(is_inside)
        types = classify_by_reference(cells, reference) if reference else classify_by_shape(cells)
        return replace(cells, rule_types=types), correction_indices[is_inside]

    def classify_tile(
        self, tile: Tile, label_type_count: int = _MAX_TYPE_COUNT
    ) -> tuple[CellTable, NDArray[np.uint8], CorrectionIndices]:
        """Return the result of `load_corrected_cells` with each cell's index into `cell_types`.

        A label overrides the prediction if it is one of the first `label_type_count` cell types.
        """
        cells, correction_indices = self.load_corrected_cells(tile)
        if tile not in self._predicted_types:
            self._predicted_types[tile] = self.cell_models.cell_classifier.predict_types(cells)
        # The index -1 of an uncorrected cell selects the appended value, which is no valid label.
        labels = np.r_[self.correction_arrays.types, label_type_count][correction_indices]
        types = np.where(labels < label_type_count, labels, self._predicted_types[tile])
        return cells, types.astype(np.uint8), correction_indices

    def load_typed_cells(self, tile: Tile) -> TypedCells:
        """Return the tile's corrected cells, and each cell's index into `cell_types`."""
        cells, types, _ = self.classify_tile(tile)
        return cells, types

    def load_cells(self) -> CellTable:
        """Return all cells in `region_um`, corrected and with the names of their types."""
        typed_tiles = list(self.map_tiles(Stage.NUCLEUS_DETECTION, self.load_typed_cells))
        cells = concatenate_cells([tile_cells for tile_cells, _ in typed_tiles])
        types = np.concatenate([np.zeros(0, np.uint8), *(types for _, types in typed_tiles)])
        type_names = np.array([cell_type.name for cell_type in self.cell_types])
        return cells.with_types(type_names[types])

    def _build_patches(
        self, type_count: int, use_labels: bool = True, include_deep_features: bool = False
    ) -> Patches:
        """Group the cells by patch, applying labels of the first `type_count` cell types only."""
        label_type_count = type_count if use_labels else 0

        def build_nodes(tile: Tile) -> CellNodes:
            cells, types, _ = self.classify_tile(tile, label_type_count)
            return build_cell_nodes(cells, types, include_deep_features)

        return group_into_patches(self.map_tiles(Stage.NUCLEUS_DETECTION, build_nodes), type_count)

    def _collect_artefact_runs(self) -> ArtefactRuns:
        """Return the artefacts of all tiles. With imported nuclei nothing counts as an artefact."""

        def load_runs(tile: Tile) -> ArtefactRuns:
            if tile in self._artefact_runs:
                return self._artefact_runs[tile]
            return self._detector.detect_artefacts(tile)

        runs = map_in_threads(load_runs, self.tiles if self.uses_segmenter else [])
        return np.vstack([np.zeros((0, 4), np.int32), *runs])
