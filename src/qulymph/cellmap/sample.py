"""The cells that a map shows, and their conversion to and from corrections."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cellmap.embedding import compute_embedding
from qulymph.cells.classifier import build_classifier_inputs
from qulymph.cells.corrections import (
    NO_CELL,
    NO_LABEL,
    NO_MATCH,
    CorrectionArrays,
    apply_corrections,
)
from qulymph.cells.table import CellTable, concatenate_cells
from qulymph.errors import QulymphError
from qulymph.features.cell_models import CellModels
from qulymph.features.extractors import Arrays
from qulymph.filesystem import compute_digest, get_code_version
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress
from qulymph.storage.cache import get_cached_arrays
from qulymph.storage.corrections import (
    MANUAL_POLYGON_SOURCE,
    Correction,
    CorrectionStore,
    stack_positions_px,
)
from qulymph.storage.identity import record_fingerprint, resolve_slide_identity
from qulymph.training.labelled_cells import sample_cells
from qulymph.workspace.base import Workspace
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses

MAX_CELL_COUNT = 50_000
_MAX_TILE_COUNT = 300
_CORRECTION_SOURCE = "map"
_EMBEDDING_STAGE = "Laying out the map"


@dataclass(frozen=True)
class MappedSlide:
    """A slide with the identity and the (2,) pixel size under which its cells were sampled."""

    source: WorkspaceSlide
    identity: str
    mpp: NDArray[np.float64]


def compute_input_key(cell_models: CellModels) -> str:
    """Return a digest of the models that determine a sample's cells and classifier inputs."""
    encoder_key = cell_models.encoder.key if cell_models.encoder else None
    rules = cell_models.cell_classifier.rules
    return compute_digest(cell_models.segmenter.cache_key, encoder_key, rules.value)


def _sample_and_embed(
    slides: list[WorkspaceSlide], pipeline: Pipeline, progress: Progress
) -> Arrays:
    """Return the arrays of a `CellTable` sample, with its `positions` and `slide_indices`."""
    chunks = []
    slide_indices = []
    for slide, analysis in iterate_analyses(slides, pipeline, None, progress):
        max_cell_count = MAX_CELL_COUNT // len(slides)
        max_tile_count = _MAX_TILE_COUNT // len(slides) + 1
        for cells in sample_cells(analysis, max_cell_count, max_tile_count):
            chunks.append(cells)
            slide_indices += [slides.index(slide)] * len(cells)
    if not chunks:
        raise QulymphError("No cell was found, so there is nothing to map.")
    cells = concatenate_cells(chunks)
    progress(_EMBEDDING_STAGE, 0, 1)
    positions = compute_embedding(build_classifier_inputs(cells))
    progress(_EMBEDDING_STAGE, 1, 1)
    return {**cells.to_arrays(), "positions": positions, "slide_indices": np.array(slide_indices)}


def _match_corrections(
    cells: CellTable, corrections: list[Correction], mpp: NDArray[np.float64]
) -> NDArray[np.object_]:
    """Return the labels of one slide's `cells`, as `MapSample.find_labels` does."""
    is_manual = np.array([correction.source == MANUAL_POLYGON_SOURCE for correction in corrections])
    polygons_um = np.full(len(corrections), None)
    for index in np.flatnonzero(is_manual):
        polygons_um[index] = shapely.polygons(np.array(corrections[index].polygon_px) * mpp)
    # Labels are read from `corrections`, so one type index serves for all of them.
    types = [0 if item.label else NO_CELL if item.is_deletion else NO_LABEL for item in corrections]
    arrays = CorrectionArrays(
        stack_positions_px(corrections) * mpp, np.array(types), polygons_um, is_manual
    )
    retained_cells, correction_indices = apply_corrections(
        cells, arrays, np.arange(len(corrections)), measure_polygons=lambda _: []
    )
    # As complex numbers, the centres can be compared by `isin`.
    is_retained = np.isin(cells.centres_um @ [1, 1j], retained_cells.centres_um @ [1, 1j])
    labels = np.full(len(cells), None)
    labels[is_retained] = [
        "" if index == NO_MATCH else corrections[index].label for index in correction_indices
    ]
    return labels


