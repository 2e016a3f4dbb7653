"""From class probabilities on the grid to connected regions: follicles, mantles and the rest."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.candidates import find_candidates
from qulymph.compartments.classes import (
    GERMINAL_CENTRE_INDEX,
    INTERFOLLICULAR_INDEX,
    MANTLE_INDEX,
    NO_CLASS,
)
from qulymph.compartments.features import compute_features
from qulymph.compartments.grid import GRID_UM, CellGrid
from qulymph.compartments.model import CompartmentModel
from qulymph.compartments.morphology import (
    CROSS,
    Mask,
    grow_labels,
    label_components,
    select_largest_component,
)

_MIN_CUSTOM_FRACTION = 0.35
"""A follicle takes a user's follicle class if that has this fraction of its probability."""
_MAX_MANTLE_THICKNESS_UM = 200
_MIN_REGION_AREA_UM2 = 8000
_MIN_SCORE = 80

type Scores = NDArray[np.uint8]
"""(rows, columns, C) probabilities from 0 to 255; all 0 outside tissue."""


class Regions(NamedTuple):
    """A partition of the grid."""

    labels: NDArray[np.uint8]
    """(rows, columns) class indices, or NO_CLASS."""
    follicle_ids: NDArray[np.int32]
    """(rows, columns): a positive number for each follicle, and 0 elsewhere."""


def predict_scores(grid: CellGrid, model: CompartmentModel, class_count: int) -> Scores:
    """Return the scores of `class_count` classes, of which the first are the model's."""
    scores = np.zeros((*grid.shape, class_count), np.uint8)
    for chunk in compute_features(grid):
        probabilities = model.predict(chunk.features)
        scores[chunk.window][chunk.is_tissue, : probabilities.shape[1]] = probabilities * 255 + 0.5
    return scores


def _select_follicle_class(totals: NDArray[np.float64]) -> int:
    """Return a follicle's class from the total score of each follicle class in it."""
    custom_totals = np.where(np.arange(len(totals)) == GERMINAL_CENTRE_INDEX, 0, totals)
    if custom_totals.sum() >= _MIN_CUSTOM_FRACTION * totals.sum():
        return int(custom_totals.argmax())
    return GERMINAL_CENTRE_INDEX


def _label_other_classes(scores: Scores, is_follicle_class: Mask) -> NDArray[np.uint8]:
    """Return the most probable class that is no follicle; interfollicular if all are improbable."""
    labels = np.full(scores.shape[:2], INTERFOLLICULAR_INDEX, np.uint8)
    best_scores = np.full_like(labels, _MIN_SCORE)
    for class_index in np.flatnonzero(~is_follicle_class):
        labels[scores[..., class_index] > best_scores] = class_index
        np.maximum(best_scores, scores[..., class_index], out=best_scores)
    labels[~scores.any(2)] = NO_CLASS
    return labels


def _remove_detached_mantles(labels: NDArray[np.uint8], is_follicle: Mask) -> None:
    """Keep the mantle that a short path through mantle connects to a follicle."""
    is_mantle = labels == MANTLE_INDEX
    is_attached = cv2.dilate(is_follicle.view(np.uint8), CROSS) > 0
    for step in range(round(_MAX_MANTLE_THICKNESS_UM / GRID_UM) - 1):
        # Alternating 4- and 8-connected steps approximates Euclidean distance.
        kernel = CROSS if step % 2 else np.ones((3, 3), np.uint8)
        is_attached = (cv2.dilate(is_attached.view(np.uint8), kernel) > 0) & is_mantle
    labels[is_mantle & ~is_attached] = INTERFOLLICULAR_INDEX


def _merge_small_regions(labels: NDArray[np.uint8], is_follicle: Mask) -> None:
    """Give small regions, other than follicles, the class of their neighbours."""
    is_small = np.zeros(labels.shape, bool)
    for class_index in np.unique(labels[~is_follicle]):
        ids, statistics = label_components((labels == class_index) & ~is_follicle)
        min_area_um2 = _MIN_REGION_AREA_UM2 / (4 if class_index == MANTLE_INDEX else 1)
        is_small |= (statistics[:, cv2.CC_STAT_AREA] * GRID_UM**2 < min_area_um2)[ids] & (ids > 0)
    merged = labels.copy()
    grow_labels(merged, is_small | is_follicle)
    # A small gap between follicles is no glass, although the nearest large region may be.
    is_small &= (merged != NO_CLASS) | (cv2.dilate(is_follicle.view(np.uint8), CROSS) == 0)
    labels[is_small] = merged[is_small]


def find_regions(
    grid: CellGrid,
    model: CompartmentModel,
    scores: Scores,
    is_follicle_class: Mask,
    is_corrected: Mask,
    is_corrected_follicle: Mask,
) -> Regions:
    """Partition `grid` by its `scores`. `is_follicle_class` is a (C,) mask.

    A follicle that lies mostly in `is_corrected` is omitted, so that no rim of it remains around
    the correction. Mantles are kept around follicles and around `is_corrected_follicle`.
    """
    labels = _label_other_classes(scores, is_follicle_class)
    follicle_ids = np.zeros(labels.shape, np.int32)
    probability = (scores[..., is_follicle_class].sum(2, dtype=np.float32) / 255).astype(np.float32)
    for follicle_id, (window, mask, description) in enumerate(
        find_candidates(grid, probability), 1
    ):
        mask = select_largest_component(mask & (follicle_ids[window] == 0))
        class_index = _select_follicle_class(scores[window][mask].sum(0) * 1.0 * is_follicle_class)
        is_accepted = model.accepts_follicle(description, class_index, grid.channel_count)
        if is_accepted and mask.any() and is_corrected[window][mask].mean() < 0.5:
            follicle_ids[window][mask] = follicle_id
            labels[window][mask] = class_index
    _remove_detached_mantles(labels, (follicle_ids > 0) | is_corrected_follicle)
    _merge_small_regions(labels, follicle_ids > 0)
    return Regions(labels, follicle_ids)
