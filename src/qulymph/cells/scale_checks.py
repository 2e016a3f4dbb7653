"""Warnings for nuclei whose size or density contradicts the slide's pixel size or tissue area.

Real slides' median nuclear areas differ fourfold, as much as a wrong magnification changes them,
so only values outside that range cause a warning. docs/quality.md gives the measured rates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.appearance import PatchAppearance

MIN_NUCLEUS_COUNT = 50
"""With fewer nuclei, their median area is not checked."""
MIN_MEDIAN_AREA_UM2 = 7.5
MAX_NUCLEI_PER_MM2 = 48_000
MAX_MEDIAN_AREA_UM2 = 110.0
MIN_SHARP_SHARPNESS = 0.88
MIN_NUCLEI_PER_MM2 = 150
MIN_TISSUE_MM2 = 0.03
MAX_PIXEL_ASPECT = 1.1
MAX_GRADIENT_ASPECT = 1.08


class SizeLimits(NamedTuple):
    """The limits of the median nuclear area that depend on the segmenter."""

    min_sharp_area_um2: float
    """An under-magnified image has more fine detail than small lymphocytes at the right scale."""
    max_blurred_area_um2: float
    max_blurred_sharpness: float
    """An over-magnified image lacks fine detail, unlike large cells at the right scale."""


STUDENT_LIMITS = SizeLimits(10.5, 38.0, 0.34)
LEGACY_LIMITS = SizeLimits(MIN_MEDIAN_AREA_UM2, 45.0, 0.42)
"""For the segmenter of 0.5.0, so that a stored model keeps its no-calls."""


def check_pixel_aspect(mpp: NDArray[np.float64], patches: Sequence[PatchAppearance]) -> list[str]:
    """Return a warning if unequal x and y pixel sizes `mpp` make the tissue anisotropic."""
    if not patches or mpp.max() <= MAX_PIXEL_ASPECT * mpp.min():
        return []
    ratio = float(np.median([patch.gradient_ratio for patch in patches]))
    gradient_aspect = 1 / ratio if mpp[0] > mpp[1] else ratio
    if gradient_aspect <= MAX_GRADIENT_ASPECT:
        return []
    return [
        f"The pixel size is {mpp[0]:.3g} µm in x but {mpp[1]:.3g} µm in y, which stretches the "
        "tissue; correct it in QuPath's Image tab or with --mpp."
    ]


def check_nuclei(
    areas_um2: NDArray[np.float32],
    tissue_mm2: float,
    mpp: float,
    patches: Sequence[PatchAppearance],
    limits: SizeLimits,
) -> list[str]:
    """Return warnings about the (N,) `areas_um2` of all nuclei in `tissue_mm2` of tissue."""
    density = len(areas_um2) / tissue_mm2 if tissue_mm2 >= MIN_TISSUE_MM2 else None
    if density is not None and density < MIN_NUCLEI_PER_MM2:
        return [
            f"Almost no nuclei were found in the tissue ({density:.0f} per mm²); "
            "check the staining, the focus and the pixel size."
        ]
    if len(areas_um2) < MIN_NUCLEUS_COUNT:
        return []
    median_um2 = float(np.median(areas_um2))
    sharpness = np.median([patch.sharpness for patch in patches]) if patches else np.nan
    is_blurred = sharpness < limits.max_blurred_sharpness
    is_sharp = sharpness > MIN_SHARP_SHARPNESS
    min_area_um2 = limits.min_sharp_area_um2 if is_sharp else MIN_MEDIAN_AREA_UM2
    if median_um2 < min_area_um2 or (density or 0) > MAX_NUCLEI_PER_MM2:
        direction = "small"
    elif median_um2 > (limits.max_blurred_area_um2 if is_blurred else MAX_MEDIAN_AREA_UM2):
        direction = "large"
    else:
        return []
    return [
        f"The nuclei are implausibly {direction} (median {median_um2:.0f} µm²), so the pixel size "
        f"of {mpp:.3g} µm is probably too {direction}; correct it in QuPath's Image tab or with "
        "--mpp."
    ]
