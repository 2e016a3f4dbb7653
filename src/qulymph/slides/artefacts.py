"""Detection of ink, folds and blur, in which nuclei are unreliable, on a grid of 6 µm blocks.

The thresholds are conservative, since densely packed lymphocytes are dark and low in contrast
too. Each rule has a fixed radius, so the result hardly depends on the tiling or on a selection.
"""

from typing import Any

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.tiling import ANALYSIS_MPP

ARTEFACT_TYPES = ("ink", "fold", "blur")
"""An artefact's label is its index here plus one. Label 0 means no artefact."""
_BLOCK_PX = 12
BLOCK_UM = _BLOCK_PX * ANALYSIS_MPP
_MIN_GLASS_VALUE = 200
_MIN_FOLD_DENSITY = 0.7
_MIN_FOLD_DENSITY_RATIO = 1.35
_FOLD_RADIUS_BLOCKS = 32
"""A fold is denser than the tissue within this radius."""


def _downsample_image(image: NDArray[Any], factor: int) -> NDArray[Any]:
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def _compute_optical_density(green: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(-np.log10((cv2.blur(green.astype(np.float32), (3, 3)) + 1) / 256))


def _measure_contrast(rgb: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the contrast of each block at the scale of chromatin, and at that of nuclei."""
    green = _downsample_image(cv2.extractChannel(rgb, 1), 2).astype(np.float32)
    fine, medium, coarse = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in (0.7, 1.4, 2.8))

    def average_blocks(difference: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(cv2.blur(_downsample_image(difference, _BLOCK_PX // 2), (3, 3)))

    return average_blocks(cv2.absdiff(green, fine)), average_blocks(cv2.absdiff(medium, coarse))


def _find_folds(
    padded_tile: PaddedTile, is_candidate: NDArray[np.bool_], density: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return a mask of the candidate blocks that are much denser than most neighbouring tissue."""
    if not is_candidate.any():
        return is_candidate
    x, y = padded_tile.origin_px // _BLOCK_PX - _FOLD_RADIUS_BLOCKS
    height, width = np.add(is_candidate.shape, 2 * _FOLD_RADIUS_BLOCKS).tolist()
    context_rgb = padded_tile.slide.read_region(x, y, width, height, BLOCK_UM)
    context_density = _compute_optical_density(context_rgb[..., 1])
    window_size = 2 * _FOLD_RADIUS_BLOCKS + 1
    windows = sliding_window_view(context_density, (window_size, window_size))
    neighbours = windows[..., ::4, ::4][is_candidate]
    is_similar = neighbours * _MIN_FOLD_DENSITY_RATIO > density[is_candidate, None, None]
    is_tissue = neighbours > np.log10(255 / _MIN_GLASS_VALUE)
    is_fold = is_candidate.copy()
    is_fold[is_candidate] = is_similar.sum((1, 2)) < 0.4 * is_tissue.sum((1, 2))
    return is_fold


def find_artefacts(padded_tile: PaddedTile) -> NDArray[np.uint8]:
    """Return the (rows, columns) artefact label of each block of `padded_tile`."""
    block_rgb = _downsample_image(padded_tile.rgb, _BLOCK_PX).astype(np.float32)
    red, green, blue = block_rgb.transpose(2, 0, 1)
    darkest_channel = block_rgb.min(2)
    brightest_channel = block_rgb.max(2)
    is_stained = darkest_channel < _MIN_GLASS_VALUE
    # Both stains absorb green most, so in tissue green never exceeds red by much.
    is_coloured = (green > 1.15 * red + 4) | ((green > 0.85 * red) & (blue > 1.7 * red + 10))
    is_dark = cv2.blur(brightest_channel, (3, 3)) < 60
    is_black = is_dark & (darkest_channel > 0.65 * brightest_channel)
    # A scanner fills unscanned areas with pure black.
    is_ink = is_stained & (is_coloured | is_black) & (brightest_channel > 8)

    fine_contrast, coarse_contrast = _measure_contrast(padded_tile.rgb)
    density = _compute_optical_density(green)
    is_fold = _find_folds(
        padded_tile, (density > _MIN_FOLD_DENSITY) & (coarse_contrast < 9), density
    )
    lacks_detail = fine_contrast < 0.26 * coarse_contrast + 0.002 * green
    is_blurred = is_stained & (coarse_contrast > 0.3) & lacks_detail

    labels = np.zeros(is_stained.shape, np.uint8)
    kernel = np.ones((5, 5), np.uint8)
    # Where artefacts overlap, the later one here takes precedence.
    for name, mask in ("blur", is_blurred), ("fold", is_fold), ("ink", is_ink):
        # The threshold removes isolated blocks, and the dilation adds the artefact's border.
        is_core = cv2.blur(mask.astype(np.float32), (5, 5)) > 0.65
        labels[cv2.dilate(is_core.astype(np.uint8), kernel) > 0] = ARTEFACT_TYPES.index(name) + 1
    return labels


def is_artefact_free(
    padded_tile: PaddedTile, labels: NDArray[np.uint8], positions_um: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return an (N,) mask of the (N, 2) positions, in the slide's frame, that have label 0.

    `labels` is the result of `find_artefacts(padded_tile)`.
    """
    columns, rows = ((positions_um // BLOCK_UM).astype(int) - padded_tile.origin_px // _BLOCK_PX).T
    return np.asarray(labels[rows, columns] == 0)


def encode_artefact_runs(padded_tile: PaddedTile, labels: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Run-length encode the non-zero `labels` inside the tile, without its halo.

    Returns (N, 4): row, start column, exclusive end column and label, in the slide's block grid.
    """
    start_block = np.array(padded_tile.tile[:2]) // _BLOCK_PX
    end_block = -(-np.array(padded_tile.tile[2:]) // _BLOCK_PX)
    origin_block = padded_tile.origin_px // _BLOCK_PX
    left, top = start_block - origin_block
    right, bottom = end_block - origin_block
    # The zero padding ends every run within its row.
    tile_labels = np.pad(labels[top:bottom, left:right], ((0, 0), (1, 1)))
    rows, columns = np.nonzero(tile_labels[:, 1:] != tile_labels[:, :-1])
    run_labels = tile_labels[rows, columns + 1]
    start_columns = columns + start_block[0]
    runs = np.c_[rows + start_block[1], start_columns, np.roll(start_columns, -1), run_labels]
    return np.asarray(runs[run_labels > 0], np.int32)
