"""Quality checks that warn when a slide's cell counts are unreliable."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.scale_checks import (
    LEGACY_LIMITS,
    STUDENT_LIMITS,
    check_nuclei,
    check_pixel_aspect,
)
from qulymph.cells.table import concatenate_cells
from qulymph.features.extractors import Arrays
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.appearance import sample_appearance
from qulymph.slides.stain_checks import check_stain
from qulymph.slides.stain_rejection import STAIN_REJECTION_REASONS, classify_stain
from qulymph.slides.tiling import PATCH_PX, PATCH_UM, Tile
from qulymph.slides.tissue import TISSUE_REVISION, TissueMask

if TYPE_CHECKING:
    from qulymph.pipeline.analysis import SlideAnalysis

QUALITY_REVISION = 4
"""Increment with any change to a check or a threshold, because warnings are cached."""
SAMPLE_TILE_COUNT = 12


def _measure_tissue_mm2(tissue: TissueMask, tile: Tile) -> float:
    """Return the tissue area of the patches that `tile` overlaps."""
    left, top = np.array(tile[:2]) // PATCH_PX - tissue.origin
    right, bottom = np.ceil(np.array(tile[2:]) / PATCH_PX).astype(int) - tissue.origin
    return float(tissue.tissue_fraction[top:bottom, left:right].sum()) * PATCH_UM**2 / 1e6


def _sample_nuclei(analysis: SlideAnalysis) -> tuple[NDArray[np.float32], float]:
    """Return the nuclear areas in µm² and the tissue area in mm² of a sample of the tiles."""
    indices = np.random.default_rng(0).permutation(len(analysis.tiles))[:SAMPLE_TILE_COUNT]
    tiles = [analysis.tiles[index] for index in indices]

    def read_areas(tile: Tile) -> NDArray[np.float32]:
        cells, _ = analysis.load_corrected_cells(tile)
        return cells.get_measurement("Area µm^2")

    areas_um2 = np.concatenate([np.zeros(0, np.float32), *map_in_threads(read_areas, tiles)])
    return areas_um2, sum(_measure_tissue_mm2(analysis.tissue, tile) for tile in tiles)


def _run_checks(analysis: SlideAnalysis, include_nuclei: bool) -> list[str]:
    """Return the warnings of the first group of checks that has any."""
    slide = analysis.slide
    # A rejected stain reaches this point only if QULYMPH_ANY_STAIN is set.
    if rejection_reason := STAIN_REJECTION_REASONS[classify_stain(slide, analysis.tissue)]:
        return [f"The stain is not brightfield H&E: {rejection_reason}; use the case's H&E slide."]
    if not slide.resolves_nuclei:  # The remaining thresholds are valid only at nuclear resolution.
        return []
    patches = sample_appearance(slide, analysis.tissue)
    warnings = check_stain(patches) + check_pixel_aspect(slide.mpp, patches)
    # Nuclei segmented in an abnormal stain or in non-square pixels are no evidence of the scale.
    if warnings or not include_nuclei:
        return warnings
    nucleus_areas_um2, tissue_mm2 = _sample_nuclei(analysis)
    # Only the legacy network has no coarse types.
    segmenter = analysis.cell_models.segmenter
    is_legacy = segmenter.get_coarse_probabilities(concatenate_cells([])) is None
    limits = LEGACY_LIMITS if is_legacy else STUDENT_LIMITS
    return check_nuclei(nucleus_areas_um2, tissue_mm2, float(slide.mpp.max()), patches, limits)


def _load_warnings(analysis: SlideAnalysis, include_nuclei: bool) -> list[str]:
    """Return the cached result of `_run_checks`."""

    def encode_warnings() -> Arrays:
        text = "\n".join(_run_checks(analysis, include_nuclei))
        return {"text": np.frombuffer(text.encode(), np.uint8)}

    # The key omits the corrections, so that correcting cells does not read pixels again.
    segmenter_key = analysis.cell_models.segmenter.cache_key if include_nuclei else False
    key = "warnings", QUALITY_REVISION, TISSUE_REVISION, analysis.region_um.wkb, segmenter_key
    return analysis.cache.get(key, encode_warnings)["text"].tobytes().decode().splitlines()


def find_warnings(analysis: SlideAnalysis, include_nuclei: bool = True) -> list[str]:
    """Return one message for each failed check. The result is cached.

    With `include_nuclei=False`, or with imported nuclei, the segmenter is not run. A selection may
    contain only fat, blood or ink, so if it fails a check, the entire slide is checked instead.
    """
    analysis.validate_stain()  # Raises even if the warnings are cached.
    include_nuclei = include_nuclei and analysis.uses_segmenter
    warnings = _load_warnings(analysis, include_nuclei)
    if warnings and not analysis.is_whole_slide:
        return _load_warnings(analysis.create_slide_analysis(), include_nuclei)
    return warnings
