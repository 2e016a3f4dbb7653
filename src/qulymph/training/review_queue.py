"""Selects the cells of a slide that the user is asked to label next."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.classifier import CellClassifier, build_classifier_inputs
from qulymph.cells.table import CellTable
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, ignore_progress
from qulymph.storage.corrections import CorrectionStore
from qulymph.training.active_learning import (
    REVIEW_BATCH_SIZE,
    get_lymphoid_probabilities,
    select_review_cells,
)
from qulymph.training.classifier_update import get_inherited_stages
from qulymph.training.labelled_cells import (
    POPULATION_CELL_COUNT,
    POPULATION_TILE_COUNT,
    LabelledCells,
    sample_cells,
)
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses

_NEAREST_CANDIDATE_COUNT = 2 * REVIEW_BATCH_SIZE


def _select_class_candidates(
    cells: CellTable, class_name: str, classifier: CellClassifier, labelled: LabelledCells | None
) -> CellTable:
    """Return the `cells` that are predicted as `class_name`, or are nearest to its labelled cells.

    The latter finds cells of a class that has too few labels to be learned.
    """
    is_class = np.array([cell_type.name == class_name for cell_type in classifier.cell_types])
    is_candidate = is_class[classifier.predict_types(cells)]
    has_label = [label.label == class_name for label in labelled.corrections] if labelled else []
    if labelled and any(has_label):
        inputs = build_classifier_inputs(cells)
        class_mean = build_classifier_inputs(labelled.cells)[has_label].mean(0)
        squared_distances = (((inputs - class_mean) / (inputs.std(0) + 1e-6)) ** 2).sum(1)
        is_candidate[np.argsort(squared_distances)[:_NEAREST_CANDIDATE_COUNT]] = True
    return cells.select(is_candidate)


def select_review_positions(
    slide: WorkspaceSlide,
    training_slides: Sequence[WorkspaceSlide],
    pipeline: Pipeline,
    corrections: CorrectionStore,
    seed: int,
    progress: Progress = ignore_progress,
    class_name: str | None = None,
) -> NDArray[np.float64]:
    """Return the (N, 2) centres, in pixels, of the most informative unlabelled cells of `slide`.

    They are ranked by a classifier fitted to the current labels of `training_slides`. With
    `class_name`, only cells that have that type or resemble its labelled cells are returned.
    """
    stage = None
    if labelled := LabelledCells.from_slides(training_slides, pipeline, corrections, progress):
        (stage,) = labelled.fit_stages(np.ones((1, len(labelled.cells)), bool), [])
    classifier = pipeline.cell_models.cell_classifier
    inherited_stages = get_inherited_stages(classifier, corrections)
    classifier = replace(classifier, stages=(*inherited_stages, *filter(None, [stage])))
    positions_px = np.zeros((0, 2))
    for _, analysis in iterate_analyses([slide], pipeline, corrections, progress):
        for cells in sample_cells(analysis, POPULATION_CELL_COUNT, POPULATION_TILE_COUNT, seed):
            if class_name is not None:
                cells = _select_class_candidates(cells, class_name, classifier, labelled)
            if not len(cells):
                continue
            cell_indices = select_review_cells(
                build_classifier_inputs(cells),
                cells.get_rule_types(),
                stage,
                REVIEW_BATCH_SIZE,
                np.random.default_rng(seed),
                get_lymphoid_probabilities(cells),
            )
            positions_px = cells.centres_um[cell_indices] / analysis.slide.mpp
    return positions_px
