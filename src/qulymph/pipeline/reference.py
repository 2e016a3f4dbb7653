"""The cached lymphocyte reference of a slide, from a fixed sample of small fields.

The sample does not depend on the analysed region or on corrections, so a selection gets the same
cell types as the whole slide without segmenting all of it.
"""

from collections.abc import Callable
from dataclasses import astuple, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.cells.reference import LymphocyteReference, estimate_reference
from qulymph.cells.segmenters.imported import ImportedSegmenter
from qulymph.cells.table import CellTable, concatenate_cells
from qulymph.features.extractors import Arrays
from qulymph.pipeline.detection import ARTEFACT_REVISION, CellDetector
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.tiling import PATCH_PX, PATCH_UM, Tile, plan_tiles
from qulymph.slides.tissue import TISSUE_REVISION, TissueMask

REFERENCE_REVISION = 4
"""Increment with any change to the sample or to `estimate_reference`, whose result is cached."""
FIELD_PX = 144
"""The width and height of a field, which lies at the centre of a patch."""
_FIELD_COUNT_RANGE = 8, 16
_PATCHES_PER_FIELD = 10
"""With its halo a field costs as much as a patch, so the sample adds a tenth to a small slide."""
_MAX_UNSAMPLED_PATCH_COUNT = 64
"""A slide with no more patches of tissue is measured whole, from the tiles of its analysis."""


def _select_fields(coordinates: NDArray[np.int64], weights: NDArray[np.floating]) -> list[Tile]:
    """Sample fields systematically from the (P, 2) patch `coordinates`, in proportion to `weights`.

    Systematic sampling spreads the fields over the slide and needs no random numbers.
    """
    cumulative_weights = weights.cumsum(dtype=float)
    field_count = np.clip(len(coordinates) // _PATCHES_PER_FIELD, *_FIELD_COUNT_RANGE)
    targets = (np.arange(field_count) + 0.5) / field_count * cumulative_weights[-1]
    indices = np.unique(np.searchsorted(cumulative_weights, targets))
    origins_px = coordinates[indices] * PATCH_PX + (PATCH_PX - FIELD_PX) // 2
    return [Tile(x, y, x + FIELD_PX, y + FIELD_PX) for x, y in origins_px.tolist()]


def _plan_tissue_fields(tissue: TissueMask, size_um: NDArray[np.float64]) -> list[Tile]:
    """Return the fields of a slide's `tissue`, favouring patches that are rich in haematoxylin."""
    if tissue.has_tissue.sum() <= _MAX_UNSAMPLED_PATCH_COUNT:
        return plan_tiles(tissue.has_tissue, tissue.origin, (0, 0, *size_um))
    # Eosin absorbs little red, so the red optical density measures the density of nuclei.
    red = cv2.resize(
        tissue.thumbnail[..., 0], tissue.has_tissue.shape[::-1], interpolation=cv2.INTER_AREA
    )
    weights = (tissue.tissue_fraction * np.log(257 / (red + 1.0))) ** 2 + 1e-9
    coordinates = np.argwhere(tissue.has_tissue)[:, ::-1] + tissue.origin
    return _select_fields(coordinates, weights[tissue.has_tissue])


def _plan_imported_fields(centres_um: NDArray[np.float64]) -> list[Tile]:
    """Return whole patches that contain imported nuclei, which may cover only part of the slide."""
    coordinates, counts = np.unique(
        (centres_um // PATCH_UM).astype(int), axis=0, return_counts=True
    )
    if not len(coordinates):
        return []
    margin_um = (PATCH_PX - FIELD_PX) / 2 * PATCH_UM / PATCH_PX
    return [field.expand_by(margin_um) for field in _select_fields(coordinates, counts**2.0)]


def load_reference(
    detector: CellDetector, detect_slide_tissue: Callable[[], TissueMask]
) -> LymphocyteReference:
    """Return the reference of the detector's slide, measured with the detector's outlines."""
    slide = detector.slide
    if not slide.resolves_nuclei:
        return LymphocyteReference()
    # The reference needs no cell embeddings.
    detector = replace(detector, cell_models=replace(detector.cell_models, encoder=None))

    def detect_field(field: Tile) -> CellTable:
        cells, _ = detector.detect_tile(field)
        return cells.select(field.contains_points(cells.centres_um))

    def compute_arrays() -> Arrays:
        if isinstance(detector.segmenter, ImportedSegmenter):
            fields = _plan_imported_fields(detector.segmenter.polygons.centres_um)
        else:
            fields = _plan_tissue_fields(detect_slide_tissue(), slide.size_um)
        fields = [field for field in fields if field.overlaps_box(np.zeros(2), slide.size_um)]
        cells = concatenate_cells(list(map_in_threads(detect_field, fields)))
        return {"values": np.array(astuple(estimate_reference(cells)), float)}

    revisions = REFERENCE_REVISION, TISSUE_REVISION, ARTEFACT_REVISION
    key = "reference", detector.segmenter.cache_key, *revisions
    area_um2, haematoxylin, cell_count = detector.cache.get(key, compute_arrays)["values"].tolist()
    return LymphocyteReference(area_um2, haematoxylin, int(cell_count))
