"""Subpixel contours by ray casting, which are valid polygons by construction.

Rays leave a nucleus's centre at equal parametric angles of its best-fitting ellipse, so that the
ends of elongated nuclei are preserved. A polygon whose vertices have increasing angles cannot
intersect itself.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

_MIN_RAY_LENGTH_PX = 0.5
_STEP_PX = 0.7
_LARGE_AREA_PX = 220
"""A nucleus of at least this area gets `_LARGE_RAY_COUNT` vertices."""
_SMALL_RAY_COUNT = 16
_LARGE_RAY_COUNT = 24


@njit(cache=True, nogil=True)
def _compute_directions(ray_count: int) -> NDArray[np.float64]:
    """Return the (ray_count, 2) cosines and sines of equally spaced angles."""
    directions = np.empty((ray_count, 2))
    for ray in range(ray_count):
        angle = 2 * np.pi * ray / ray_count
        directions[ray, 0] = np.cos(angle)
        directions[ray, 1] = np.sin(angle)
    return directions


@njit(cache=True, nogil=True)
def _compute_moments(labels: NDArray[np.int32], count: int) -> NDArray[np.float64]:
    """Return (count, 6): area, mean x, mean y, and the covariances xx, xy and yy."""
    moments = np.zeros((count, 6))
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            if labels[y, x]:
                index = np.uint64(labels[y, x] - 1)
                moments[index, 0] += 1
                moments[index, 1] += x
                moments[index, 2] += y
                moments[index, 3] += x * x
                moments[index, 4] += x * y
                moments[index, 5] += y * y
    for row in moments:
        area = row[0]
        row[1] /= area
        row[2] /= area
        # 1/12 is the variance within one pixel.
        row[3] = row[3] / area - row[1] ** 2 + 1 / 12
        row[4] = row[4] / area - row[1] * row[2]
        row[5] = row[5] / area - row[2] ** 2 + 1 / 12
    return moments


@njit(cache=True, nogil=True, inline="always")
def _interpolate_signed_logit(
    labels: NDArray[np.int32], logits: NDArray[np.float32], label: int, x: float, y: float
) -> float:
    """Return a value that is positive inside nucleus `label`, zero on its boundary."""
    height, width = labels.shape
    left, top = np.floor(x), np.floor(y)
    total = 0.0
    for row in (top, top + 1):
        # Unsigned indices need no test for wraparound.
        row_index = np.uint64(min(max(int(row), 0), height - 1))
        row_weight = 1 - abs(y - row)
        for column in (left, left + 1):
            column_index = np.uint64(min(max(int(column), 0), width - 1))
            magnitude = min(abs(logits[row_index, column_index]), 2.0)
            weight = (1 - abs(x - column)) * row_weight
            # Branchless, because the sign is unpredictable near a boundary.
            sign = 2.0 * (labels[row_index, column_index] == label) - 1.0
            total += weight * (sign * magnitude)
    return total


@njit(cache=True, nogil=True, inline="always")
def _compute_max_ray_length(position: float, direction: float, size: float) -> float:
    """Return the length at which a ray leaves the image along one axis."""
    edge = size - 0.5 if direction > 0 else -0.5
    return abs(edge - position) / max(abs(direction), 1e-9)


@njit(cache=True, nogil=True)
def trace_contours(
    labels: NDArray[np.int32], count: int, logits: NDArray[np.float32], width: float, height: float
) -> tuple[NDArray[np.float64], NDArray[np.float32], NDArray[np.int64]]:
    """Trace the `count` nuclei of the (H, W) `labels`, whose boundaries are where `logits` are 0.

    Returns (count, 2) centres in pixels from the image's top left corner, (V, 2) vertices relative
    to them, and (count + 1,) offsets into the vertices. No vertex exceeds `width` or `height`.
    """
    moments = _compute_moments(labels, count)
    offsets = np.zeros(count + 1, np.int64)
    for index in range(count):
        is_small = moments[index, 0] < _LARGE_AREA_PX
        offsets[index + 1] = offsets[index] + (_SMALL_RAY_COUNT if is_small else _LARGE_RAY_COUNT)
    small_directions = _compute_directions(_SMALL_RAY_COUNT)
    large_directions = _compute_directions(_LARGE_RAY_COUNT)
    centres = np.empty((count, 2))
    vertices = np.empty((offsets[-1], 2), np.float32)
    for index in range(count):
        _, x, y, xx, xy, yy = moments[index]
        x, y = min(x, width - 1), min(y, height - 1)
        centres[index, 0] = x + 0.5
        centres[index, 1] = y + 0.5
        # Make the ellipse slightly rounder, so that adjacent rays stay distinct.
        regularisation = 0.02 * (xx + yy)
        xx += regularisation
        yy += regularisation
        # The square root of the covariance matrix C is (C + root_determinant * I) / norm.
        root_determinant = np.sqrt(xx * yy - xy * xy)
        norm = np.sqrt(xx + yy + 2 * root_determinant)
        ray_count = offsets[index + 1] - offsets[index]
        # An inscribed polygon has less area than its curve; this factor compensates.
        area_correction = np.sqrt(2 * np.pi / ray_count / np.sin(2 * np.pi / ray_count))
        directions = small_directions if ray_count == _SMALL_RAY_COUNT else large_directions
        for ray in range(ray_count):
            cos, sin = directions[ray, 0], directions[ray, 1]
            dx = ((xx + root_determinant) * cos + xy * sin) / norm
            dy = (xy * cos + (yy + root_determinant) * sin) / norm
            radial_std = np.sqrt(dx * dx + dy * dy)
            dx, dy = dx / radial_std, dy / radial_std
            # Search from the outside inwards, so that a pale interior cannot end the ray early.
            length = 2.6 * radial_std + 1
            previous_logit = -1.0
            while length > 0:
                logit = _interpolate_signed_logit(
                    labels, logits, index + 1, x + length * dx, y + length * dy
                )
                if logit > 0:
                    length += _STEP_PX * logit / (logit - previous_logit)
                    break
                length -= _STEP_PX
                previous_logit = logit
            max_length = min(
                _compute_max_ray_length(x, dx, width), _compute_max_ray_length(y, dy, height)
            )
            length = min(max(length * area_correction, _MIN_RAY_LENGTH_PX), max_length)
            vertices[offsets[index] + ray, 0] = length * dx
            vertices[offsets[index] + ray, 1] = length * dy
    return centres, vertices, offsets
