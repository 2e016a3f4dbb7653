"""Synthetic images of densely packed nuclei, since the labelled data has little lymphoid tissue."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.cells.table import compute_equivalent_diameter
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.training.segmenter.labelled_images import LabelledImage
from qulymph.training.segmenter.samples import SAMPLE_MPP

MOSAIC_SIZE_PX = 320
_WARPED_SIZE_PX = 80
_CROP_MARGIN_PX = 3
_MIN_NUCLEUS_COUNT = 15


@dataclass
class _NucleusCrop:
    rgb: NDArray[np.uint8]
    mask: NDArray[np.uint8]
    """255 inside the nucleus."""
    centre: NDArray[np.float64]
    diameter_px: float


def _crop_nuclei(image: LabelledImage) -> list[_NucleusCrop]:
    """Return the complete, approximately round nuclei that are darker than the stroma."""
    crops = []
    height, width = image.labels.shape
    stroma_red = np.percentile(image.rgb[::4, ::4, 0], 75)
    for label, (rows, columns) in image.bounding_boxes.items():
        top, bottom = rows.start - _CROP_MARGIN_PX, rows.stop + _CROP_MARGIN_PX
        left, right = columns.start - _CROP_MARGIN_PX, columns.stop + _CROP_MARGIN_PX
        if top < 0 or left < 0 or bottom > height or right > width:
            continue
        mask = (image.labels[top:bottom, left:right] == label).astype(np.uint8)
        area_px = int(mask.sum())
        rgb = image.rgb[top:bottom, left:right]
        length_px = max(mask.shape) - 2 * _CROP_MARGIN_PX
        is_round = area_px > max(150, 0.45 * length_px**2)
        if is_round and rgb[mask > 0, 0].mean() < 0.75 * stroma_red:
            centre = image.centres[label] - (left, top)
            crops.append(
                _NucleusCrop(rgb, mask * 255, centre, compute_equivalent_diameter(area_px))
            )
    return crops


def _generate_stroma(image: LabelledImage, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a random crop of `image` with its nuclei inpainted, often with white gaps added."""
    top, left = (rng.integers(length - MOSAIC_SIZE_PX + 1) for length in image.labels.shape)
    window = np.s_[top : top + MOSAIC_SIZE_PX, left : left + MOSAIC_SIZE_PX]
    rgb = image.rgb[window].astype(np.float32)
    nucleus_mask = ((image.labels[window] > 0) | (image.valid_mask[window] == 0)).astype(np.uint8)
    dilated_mask = cv2.dilate(nucleus_mask, np.ones((7, 7), np.uint8))
    stroma_mask = 1 - dilated_mask.astype(np.float32)[..., None]
    stroma_colour = np.percentile(rgb[::4, ::4], 75, axis=(0, 1)).astype(np.float32)
    local_sum = cv2.blur(rgb * stroma_mask, (41, 41)) + 0.01 * stroma_colour
    local_weight = cv2.blur(stroma_mask, (41, 41))[..., None] + 0.01
    stroma_alpha = cv2.blur(stroma_mask, (5, 5))[..., None] * stroma_mask
    rgb = rgb * stroma_alpha + local_sum / local_weight * (1 - stroma_alpha)

    noise = cv2.GaussianBlur(rng.standard_normal(nucleus_mask.shape, np.float32), (0, 0), 5)
    gap_alpha = np.clip((noise / noise.std() - rng.uniform(-0.5, 3)) * 3, 0, 1)[..., None]
    gap_colour = np.minimum(stroma_colour * 1.3 + 70, 242)
    return np.asarray(rgb * (1 - gap_alpha) + gap_colour * gap_alpha, np.float32)


