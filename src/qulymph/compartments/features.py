"""The classifier's inputs: cell statistics averaged over neighbourhoods of several sizes."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.grid import SQUARES_PER_PATCH, CellGrid, Window

SIGMAS = 0.8, 1.6, 3.5, 9.0
"""The standard deviations of the Gaussian neighbourhoods, in squares times `compute_scale`."""
_TYPICAL_LYMPHOCYTE_AREA_UM2 = 11.0
_CHUNK_SIZE = 128
_MIN_DENSITY = 0.03
"""In cells per lymphocyte area. A denser square is tissue even if the tissue mask omits it."""
_PRIOR_DENSITY = 0.004
"""Shrinks the means of a nearly empty neighbourhood towards 0."""

type Features = NDArray[np.float32]
"""(N, len(SIGMAS), channels). Channel 0 is the square root of the density; the rest are means."""


class FeatureChunk(NamedTuple):
    """The features of the tissue in one window of a grid."""

    window: Window
    is_tissue: NDArray[np.bool_]
    """(rows, columns), with N true values."""
    features: Features


def blur(image: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """Return `image` convolved with a Gaussian that is truncated at 3 `sigma`."""
    kernel_size = 2 * int(3 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma), np.float32)


def compute_scale(grid: CellGrid) -> float:
    """Return the factor on distances that gives a neighbourhood the same number of cells on any
    slide, whatever its shrinkage or the error in its pixel size."""
    return float(np.clip((grid.lymphocyte_area_um2 / _TYPICAL_LYMPHOCYTE_AREA_UM2) ** 0.5, 0.7, 2))


def _find_tissue(grid: CellGrid) -> NDArray[np.bool_]:
    scale = SQUARES_PER_PATCH
    return np.asarray(cv2.resize(grid.tissue_fraction, None, fx=scale, fy=scale) > 0.75)


def compute_features(grid: CellGrid) -> Iterator[FeatureChunk]:
    """Yield the features of all tissue in chunks of bounded size."""
    if not grid.blocks:
        return
    has_tissue = _find_tissue(grid)
    row_count, column_count = grid.shape
    sigmas = [sigma * compute_scale(grid) for sigma in SIGMAS]
    halo = int(3 * (sigmas[0] + sigmas[-1]))
    core = np.s_[halo:-halo, halo:-halo]
    for top, left in product(range(0, row_count, _CHUNK_SIZE), range(0, column_count, _CHUNK_SIZE)):
        bottom = min(top + _CHUNK_SIZE, row_count)
        right = min(left + _CHUNK_SIZE, column_count)
        window = np.s_[top:bottom, left:right]
        sums = grid.read_sums(np.s_[top - halo : bottom + halo, left - halo : right + halo])
        counts = sums[..., 0].copy()
        density = blur(counts, sigmas[0])
        is_tissue = has_tissue[window] | (density[core] > _MIN_DENSITY)
        if not is_tissue.any():
            continue
        # The mean density around each cell, unlike the mean per area, is not lowered by glass or
        # by the edge of a selection.
        sums[..., 0] *= density
        features = np.empty((is_tissue.sum(), len(SIGMAS), sums.shape[2]), np.float32)
        for index, sigma in enumerate(sigmas):
            weights = blur(counts, sigma)[core][is_tissue, None] + _PRIOR_DENSITY
            features[:, index] = blur(sums, sigma)[core][is_tissue] / weights
        features[:, 0, 0] = density[core][is_tissue]
        features[..., 0] = np.sqrt(features[..., 0].clip(0))
        yield FeatureChunk(window, is_tissue, features)
