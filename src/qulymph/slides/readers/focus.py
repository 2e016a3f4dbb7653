"""Selecting the focal plane of a Z-stack."""

from collections.abc import Callable, Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError

type PlaneReader = Callable[[int, int, int, int, int, int], NDArray[np.uint8]]
"""Returns RGB pixels for (z_index, level, x, y, width, height)."""

_WINDOW_PX = 256
_WINDOW_COUNT = 12
_PROBES_PER_AXIS = 12


def _measure_sharpness(rgb: NDArray[np.uint8]) -> float:
    """Return the variance of the Laplacian of Gaussian, which sensor noise hardly affects."""
    smoothed = cv2.GaussianBlur(rgb[..., 1].astype(np.float32), (0, 0), 1.0)
    return float(cv2.Laplacian(smoothed, cv2.CV_32F).var())


def find_sharpest_plane(
    read_plane: PlaneReader, z_count: int, level_sizes: Sequence[tuple[int, int]]
) -> int:
    """Return the index of the plane that is sharpest at level 0, in the most textured windows."""
    if z_count == 1:
        return 0
    full_size = np.array(level_sizes[0])
    coarse_size = np.array(level_sizes[-1])
    probe_spacing = np.maximum(coarse_size // _PROBES_PER_AXIS, np.minimum(coarse_size, 16))
    probe_size = np.minimum(probe_spacing, _WINDOW_PX)
    probe_origins = (
        np.array(list(product(*map(range, coarse_size // probe_spacing)))) * probe_spacing
    )
    # Sharpness, unlike darkness, is low on both glass and unscanned black.
    textures = [
        _measure_sharpness(
            read_plane(z_count // 2, len(level_sizes) - 1, *origin, *probe_size.tolist())
        )
        for origin in probe_origins.tolist()
    ]
    centres = probe_origins[np.argsort(textures, stable=True)[-_WINDOW_COUNT:]] + probe_size / 2
    window_size = np.minimum(full_size, _WINDOW_PX)
    window_origins = (centres * full_size / coarse_size - window_size / 2).clip(
        0, full_size - window_size
    )
    windows = [(*origin, *window_size.tolist()) for origin in window_origins.astype(int).tolist()]
    scores = [
        sum(_measure_sharpness(read_plane(z_index, 0, *window)) for window in windows)
        for z_index in range(z_count)
    ]
    return int(np.argmax(scores))


def select_plane(
    read_plane: PlaneReader,
    z_count: int,
    level_sizes: Sequence[tuple[int, int]],
    z_index: int | None,
) -> int:
    """Return `z_index` after a range check, or the sharpest plane if it is None."""
    if z_index is None:
        return find_sharpest_plane(read_plane, z_count, level_sizes)
    if not 0 <= z_index < z_count:
        raise QulymphError(f"z_index is {z_index}, but the image has planes 0 to {z_count - 1}.")
    return z_index
