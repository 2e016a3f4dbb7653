"""Selection of the unlabelled cells whose labels would improve the cell classifier most."""

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.classifier import ClassifierStage
from qulymph.cells.rule_based import LARGE, RULE_BASED_TYPES
from qulymph.cells.table import MEASUREMENTS, CellTable
from qulymph.models.coarse_types import COARSE_TYPES

REVIEW_BATCH_SIZE = 25
"""The number of cells that are reviewed before the classifier is retrained."""
_CANDIDATES_PER_SELECTION = 30
_LARGE_CELL_WEIGHT = 4
"""Large lymphoid cells are rare and decide the diagnosis, so their group is drawn more often."""
_BLAST_EXPONENTS = {"Area µm^2": 2, "Circularity": 1, "Chromatin texture": 1}
"""The weight of each measurement's rank in the blast score."""
_MIN_SCORE_FACTOR = 0.7
"""Scores get a random factor between this and 1, so that skipped cells do not always return."""


def get_lymphoid_probabilities(cells: CellTable) -> NDArray[np.float16] | None:
    """Return the segmenter's (N,) probabilities of a lymphoid cell; None if it has no types."""
    if cells.coarse_probabilities is None:
        return None
    return cells.coarse_probabilities[:, COARSE_TYPES.index("lymphoid")]


def _compute_blast_scores(
    points: NDArray[np.float32], lymphoid_probabilities: NDArray[np.float16] | None
) -> NDArray[np.float64]:
    """Return (N,) scores that are high for the large, round, vesicular and lymphoid `points`.

    The score is a product of ranks, so it does not depend on the stain or the pixel size.
    """
    factors = [
        (points[:, MEASUREMENTS.index(name)], exponent)
        for name, exponent in _BLAST_EXPONENTS.items()
    ]
    if lymphoid_probabilities is not None:
        factors.append((lymphoid_probabilities.astype(np.float32), 1))
    scores = np.ones(len(points))
    for values, exponent in factors:
        scores *= (np.searchsorted(np.sort(values), values, "right") / len(points)) ** exponent
    return scores


def _sample_diverse_points(
    points: NDArray[np.float32], count: int, rng: np.random.Generator
) -> list[int]:
    """Return up to `count` indices by k-means++ seeding, which is diverse but robust to outliers.

    Unlike scikit-learn's `kmeans_plusplus`, it starts at index 0, the most uncertain cell, and
    never repeats an index when points coincide.
    """
    selected_indices = [0]
    squared_distances = np.full(len(points), np.inf)
    while len(selected_indices) < min(count, len(points)):
        new_distances = ((points - points[selected_indices[-1]]) ** 2).sum(1) + 1e-9
        squared_distances = np.minimum(squared_distances, new_distances)
        squared_distances[selected_indices] = 0
        probabilities = squared_distances / squared_distances.sum()
        selected_indices.append(int(rng.choice(len(points), p=probabilities)))
    return selected_indices


def select_review_cells(
    candidates: NDArray[np.float32],
    rule_types: NDArray[np.uint8],
    stage: ClassifierStage | None,
    count: int,
    rng: np.random.Generator,
    lymphoid_probabilities: NDArray[np.float16] | None = None,
) -> NDArray[np.int64]:
    """Return up to `count` row indices of the (N, D) classifier inputs `candidates`.

    The cells are uncertain under `stage`, diverse, and interleaved by predicted class. Cells that
    resemble no class are grouped by their (N,) `rule_types`, so that rare types are reviewed too.
    Of the large cells, those are chosen that look most like blasts.
    """
    points = (candidates - candidates.mean(0)) / (candidates.std(0) + 1e-6)
    groups = rule_types.astype(int)
    confidence = rng.random(len(points))
    if stage:
        probabilities, similarity = stage.predict(candidates)
        groups = np.where(similarity < 0, groups, len(RULE_BASED_TYPES) + probabilities.argmax(1))
        if len(stage.classes) > 1:
            sorted_probabilities = np.sort(probabilities)
            margins = sorted_probabilities[:, -1] - sorted_probabilities[:, -2]
            confidence = np.where(similarity < 0, confidence, margins)
    queues = []
    ranks = []
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        quota = max(1, min(count, len(indices) * count // min(200, len(points))))
        if group == LARGE:
            # A diverse sample of large cells would be mostly histiocytes and merged outlines.
            scores = _compute_blast_scores(
                points[indices],
                None if lymphoid_probabilities is None else lymphoid_probabilities[indices],
            )
            scores *= rng.uniform(_MIN_SCORE_FACTOR, 1, len(indices))
            queues.append(indices[np.argsort(-scores)[:quota]])
        else:
            candidate_count = _CANDIDATES_PER_SELECTION * quota
            uncertain = indices[np.argsort(confidence[indices])[:candidate_count]]
            queues.append(uncertain[_sample_diverse_points(points[uncertain], quota, rng)])
        weight = _LARGE_CELL_WEIGHT if group == LARGE else 1
        ranks.append(np.arange(len(queues[-1])) / weight)
    interleaved = np.concatenate(queues)[np.argsort(np.concatenate(ranks), kind="stable")]
    return np.asarray(interleaved[:count], np.int64)
