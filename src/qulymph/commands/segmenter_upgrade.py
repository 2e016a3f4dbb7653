"""The change of a workspace's cell models, and its effect on the stored corrections."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.corrections import NO_CELL, NO_MATCH, SAME_CELL_UM, find_cell_indices
from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER, create_segmenter
from qulymph.config import SegmenterConfig
from qulymph.errors import QulymphError
from qulymph.features.cell_models import CellModels
from qulymph.features.encoders.encoder import CELL_ENCODER, Encoder
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress
from qulymph.storage.corrections import CorrectionStore
from qulymph.training.classifier_update import get_inherited_stages
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses

_MATCHING_STAGE = "Matching corrections"
logger = logging.getLogger(__name__)


def configure_cell_models(
    cell_models: CellModels,
    segmenter_config: SegmenterConfig,
    features: str | None,
    upgrade: bool,
    store: CorrectionStore,
) -> CellModels:
    """Return `cell_models` with the options of `RetrainingConfig` applied.

    Classifier stages that were trained on other inputs or other rule-based types are dropped.
    """
    segmenter = cell_models.segmenter
    if upgrade or segmenter_config.weights or segmenter_config.name != DEFAULT_SEGMENTER:
        segmenter = create_segmenter(
            segmenter_config.name, segmenter_config.weights, segmenter.device
        )
    encoder = cell_models.encoder
    if features:
        encoder = Encoder.fetch(CELL_ENCODER) if features == "resnet34" else None
    classifier = cell_models.cell_classifier
    untrained = CellClassifier() if upgrade else replace(classifier, stages=())
    has_same_cells = (
        segmenter.cache_key == cell_models.segmenter.cache_key
        and untrained.rules is classifier.rules
    )
    if upgrade and has_same_cells:
        raise QulymphError("The new segmenter and cell types are already in use; nothing changed.")
    if has_same_cells and encoder == cell_models.encoder:
        return cell_models
    inherited_stages = get_inherited_stages(classifier, store)
    if names := sorted({item.name for stage in inherited_stages for item in stage.classes}):
        logger.warning(
            "The types %s were learned in another project from other inputs, so they are dropped; "
            "label cells or merge that project's corrections to learn them again.",
            ", ".join(names),
        )
    return CellModels(segmenter, untrained, encoder)


def _count_unmatched(analysis: SlideAnalysis) -> int:
    """Count the labels and deletions in the analysed region that match no detected nucleus."""
    arrays = analysis.correction_arrays
    is_included = ~arrays.is_manual_polygon & shapely.contains_xy(
        analysis.region_um, arrays.positions_um
    )
    positions_um = arrays.positions_um[is_included]
    # As in `apply_corrections`, a deletion must also match the nucleus's centre.
    tolerances_um = np.where(arrays.types[is_included] == NO_CELL, SAME_CELL_UM, np.inf)
    is_matched = np.zeros(len(positions_um), bool)
    uncorrected = replace(analysis, corrections=[])
    tiles = analysis.find_tiles_near(positions_um)
    for cells, _ in uncorrected.map_tiles(_MATCHING_STAGE, uncorrected.load_corrected_cells, tiles):
        cell_indices = find_cell_indices(cells, positions_um)
        indices = np.flatnonzero(cell_indices != NO_MATCH)
        displacements_um = cells.centres_um[cell_indices[indices]] - positions_um[indices]
        is_matched[indices] |= np.hypot(*displacements_um.T) <= tolerances_um[indices]
    return int((~is_matched).sum())


def count_unmatched_corrections(
    slides: Sequence[WorkspaceSlide], pipeline: Pipeline, store: CorrectionStore, progress: Progress
) -> int:
    """Return how many corrections of `slides` have no nucleus of `pipeline` at their position."""
    if not store.list_active():
        return 0
    counts_by_identity = {
        analysis.slide_identity: _count_unmatched(analysis)
        for _, analysis in iterate_analyses(slides, pipeline, store, progress)
        if analysis.corrections
    }
    return sum(counts_by_identity.values())
