"""Candidate follicles: connected areas of high probability, each with a description as a whole."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.features import compute_scale
from qulymph.compartments.grid import (
    EPITHELIAL_CHANNEL,
    GRID_UM,
    LYMPHOCYTE_CHANNEL,
    MEDIUM_CELL_CHANNEL,
    CellGrid,
    Window,
)
from qulymph.compartments.morphology import (
    CROSS,
    Mask,
    compute_depth,
    fill_holes,
    label_components,
    split_at_necks,
)

MIN_PROBABILITY = 0.45
_MIN_RIM_PROBABILITY = 0.2
"""Squares on a follicle's border average its cells with those outside, so they score lower."""
_MIN_DIAMETER_UM = 60
_MAX_WIDTH_UM = 1500
"""A wider sheet of follicle cells is diffuse."""
_RING_WIDTH = 3
"""In squares times `compute_scale`."""
_MARGIN = 8
_SECTOR_COUNT = 6
_MAX_CELL_COUNT = 2000
"""Beyond this, a larger size is no further evidence of a follicle."""
_SMALL_CELL_COUNT = 130
"""Below this, a candidate is more often a venule or a cluster of histiocytes than a follicle."""
_MAX_CONTRAST = 0.4
"""A few cells can reach a higher contrast by chance, so it is no further evidence."""


class Candidate(NamedTuple):
    """A possible follicle."""

    window: Window
    mask: Mask
    description: NDArray[np.float64]
    """The result of `describe_candidate`."""


def expand_window(window: Window, shape: tuple[int, ...]) -> Window:
    """Return `window` with room for the ring around a candidate, inside a grid of `shape`."""
    rows, columns = (
        slice(max(span.start - _MARGIN, 0), min(span.stop + _MARGIN, length))
        for span, length in zip(window, shape, strict=True)
    )
    return rows, columns


def describe_candidate(
    grid: CellGrid, window: Window, mask: Mask, probability: NDArray[np.float32]
) -> NDArray[np.float64] | None:
    """Compare `mask` with the ring around it; return None if too little tissue surrounds it.

    `probability` is that of a follicle in `window`. The six values are the log cell count, its
    deficit to _SMALL_CELL_COUNT, the mean probability, and the differences to the ring in density,
    in the size and darkness of nuclei, and in the fraction of epithelial cells. None of them
    depends on a mantle.
    """
    sums = grid.read_sums(window)
    distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)
    is_ring = ~mask & (distance <= _RING_WIDTH * compute_scale(grid))
    is_ring &= (sums[..., 0] > 0) & (probability <= MIN_PROBABILITY)
    offsets = np.argwhere(is_ring) - np.argwhere(mask).mean(0)
    sectors = (np.arctan2(*offsets.T) / (2 * np.pi) * _SECTOR_COUNT // 1 % _SECTOR_COUNT).astype(
        int
    )
    inside = sums[mask].sum(0)
    if len(np.unique(sectors)) < 2 or not inside[0]:
        return None
    ring = sums[is_ring]
    lymphocytosis = sums[..., LYMPHOCYTE_CHANNEL] - sums[..., MEDIUM_CELL_CHANNEL]
    sector_counts = np.bincount(sectors, ring[:, 0])
    has_cells = sector_counts > 0
    sector_means = (
        np.bincount(sectors, lymphocytosis[is_ring])[has_cells] / sector_counts[has_cells]
    )
    epithelial_difference = 0.0
    if grid.channel_count > EPITHELIAL_CHANNEL:
        epithelial_difference = inside[EPITHELIAL_CHANNEL] / inside[0]
        epithelial_difference -= ring[:, EPITHELIAL_CHANNEL].sum() / ring[:, 0].sum()
    cell_count = inside[0] * GRID_UM**2 / grid.lymphocyte_area_um2
    # The second lowest contrast: a follicle has a border on nearly all sides.
    contrast = np.sort(sector_means)[1] - lymphocytosis[mask].sum() / inside[0]
    return np.array(
        [
            np.log(min(cell_count, _MAX_CELL_COUNT)),
            np.log(min(cell_count / _SMALL_CELL_COUNT, 1)),
            probability[mask].mean(),
            inside[0] / mask.sum() - ring[:, 0].mean(),
            min(contrast, _MAX_CONTRAST),
            epithelial_difference,
        ]
    )


def find_candidates(grid: CellGrid, probability: NDArray[np.float32]) -> Iterator[Candidate]:
    """Yield the areas of plausible size in the (rows, columns) follicle `probability`."""
    is_probable = (probability > MIN_PROBABILITY).view(np.uint8)
    ids, statistics = label_components(cv2.morphologyEx(is_probable, cv2.MORPH_OPEN, CROSS) > 0)
    for component_id, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), 1):
        bounds = np.s_[top : top + height, left : left + width]
        for part in split_at_necks(ids[bounds] == component_id):
            rows, columns = part[0] + top, part[1] + left
            window = expand_window(
                np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1], grid.shape
            )
            mask = np.zeros(probability[window].shape, bool)
            mask[rows - window[0].start, columns - window[1].start] = True
            mask = fill_holes(mask)
            diameter_um = 2 * np.sqrt(mask.sum() / np.pi) * GRID_UM
            width_um = 2 * compute_depth(mask).max() * GRID_UM
            if diameter_um >= _MIN_DIAMETER_UM and width_um <= _MAX_WIDTH_UM:
                description = describe_candidate(grid, window, mask, probability[window])
                if description is not None:
                    rim = cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
                    rim &= (probability[window] > _MIN_RIM_PROBABILITY) & (ids[window] == 0)
                    yield Candidate(window, mask | rim, description)
