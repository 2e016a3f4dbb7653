"""Instance segmentation metrics, as the HoVer-Net paper defines them."""

from collections.abc import Iterable

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

MATCH_RADIUS_PX = 12
"""For the detection F1 score, the maximum distance between matched centroids."""


def rasterise(polygons_px: Iterable[shapely.Polygon], shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Return labels of `shape` (H, W): i + 1 where polygon i contains the pixel's centre."""
    labels = np.zeros(shape, np.int32)
    height, width = shape
    for label, polygon in enumerate(polygons_px, 1):
        left, top, right, bottom = np.clip(polygon.bounds, 0, (width, height, width, height))
        box = np.s_[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
        y, x = np.mgrid[box]
        labels[box][shapely.contains_xy(polygon, x + 0.5, y + 0.5)] = label
    return labels


def _relabel_consecutively(labels: NDArray[np.integer]) -> NDArray[np.int64]:
    """Remove gaps in the label values. It is faster than scikit-image's `relabel_sequential`."""
    is_used = np.bincount(labels.ravel()) > 0
    is_used[0] = True
    return np.asarray((is_used.cumsum() - 1)[labels])


def _compute_centroids(labels: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the (row, column) centroid of each instance of the consecutive `labels`."""
    flat_labels = labels.ravel()
    sums = [np.bincount(flat_labels, axis.ravel())[1:] for axis in np.indices(labels.shape)]
    return np.stack(sums, 1) / np.bincount(flat_labels)[1:, None]


def _compute_overlap_scores(
    true_labels: NDArray[np.int64], predicted_labels: NDArray[np.int64]
) -> tuple[float, float]:
    """Return the panoptic quality and aggregated Jaccard index of two consecutive label maps."""
    true_count = int(true_labels.max())
    predicted_count = int(predicted_labels.max())
    if not true_count or not predicted_count:
        score = float(true_count == predicted_count)
        return score, score
    shape = (true_count + 1, predicted_count + 1)
    pair_indices = (true_labels * shape[1] + predicted_labels).ravel()
    contingency = np.bincount(pair_indices, minlength=shape[0] * shape[1]).reshape(shape)
    true_areas = contingency.sum(1)[1:]
    predicted_areas = contingency.sum(0)[1:]
    intersections = contingency[1:, 1:]
    unions = true_areas[:, None] + predicted_areas - intersections
    ious = intersections / unions
    panoptic_quality = ious[ious > 0.5].sum() / ((true_count + predicted_count) / 2)

    has_overlap = ious.max(1) > 0
    best_predictions = ious.argmax(1)[has_overlap]
    best_pairs = (np.flatnonzero(has_overlap), best_predictions)
    unmatched_area = true_areas[~has_overlap].sum()
    unmatched_area += np.delete(predicted_areas, best_predictions).sum()
    jaccard_index = intersections[best_pairs].sum() / (unions[best_pairs].sum() + unmatched_area)
    return panoptic_quality, jaccard_index


def score_images(
    pairs: Iterable[tuple[NDArray[np.integer], NDArray[np.integer]]],
) -> dict[str, float]:
    """Score (true, predicted) label maps: PQ and AJI are means over images, F1 is over nuclei."""
    panoptic_qualities = []
    jaccard_indices = []
    match_count = 0
    instance_count = 0
    for pair in pairs:
        true_labels, predicted_labels = map(_relabel_consecutively, pair)
        panoptic_quality, jaccard_index = _compute_overlap_scores(true_labels, predicted_labels)
        panoptic_qualities.append(panoptic_quality)
        jaccard_indices.append(jaccard_index)
        distances = cdist(_compute_centroids(true_labels), _compute_centroids(predicted_labels))
        match_count += int((distances[linear_sum_assignment(distances)] <= MATCH_RADIUS_PX).sum())
        instance_count += sum(distances.shape)
    return {
        "PQ": float(np.mean(panoptic_qualities)),
        "AJI": float(np.mean(jaccard_indices)),
        "F1": 2 * match_count / max(instance_count, 1),
    }
