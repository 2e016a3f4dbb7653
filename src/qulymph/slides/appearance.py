"""Colour, contrast and sharpness of sampled patches, measured without the segmenter."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.runtime.threads import map_in_threads
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP, PATCH_PX
from qulymph.slides.tissue import TissueMask

SAMPLE_PATCH_COUNT = 16
_MIN_STAINED_DENSITY = 0.015
_MAX_UNSCANNED_VALUE = 8
_MIN_STAINED_PIXELS = 1000
"""At 1 µm/px. A patch with fewer is not measured."""
_DENSITY_LOOKUP_TABLE = -np.log10((np.arange(256, dtype=np.float32) + 1) / 256)


@dataclass(frozen=True)
class PatchAppearance:
    """Statistics of one patch. Colours are (3,) optical densities (OD) in red, green and blue.

    Eosin absorbs little red, so in H&E the pixels with the highest red OD are nuclei.
    """

    nuclear_colour: NDArray[np.float32]
    """Mean of the 10% of stained pixels with the highest red OD."""
    background_colour: NDArray[np.float32]
    """Mean of the stained pixels between the 10th and 50th percentile of red OD."""
    contrast: float
    """The 99th minus the 10th percentile of red OD."""
    magenta_density: float
    """The 95th percentile of green OD minus the larger of red and blue OD."""
    blue_fraction: float
    """The fraction of stained pixels that are blue or green, with red OD well above green OD."""
    sharpness: float
    """Detail finer than 0.5 µm, relative to detail of 1 µm."""
    gradient_ratio: float
    """Mean gradient along x over that along y; near 1 in tissue with no preferred direction."""


def _measure_texture(green_density: NDArray[np.float32]) -> tuple[float, float]:
    """Return `sharpness` and `gradient_ratio`."""
    fine, medium, coarse = (
        cv2.GaussianBlur(green_density, (0, 0), sigma) for sigma in (0.7, 1.4, 2.8)
    )
    gradient_y = np.abs(np.diff(medium, axis=0)).mean() + 1e-6
    gradient_x = np.abs(np.diff(medium, axis=1)).mean() + 1e-6
    sharpness = np.abs(green_density - fine).mean() / (np.abs(medium - coarse).mean() + 1e-6)
    return float(sharpness), float(gradient_x / gradient_y)


def _measure_patch(rgb: NDArray[np.uint8]) -> PatchAppearance | None:
    # Downsampling removes sensor noise and the effect of chroma subsampling.
    downsampled = cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    pixels = np.asarray(downsampled, np.uint8).reshape(-1, 3)
    density = _DENSITY_LOOKUP_TABLE[pixels[pixels.max(1) > _MAX_UNSCANNED_VALUE]]
    density = density[density.max(1) > _MIN_STAINED_DENSITY]
    if len(density) < _MIN_STAINED_PIXELS:
        return None
    red, green, blue = density.T
    p10, p50, p90, p99 = np.percentile(red, [10, 50, 90, 99])
    sharpness, gradient_ratio = _measure_texture(_DENSITY_LOOKUP_TABLE[rgb[..., 1]])
    return PatchAppearance(
        nuclear_colour=density[red >= p90].mean(0),
        background_colour=density[(red >= p10) & (red <= p50)].mean(0),
        contrast=float(p99 - p10),
        magenta_density=float(np.percentile(green - np.maximum(red, blue), 95)),
        blue_fraction=float(np.mean((red > 1.1 * green + 0.03) & (red > 1.25 * blue))),
        sharpness=sharpness,
        gradient_ratio=gradient_ratio,
    )


def sample_appearance(slide: Slide, tissue: TissueMask) -> list[PatchAppearance]:
    """Measure up to SAMPLE_PATCH_COUNT tissue patches, selected with a fixed seed."""

    def measure_patch_at(origin_px: NDArray[np.int64]) -> PatchAppearance | None:
        size_px = np.clip(slide.size_um / ANALYSIS_MPP - origin_px, 2, PATCH_PX).astype(int)
        x, y, width, height = np.r_[origin_px, size_px].tolist()
        return _measure_patch(slide.read_region(x, y, width, height, ANALYSIS_MPP))

    coordinates = tissue.patch_coordinates
    if not len(coordinates):  # A small selection fills no patch.
        coordinates = np.argwhere(tissue.has_tissue)[:, ::-1] + tissue.origin
    selected = np.random.default_rng(0).permutation(coordinates)[:SAMPLE_PATCH_COUNT]
    return [patch for patch in map_in_threads(measure_patch_at, selected * PATCH_PX) if patch]