def _warp_nucleus(
    nucleus: _NucleusCrop, diameter_px: float, angle_degrees: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and the mask (0 to 1) of `nucleus`, scaled, rotated and centred."""
    scale = diameter_px / nucleus.diameter_px
    transform: np.ndarray = cv2.getRotationMatrix2D(nucleus.centre.tolist(), angle_degrees, scale)
    transform[:, 2] += _WARPED_SIZE_PX // 2 - nucleus.centre
    size = (_WARPED_SIZE_PX, _WARPED_SIZE_PX)
    rgb = cv2.warpAffine(nucleus.rgb, transform, size, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpAffine(nucleus.mask, transform, size).astype(np.float32) / 255
    return rgb, mask


def _compose_mosaic(
    image: LabelledImage, nuclei: list[_NucleusCrop], rng: np.random.Generator
) -> LabelledImage:
    padding = _WARPED_SIZE_PX // 2
    rgb = np.pad(_generate_stroma(image, rng), ((padding, padding), (padding, padding), (0, 0)))
    labels = np.zeros(rgb.shape[:2], np.uint16)
    occupied = np.zeros(rgb.shape[:2], np.uint8)
    occupied[padding, padding] = 1  # Packing starts at the top left pixel.
    small_diameter_px = rng.uniform(17, 28)
    large_fraction = rng.choice([0.02, 0.1, 0.5])
    # A negative spacing makes neighbours overlap, as they do in a thick section.
    relative_spacing = rng.uniform(-0.2, 0.06)
    small_brightness = rng.uniform(0.55, 1.0)
    count = int(1.3 * (MOSAIC_SIZE_PX / small_diameter_px) ** 2)
    large_probabilities = large_fraction * np.linspace(2, 0, count) ** 2 / 2
    for label, is_large in enumerate(rng.random(count) < large_probabilities, 1):
        if is_large:
            diameter_px = rng.uniform(32, 52)
        else:
            diameter_px = small_diameter_px * rng.lognormal(0, 0.12)
        # Free positions are searched at half resolution.
        is_free = 1 - occupied[padding:-padding:2, padding:-padding:2]
        clearance_px = cv2.distanceTransform(is_free, cv2.DIST_L2, 3) * 2
        min_clearance_px = diameter_px * (0.5 + relative_spacing)
        positions = np.flatnonzero(
            (clearance_px >= min_clearance_px) & (clearance_px < min_clearance_px + 2.5)
        )
        if not len(positions):
            continue
        y, x = 2 * np.array(divmod(positions[rng.integers(len(positions))], len(clearance_px)))
        # The candidate closest in size is rescaled least, which keeps its chromatin realistic.
        nucleus = min(
            (nuclei[index] for index in rng.integers(len(nuclei), size=3)),
            key=lambda candidate: abs(candidate.diameter_px - diameter_px),
        )
        nucleus_rgb, mask = _warp_nucleus(nucleus, diameter_px, rng.uniform(0, 360))
        alpha = np.minimum(cv2.GaussianBlur(mask, (0, 0), 1.0) * 1.3, 1)[..., None]
        brightness = rng.uniform(0.85, 1.1) * (1 if is_large else small_brightness)
        window = np.s_[y : y + _WARPED_SIZE_PX, x : x + _WARPED_SIZE_PX]
        rgb[window] += alpha * (nucleus_rgb * np.float32(brightness) - rgb[window])
        labels[window][mask > 0.5] = label
        occupied[window][mask > 0.5] = 1
    interior = np.s_[padding:-padding, padding:-padding]
    pixels = rgb[interior].clip(0, 255).astype(np.uint8)
    # Packed nuclei with no cohesive cytoplasm are lymphoid, whatever their size.
    types = dict.fromkeys(range(1, count + 1), COARSE_TYPES.index("lymphoid"))
    return LabelledImage("mosaics", pixels, labels[interior].copy(), SAMPLE_MPP, types)


def compose_mosaics(
    images: list[LabelledImage], count: int, rng: np.random.Generator
) -> list[LabelledImage]:
    """Return `count` mosaics of touching nuclei, or none if no image has enough suitable nuclei.

    Each mosaic uses one of `images`, which are at SAMPLE_MPP, so that its staining is uniform.
    """
    sources: list[tuple[LabelledImage, list[_NucleusCrop]]] = []
    for image in images:
        if min(image.labels.shape) >= MOSAIC_SIZE_PX:
            nuclei = _crop_nuclei(image)
            if len(nuclei) >= _MIN_NUCLEUS_COUNT:
                sources.append((image, nuclei))
    if not sources:
        return []
    weights = np.array([len(nuclei) for _, nuclei in sources], float)
    source_indices = rng.choice(len(sources), count, p=weights / weights.sum())
    selected_sources = (sources[index] for index in source_indices)
    return [_compose_mosaic(image, nuclei, rng) for image, nuclei in selected_sources]