@dataclass(frozen=True)
class MapSample:
    """N uncorrected cells of a workspace's analysed slides, and their embedding."""

    slides: list[MappedSlide]
    cells: CellTable
    positions: NDArray[np.float32]
    """(N, 2), in the unit square."""
    slide_indices: NDArray[np.int64]
    """(N,) indices into `slides`."""

    @classmethod
    def from_workspace(cls, workspace: Workspace, pipeline: Pipeline, progress: Progress) -> Self:
        """Sample and embed the cells of the analysed slides, or load both from the cache."""
        store = workspace.corrections
        assert store is not None
        slides = []
        analysis_keys = []
        for slide, analysis in iterate_analyses(
            workspace.analysed_slides, pipeline, None, progress
        ):
            identity = resolve_slide_identity(store, analysis.slide)
            slides.append(MappedSlide(slide, identity, analysis.slide.mpp))
            analysis_keys.append(analysis.key)
        input_key = compute_input_key(pipeline.cell_models)
        key = compute_digest(analysis_keys, input_key, MAX_CELL_COUNT, get_code_version())
        arrays = get_cached_arrays(
            f"maps/of-{key}",
            "map",
            lambda: _sample_and_embed([slide.source for slide in slides], pipeline, progress),
        )
        cells = CellTable.from_arrays(arrays)
        return cls(slides, cells, arrays["positions"], arrays["slide_indices"])

    def build_mask(self, cell_indices: list[int]) -> NDArray[np.bool_]:
        """Return the (N,) mask of `cell_indices`. Raises ValueError for an invalid index."""
        cell_count = len(self.cells)
        if not all(type(index) is int and 0 <= index < cell_count for index in cell_indices):
            raise ValueError(f"cell_indices must be integers from 0 to {cell_count - 1}.")
        mask = np.zeros(cell_count, bool)
        mask[np.array(cell_indices, int)] = True
        return mask

    def select_cell(self, cell_index: int) -> tuple[MappedSlide, CellTable]:
        """Return the slide of the cell at `cell_index`, and a table of that cell alone."""
        cell = self.cells.select(self.build_mask([cell_index]))
        return self.slides[self.slide_indices[cell_index]], cell

    def find_labels(self, store: CorrectionStore) -> NDArray[np.object_]:
        """Return each cell's label (N,): "" if it has none, None if it was deleted or redrawn."""
        labels = np.full(len(self.cells), "", object)
        for slide_index, slide in enumerate(self.slides):
            if corrections := store.list_active(slide.identity):
                mask = self.slide_indices == slide_index
                labels[mask] = _match_corrections(self.cells.select(mask), corrections, slide.mpp)
        return labels

    def store_labels(
        self, store: CorrectionStore, mask: NDArray[np.bool_], label: str, object_id: str
    ) -> None:
        """Add a correction with `label` and `object_id` for each cell of the (N,) `mask`."""
        cells = self.cells.select(mask)
        corrections = []
        for slide_index, centre_um, polygon_um in zip(
            self.slide_indices[mask], cells.centres_um, cells.to_polygons_um(), strict=True
        ):
            slide = self.slides[slide_index]
            x, y = (centre_um / slide.mpp).round(2).tolist()
            vertices_px = shapely.get_coordinates(polygon_um)[:-1] / slide.mpp
            correction = Correction(
                slide_identity=slide.identity,
                slide_name=slide.source.name,
                x=x,
                y=y,
                label=label,
                source=_CORRECTION_SOURCE,
                polygon_px=vertices_px.round(2).tolist(),
                object_id=object_id,
            )
            corrections.append(correction)
        store.add(corrections)
        for slide in self.list_slides(mask):
            if slide.identity not in store.fingerprints:
                # If the slide is unreachable, its next analysis records the fingerprint.
                with suppress(QulymphError), slide.source.open_slide() as opened_slide:
                    record_fingerprint(store, opened_slide)

    def list_slides(self, mask: NDArray[np.bool_]) -> list[MappedSlide]:
        """Return the slides that have a cell of the (N,) `mask`."""
        return [self.slides[index] for index in np.unique(self.slide_indices[mask])]
