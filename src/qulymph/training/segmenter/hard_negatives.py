"""Synthetic erythrocytes and pigment, of which the labelled data sets have too few examples."""

import cv2
import numpy as np
from numpy.typing import NDArray


def _generate_erythrocytes(size_px: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a square thickness map of overlapping discs with dark rims, scattered or packed."""
    thickness = np.zeros((size_px, size_px), np.float32)
    radius_px = rng.uniform(8, 16)
    cluster_std_px = rng.uniform(20, 120)
    cluster_centre = rng.uniform(0, size_px, 2)
    for _ in range(rng.integers(4, 60)):
        centre = rng.normal(cluster_centre, cluster_std_px).astype(int).tolist()
        axes = (radius_px * rng.uniform((0.85, 0.5), (1.15, 1))).astype(int)
        angle = rng.uniform(0, 180)
        body_thickness = rng.uniform(0.7, 1.1)
        rim_thickness = body_thickness * rng.uniform(1, 1.4)
        pallor_axes = (axes * rng.uniform(0, 0.55)).astype(int)
        pallor_thickness = body_thickness * rng.uniform(0.4, 1)
        layers = (axes, rim_thickness), (axes - 2, body_thickness), (pallor_axes, pallor_thickness)
        for layer_axes, value in layers:
            cv2.ellipse(thickness, centre, layer_axes.tolist(), angle, 0, 360, value, cv2.FILLED)
    return thickness


def _generate_pigment(size_px: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a square thickness map of irregular clumps of fine granules."""
    sigmas_px = rng.uniform(5, 12), rng.uniform(1.3, 2.7)
    clumps, granules = (
        cv2.GaussianBlur(rng.standard_normal((size_px, size_px), np.float32), (0, 0), sigma_px)
        for sigma_px in sigmas_px
    )
    density = clumps / clumps.std() + 0.6 * granules / granules.std()
    return np.asarray(np.clip(density - rng.uniform(1.2, 2), 0, 0.8) * 2, np.float32)


def add_hard_negatives(
    rgb: NDArray[np.uint8], labels: NDArray[np.uint16], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Return the square crop `rgb`, at about 0.2 µm/px, with distractors where `labels` is 0."""
    if rng.random() < 0.7:
        thickness = _generate_erythrocytes(len(rgb), rng)
        red = rng.uniform(0.12, 0.5)
        green = rng.uniform(0.9, 1.7)
        absorbance = np.array([red, green, green * rng.uniform(0.5, 0.95)])
    else:
        thickness = _generate_pigment(len(rgb), rng)
        is_anthracotic = rng.random() < 0.4
        absorbance = np.array([2, 2, 2] if is_anthracotic else [0.55, 1.0, 1.6])
        absorbance = absorbance * rng.uniform(0.8, 1.4)
    thickness[cv2.dilate(labels, np.ones((3, 3), np.uint8)) > 0] = 0
    thickness = np.asarray(cv2.GaussianBlur(thickness, (0, 0), 0.9), np.float32)[..., None]
    white_level = np.minimum(np.percentile(rgb[::4, ::4], 99) * 1.1, 245)
    alpha = np.minimum(thickness * 2, 1)
    incident_light = rgb * (1 - alpha) + white_level * alpha
    return np.asarray(incident_light * np.exp(-thickness * absorbance), np.uint8)
