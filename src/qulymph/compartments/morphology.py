"""Morphological operations on masks of grid squares."""

import cv2
import numpy as np
from numpy.typing import NDArray

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_MAX_NECK_RATIO = 0.7
"""Two parts are separated where they are joined by a neck of at most this relative width."""
_CORE_WINDOW_RATIO = 8

type Mask = NDArray[np.bool_]


def label_components(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the 4-connected components, with 0 outside `mask`, and OpenCV's statistics."""
    _, ids, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return np.asarray(ids, np.int32), np.asarray(statistics, np.int32)


def select_largest_component(mask: Mask) -> Mask:
    """Return the largest 4-connected component of `mask`."""
    ids, statistics = label_components(mask)
    statistics[0] = 0
    return np.asarray(mask & (ids == statistics[:, cv2.CC_STAT_AREA].argmax()))


def compute_depth(mask: Mask) -> NDArray[np.float32]:
    """Return each square's distance to the nearest square outside `mask` or outside the array."""
    padded = np.pad(mask, 1).view(np.uint8)
    depth = cv2.distanceTransform(padded, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return np.ascontiguousarray(depth[1:-1, 1:-1], np.float32)


def grow_labels[T: np.generic](labels: NDArray[T], is_pending: Mask) -> None:
    """Give each pending square the value of the nearest other square, in place."""
    if is_pending.any() and not is_pending.all():
        _, nearest = cv2.distanceTransformWithLabels(
            is_pending.view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        labels[is_pending] = labels[~is_pending][nearest[is_pending].astype(np.intp) - 1]


def fill_holes(mask: Mask) -> Mask:
    """Fill the holes of `mask` that are less than half its size."""
    ids, statistics = label_components(~np.pad(mask, 1))
    is_small = statistics[:, cv2.CC_STAT_AREA] < 0.5 * mask.sum()
    is_small[ids[0, 0]] = False
    return np.asarray(mask | is_small[ids[1:-1, 1:-1]])


def split_at_necks(mask: Mask) -> list[tuple[NDArray[np.intp], ...]]:
    """Return the rows and columns of one part for each distinct maximum of the depth of `mask`."""
    depth = compute_depth(mask)
    is_peak = (depth >= cv2.dilate(depth, np.ones((5, 5), np.uint8))) & (depth >= 2)
    peaks = np.argwhere(is_peak)[np.argsort(-depth[is_peak], kind="stable")]
    seeds = np.zeros(mask.shape, np.int32)
    seed_count = 0
    for row, column in peaks.tolist():
        if seeds[row, column]:
            continue
        # A core that leaves this window is long, and is treated as several.
        radius = int(_CORE_WINDOW_RATIO * depth[row, column])
        top = max(row - radius, 0)
        left = max(column - radius, 0)
        window = np.s_[top : row + radius + 1, left : column + radius + 1]
        core = (depth[window] > _MAX_NECK_RATIO * depth[row, column]).view(np.uint8)
        cv2.floodFill(core, None, (column - left, row - top), 2)
        if not seeds[window][core == 2].any():
            seed_count += 1
            seeds[window][core == 2] = seed_count
    if seed_count < 2:
        return [np.nonzero(mask)]
    grow_labels(seeds, seeds == 0)
    rows, columns = np.nonzero(mask)
    part_ids = seeds[rows, columns]
    order = np.argsort(part_ids, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(part_ids[order])) + 1)
    return [(rows[indices], columns[indices]) for indices in parts]
