"""Distinguishing brightfield H&E from fluorescence and other stains, by colour.

Haematoxylin and eosin both absorb green most, so H&E pixels are pink or purple. The thresholds
are just below the least saturated real H&E available, so a stain with the same colours, such as
PAS, is accepted.
"""

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM
from qulymph.slides.tissue import TissueMask

STAIN_REJECTION_REASONS = (
    "",
    "its background is dark, as in fluorescence",
    "it has no pink or purple",
    "it is brown, as in immunohistochemistry",
)
# Indices into STAIN_REJECTION_REASONS. The cache stores them.
_ACCEPTED, _FLUORESCENCE, _NO_PINK, _BROWN = range(4)

_SAMPLE_PATCH_COUNT = 24
_SAMPLE_PATCH_PX = 64
_MIN_BRIGHTEST_CHANNEL = 40
_MIN_DARKEST_CHANNEL = 25
_MIN_GLASS_VALUE = 200
_MAX_UNSCANNED_VALUE = 8
_MIN_STAINED_PIXELS = 200


def _classify_colours(rgb: NDArray[np.float64]) -> int:
    """Return _ACCEPTED, _NO_PINK or _BROWN for (N, 3) stained pixels."""
    red, green, blue = -np.log(((rgb.T + 1) / 256).clip(max=1))
    pink_fraction = np.mean(green - np.maximum(red, blue) > 0.05 * (green + 0.05))
    brown_fraction = np.mean((blue > green) & (green > np.maximum(red + 0.1, 0.6)))
    if pink_fraction < min(3 * brown_fraction, 1 / 3):
        return _BROWN
    return _NO_PINK if pink_fraction < 0.05 else _ACCEPTED


def _sample_pixels(slide: Slide, tissue: TissueMask) -> NDArray[np.uint8]:
    """Return the (N, 3) pixels of downsampled tissue patches, selected with a fixed seed."""
    coordinates = tissue.patch_coordinates
    if not len(coordinates):
        # A narrow strip of tissue, or faint fluorescence, which is uniform in the overview.
        is_candidate = tissue.tissue_fraction >= tissue.tissue_fraction.max() / 2
        coordinates = np.argwhere(is_candidate)[:, ::-1] + tissue.origin
    selected = np.random.default_rng(0).permutation(coordinates)[:_SAMPLE_PATCH_COUNT]
    mpp = PATCH_UM / _SAMPLE_PATCH_PX
    patches = [
        slide.read_region(x, y, _SAMPLE_PATCH_PX, _SAMPLE_PATCH_PX, mpp)
        for x, y in selected * _SAMPLE_PATCH_PX
    ]
    return np.reshape(patches, (-1, 3))


def classify_stain(slide: Slide, tissue: TissueMask) -> int:
    """Return an index into STAIN_REJECTION_REASONS: 0 for H&E and for a slide without tissue."""
    pixels = _sample_pixels(slide, tissue)
    brightest_channel = pixels.max(1)
    darkest_channel = pixels.min(1)
    # Dense fluorescent nuclei can be bright, but not in all three channels.
    if (
        np.median(brightest_channel) < _MIN_BRIGHTEST_CHANNEL
        or np.percentile(darkest_channel, 90) < _MIN_DARKEST_CHANNEL
    ):
        return _FLUORESCENCE
    is_stained = (darkest_channel < _MIN_GLASS_VALUE) & (brightest_channel > _MAX_UNSCANNED_VALUE)
    stained_pixels = pixels[is_stained].astype(float)
    if not tissue.has_tissue.any() or len(stained_pixels) < _MIN_STAINED_PIXELS:
        return _ACCEPTED
    white_point = np.percentile(pixels, 99, axis=0)
    # Yellow illumination makes any stain brown, so white-balanced colours are tested too.
    if white_point[2] < 0.85 * white_point[0]:
        balanced_pixels = stained_pixels * white_point.max() / white_point
        if _classify_colours(balanced_pixels) == _ACCEPTED:
            return _ACCEPTED
    return _classify_colours(stained_pixels)
