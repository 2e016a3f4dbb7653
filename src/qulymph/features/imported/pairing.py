"""Pairing of a feature file with its slide: the patches' positions, and the cells in them."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.features.imported.files import FeatureFile, find_feature_path, read_feature_file
from qulymph.features.imported.spec import FeatureSpec
from qulymph.features.patches import Patches
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM

_MIN_PATCH_UM = 24
_MAX_PATCH_UM = 1100


@dataclass(frozen=True)
class PairedFeatures:
    """A feature file whose P patches are located in a slide's frame."""

    file: FeatureFile
    spec: FeatureSpec
    """That of `file`, with the measured `patch_um`."""
    origins_um: NDArray[np.float64]
    """(P, 2) x and y of the top left corners."""
    size_um: NDArray[np.float64]
    """The width and height of every patch."""


def require_feature_path(directory: Path | None, slide_path: Path) -> Path:
    """Return the slide's feature file in `directory`, or raise QulymphError."""
    if directory is None:
        raise QulymphError(
            "The model needs imported features; give their directory with --features, or copy the "
            "files into a directory named 'features' beside the QuPath project's file."
        )
    if path := find_feature_path(directory, slide_path):
        return path
    raise QulymphError(
        f"{directory} has no features of {slide_path.name}; add {slide_path.stem}.h5, or give "
        "--features the directory that contains it, such as TRIDENT's features_ENCODER."
    )


def _validate_extent(file: FeatureFile, origins_px: NDArray[np.float64], slide: Slide) -> None:
    """Raise QulymphError if the file's slide size or coordinates belong to another image."""
    width, height = slide.reader.level_sizes[0]
    if file.slide_size_px not in (None, (width, height)):
        assert file.slide_size_px
        mismatch = "was computed from a slide of {:,} x {:,} px".format(*file.slide_size_px)
    elif ((origins_px >= (width, height)) | (origins_px <= (-width, -height))).any():
        mismatch = "has coords outside the slide"
    else:
        return
    raise QulymphError(
        f"{file.path} {mismatch}, but {slide.path.name} has {width:,} x {height:,} px; give the "
        "features of this slide, with coords in pixels of its level 0."
    )


def _snap_to_grid(
    origins_um: NDArray[np.float64], size_um: NDArray[np.float64], mpp: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the exact squares of the patch grid if every box is within one pixel of one.

    A file stores integer pixels, and that rounding would move cells into adjacent patches.
    """
    grid_origins_um = (origins_um / PATCH_UM).round() * PATCH_UM
    errors_um = np.vstack([origins_um - grid_origins_um, size_um - PATCH_UM])
    if (np.abs(errors_um) < mpp).all():
        return grid_origins_um, np.full(2, PATCH_UM)
    return origins_um, size_um


def load_paired_features(
    directory: Path | None, slide: Slide, default_patch_um: float | None = None
) -> PairedFeatures:
    """Read the features of `slide` from `directory`, and convert their coordinates to its frame.

    `default_patch_um` applies to a file that has a single patch and does not state its size.
    """
    file = read_feature_file(require_feature_path(directory, slide.path))
    origins_px = file.require_origins("to pair it with its slide")
    if not slide.reader.has_file_coordinates:
        raise QulymphError(
            f"QuPath crops or transforms {slide.path.name} in a way that the coords of {file.path} "
            "cannot follow; add the slide to the project unchanged, or annotate its file."
        )
    _validate_extent(file, origins_px, slide)
    size_px = file.patch_size_level0_px or (default_patch_um or PATCH_UM) / slide.mpp.max()
    # The coordinates ignore the scanned area's offset, and any crop or rotation in QuPath.
    file_to_um = slide.mpp[:, None] * np.linalg.inv(slide.frame.matrix)[:2]
    diagonal_um = file_to_um[:, :2] @ (size_px, size_px)
    origins_um = origins_px @ file_to_um[:, :2].T + file_to_um[:, 2] + diagonal_um.clip(max=0)
    origins_um, size_um = _snap_to_grid(origins_um, np.abs(diagonal_um), slide.mpp)
    if not _MIN_PATCH_UM <= size_um.min() <= size_um.max() <= _MAX_PATCH_UM:
        raise QulymphError(
            f"{file.path} has patches of {size_px:g} px, or {size_um.max():.3g} µm, but "
            f"{_MIN_PATCH_UM} to {_MAX_PATCH_UM:,} µm are supported; check the slide's pixel size, "
            "and that coords are in pixels of level 0."
        )
    patch_um = round(float(size_um.max()), 1) if file.patch_size_level0_px else None
    return PairedFeatures(file, replace(file.spec, patch_um=patch_um), origins_um, size_um)


def regroup_cells(
    patches: Patches, origins_um: NDArray[np.float64], size_um: NDArray[np.float64]
) -> Patches:
    """Return the cells of `patches` grouped by the boxes of `size_um` at the (P, 2) `origins_um`.

    A cell occurs in every box that contains it, with its position relative to that box. The
    result's `coordinates` are those of the grid square that contains each box's centre.
    """
    offsets = patches.offsets
    patch_indices = {tuple(key): index for index, key in enumerate(patches.coordinates.tolist())}
    first_squares = (origins_um // PATCH_UM).astype(int)
    end_squares = ((origins_um + size_um) // PATCH_UM).astype(int) + 1
    type_counts = np.zeros((len(origins_um), patches.type_counts.shape[1]), np.int64)
    cell_indices = [np.zeros(0, np.int64)]
    positions_um = [np.zeros((0, 2), np.float32)]
    for box_index, origin_um in enumerate(origins_um):
        columns, rows = map(range, first_squares[box_index], end_squares[box_index], strict=True)
        for row, column in product(rows, columns):
            if (index := patch_indices.get((column, row))) is None:
                continue
            shift_um = np.array([column, row]) * PATCH_UM - origin_um
            shifted_um = patches.positions_um[offsets[index] : offsets[index + 1]] + shift_um
            is_inside = ((shifted_um >= 0) & (shifted_um < size_um)).all(1)
            cell_indices.append(offsets[index] + np.flatnonzero(is_inside))
            positions_um.append(shifted_um[is_inside].astype(np.float32))
            types = patches.types[cell_indices[-1]]
            type_counts[box_index] += np.bincount(types, minlength=type_counts.shape[1])
    indices = np.concatenate(cell_indices)
    return Patches(
        locate_centres(origins_um, size_um),
        type_counts,
        np.concatenate(positions_um),
        patches.types[indices],
        patches.node_features[indices],
    )


def locate_centres(
    origins_um: NDArray[np.float64], size_um: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return the (P, 2) column and row of the grid square that contains each box's centre."""
    return np.asarray((origins_um + size_um / 2) // PATCH_UM, np.int64)
