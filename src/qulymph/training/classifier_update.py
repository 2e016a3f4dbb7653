"""Refits a workspace's stage of the cell classifier, and cross-validates the change."""

import logging
from dataclasses import replace

import numpy as np

from qulymph.cells.classifier import CellClassifier, ClassifierStage
from qulymph.errors import QulymphError
from qulymph.storage.corrections import CorrectionStore
from qulymph.training.cell_classifier import MIN_LABEL_COUNT
from qulymph.training.classifier_scores import PHASES, CellClassifierScores
from qulymph.training.labelled_cells import LabelledCells

logger = logging.getLogger(__name__)


def get_inherited_stages(
    classifier: CellClassifier, store: CorrectionStore
) -> tuple[ClassifierStage, ...]:
    """Return the stages of `classifier` that were not fitted to the labels in `store`."""
    return tuple(stage for stage in classifier.stages if stage.correction_id not in store)


def update_cell_classifier(
    classifier: CellClassifier,
    labelled: LabelledCells,
    store: CorrectionStore,
    recall_classes: list[str],
) -> tuple[CellClassifier, CellClassifierScores]:
    """Replace the stage fitted to `store` with a new one. Inherited stages stay before it."""
    inherited_stages = get_inherited_stages(classifier, store)
    last_training_time = max(
        (stage.latest_label_time for stage in classifier.stages if stage.correction_id in store),
        default=0,
    )
    label_times = np.array([correction.time for correction in labelled.corrections])
    labels = np.array([correction.label for correction in labelled.corrections])
    fold_indices, split_by = labelled.assign_folds()

    # The previous classifier has seen held-out labels, so it too is refitted without them.
    all_labels_mask = np.ones(len(labels), bool)
    mask_by_phase = {"before": label_times <= last_training_time, "after": all_labels_mask}
    trials = [(phase, fold) for phase in PHASES for fold in np.unique(fold_indices)]
    trial_masks = [mask_by_phase[phase] & (fold_indices != fold) for phase, fold in trials]
    masks = np.array([all_labels_mask, *trial_masks])
    new_stage, *trial_stages = labelled.fit_stages(masks, recall_classes)
    if not new_stage:
        raise QulymphError(f"No class has the {MIN_LABEL_COUNT} labelled cells needed; label more.")
    for name in sorted(set(labels) - {cell_type.name for cell_type in new_stage.classes}):
        logger.warning(
            "%s needs %d labels to be learned; its cells keep it.", name, MIN_LABEL_COUNT
        )

    predictions_by_phase = {phase: np.empty(len(labels), object) for phase in PHASES}
    known_classes: dict[str, set[str]] = {phase: set() for phase in PHASES}
    for (phase, fold), stage in zip(trials, trial_stages, strict=True):
        stages = (*inherited_stages, stage) if stage else inherited_stages
        trial_classifier = replace(classifier, stages=stages)
        type_names = np.array([cell_type.name for cell_type in trial_classifier.cell_types])
        is_held_out = fold_indices == fold
        known_classes[phase] |= set(labels[is_held_out]) & set(type_names)
        type_indices = trial_classifier.predict_types(labelled.cells.select(is_held_out))
        predictions_by_phase[phase][is_held_out] = type_names[type_indices]

    new_stage = replace(
        new_stage,
        correction_id=labelled.corrections[0].id,
        latest_label_time=float(label_times.max()),
    )
    scores = CellClassifierScores.from_predictions(
        labels, predictions_by_phase, known_classes, split_by
    )
    return replace(classifier, stages=(*inherited_stages, new_stage)), scores
