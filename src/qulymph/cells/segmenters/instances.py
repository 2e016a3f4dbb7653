"""Instance labels from the U-Net's maps, by centre voting.

Each foreground pixel votes for its predicted centre, and pixels whose votes lead to the same local
maximum form one nucleus. Every step is local to about one nucleus's width, so overlapping tiles
give the same instances.
"""

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from qulymph.cells.segmenters.settings import UnetSettings

# Both were selected on the validation images.
VOTE_SIGMA_PX = 1.5
VOTE_ITERATION_COUNT = 3


@njit(cache=True, nogil=True, inline="always")
def _split_coordinate(coordinate: float, size: int) -> tuple[int, float]:
    """Clamp `coordinate` to an axis of `size` pixels; return its integer and fractional parts."""
    coordinate = min(max(coordinate, 0.0), size - 1.001)
    # The mask shows the compiler that the index is not negative, so it omits the wraparound.
    integer = int(coordinate) & 0xFFFFFF
    return integer, coordinate - integer


@njit(cache=True, nogil=True, inline="always")
def _interpolate_bilinear(
    maps: NDArray[np.float32], channel: int, x: int, y: int, x_fraction: float, y_fraction: float
) -> float:
    upper_left, upper_right = maps[channel, y, x], maps[channel, y, x + 1]
    lower_left, lower_right = maps[channel, y + 1, x], maps[channel, y + 1, x + 1]
    upper = upper_left + x_fraction * (upper_right - upper_left)
    lower = lower_left + x_fraction * (lower_right - lower_left)
    return float(upper + y_fraction * (lower - upper))


@njit(cache=True, nogil=True)
def _cast_votes(
    maps: NDArray[np.float32], logit_threshold: float, iteration_count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Return each pixel's vote total, and the flat index that it votes for (-1 for background)."""
    _, height, width = maps.shape
    votes = np.zeros((height, width), np.float32)
    target_indices = np.full((height, width), -1, np.int32)
    columns = np.empty(width, np.int64)
    targets = np.empty((width, 2))
    # One pass over a row per iteration, so that the CPU can overlap the work of several pixels.
    for row in range(height):
        count = 0
        for column in range(width):
            # Branchless: a background pixel is overwritten by the next.
            columns[count] = column
            targets[count, 0] = column + maps[2, row, column]
            targets[count, 1] = row + maps[3, row, column]
            count += not maps[0, row, column] <= logit_threshold
        # Offsets are more accurate near the centre, so follow them repeatedly.
        for _ in range(iteration_count - 1):
            for index in range(count):
                x, x_fraction = _split_coordinate(targets[index, 0], width)
                y, y_fraction = _split_coordinate(targets[index, 1], height)
                offset_x = _interpolate_bilinear(maps, 2, x, y, x_fraction, y_fraction)
                offset_y = _interpolate_bilinear(maps, 3, x, y, x_fraction, y_fraction)
                targets[index, 0] = x + x_fraction + offset_x
                targets[index, 1] = y + y_fraction + offset_y
        for index in range(count):
            x, x_fraction = _split_coordinate(targets[index, 0], width)
            y, y_fraction = _split_coordinate(targets[index, 1], height)
            votes[y, x] += (1 - x_fraction) * (1 - y_fraction)
            votes[y, x + 1] += x_fraction * (1 - y_fraction)
            votes[y + 1, x] += (1 - x_fraction) * y_fraction
            votes[y + 1, x + 1] += x_fraction * y_fraction
            nearest_index = (y + (y_fraction > 0.5)) * width + x + (x_fraction > 0.5)
            target_indices[row, columns[index]] = nearest_index
    return votes, target_indices


@njit(cache=True, nogil=True)
def _find_local_maximum(votes: NDArray[np.float32], row: int, column: int) -> tuple[int, int]:
    """Return the (row, column) at which hill climbing over 5 x 5 neighbourhoods ends."""
    height, width = votes.shape
    while True:
        best_row, best_column, best_vote = row, column, votes[row, column]
        for y in range(max(row - 2, 0), min(row + 3, height)):
            for x in range(max(column - 2, 0), min(column + 3, width)):
                # Unsigned indices need no test for wraparound.
                vote = votes[np.uint64(y), np.uint64(x)]
                if vote > best_vote:
                    best_row, best_column, best_vote = y, x, vote
        if best_row == row and best_column == column:
            return row, column
        row, column = best_row, best_column


@njit(cache=True, nogil=True)
def _group_by_peak(
    votes: NDArray[np.float32],
    target_indices: NDArray[np.int32],
    maps: NDArray[np.float32],
    min_area_px: int,
    min_depth: float,
    min_confidence: float,
) -> tuple[NDArray[np.int32], int]:
    """Label each pixel by the peak of its vote, and discard small or uncertain instances."""
    height, width = votes.shape
    peak_labels = np.zeros(height * width, np.int32)
    labels = np.zeros((height, width), np.int32)
    areas = np.zeros(height * width // 4 + 2, np.int32)
    max_depths = np.zeros(len(areas), np.float32)
    probability_sums = np.zeros(len(areas), np.float32)
    peak_count = 0
    for row in range(height):
        for column in range(width):
            if target_indices[row, column] < 0:
                continue
            target = np.uint64(target_indices[row, column])
            if peak_labels[target] == 0:
                y, x = divmod(target_indices[row, column], width)
                peak_row, peak_column = _find_local_maximum(votes, y, x)
                peak = peak_row * width + peak_column
                if peak_labels[peak] == 0 and peak_count + 1 < len(areas):
                    peak_count += 1
                    peak_labels[peak] = peak_count
                peak_labels[target] = peak_labels[peak]
            label = np.uint32(peak_labels[target])
            labels[row, column] = label
            areas[label] += 1
            max_depths[label] = max(max_depths[label], maps[1, row, column])
            probability_sums[label] += 1 / (1 + np.exp(-maps[0, row, column]))
    final_labels = np.zeros(peak_count + 1, np.int32)
    count = 0
    for peak in range(1, peak_count + 1):
        if areas[peak] < min_area_px or max_depths[peak] < min_depth:
            continue
        if max_depths[peak] + probability_sums[peak] / max(areas[peak], 1) >= min_confidence:
            count += 1
            final_labels[peak] = count
    for row in range(height):
        for column in range(width):
            labels[row, column] = final_labels[np.uint32(labels[row, column])]
    return labels, count


def label_instances(
    maps: NDArray[np.float32], settings: UnetSettings
) -> tuple[NDArray[np.int32], int]:
    """Return (H, W) labels from 1 (0 is background) for (4, H, W) `maps`, and their count."""
    votes, target_indices = _cast_votes(maps, settings.logit_threshold, VOTE_ITERATION_COUNT)
    smoothed_votes = np.asarray(cv2.GaussianBlur(votes, (0, 0), VOTE_SIGMA_PX), np.float32)
    return _group_by_peak(
        smoothed_votes,
        target_indices,
        maps,
        settings.min_area_px,
        settings.min_depth,
        settings.min_confidence,
    )
