"""Cached tissue detection, and rejection of slides that are not brightfield H&E."""

import os

import numpy as np
import shapely

from qulymph.errors import QulymphError
from qulymph.features.extractors import Arrays
from qulymph.slides.slide import Slide
from qulymph.slides.stain_rejection import STAIN_REJECTION_REASONS, classify_stain
from qulymph.slides.tissue import TISSUE_REVISION, TissueMask, find_tissue
from qulymph.storage.cache import SlideCache


def load_tissue(
    slide: Slide, cache: SlideCache, region_um: shapely.Geometry
) -> tuple[TissueMask, str]:
    """Return the region's tissue and the reason to reject its stain, which is empty for H&E."""

    def compute_arrays() -> Arrays:
        tissue = find_tissue(slide, region_um)
        return {**tissue.to_arrays(), "stain": np.array([classify_stain(slide, tissue)])}

    arrays = cache.get(("tissue", region_um.wkb, TISSUE_REVISION), compute_arrays)
    return TissueMask.from_arrays(arrays), STAIN_REJECTION_REASONS[arrays["stain"][0]]


def detect_tissue(
    slide: Slide, cache: SlideCache, region_um: shapely.Geometry, is_whole_slide: bool
) -> TissueMask:
    """Return the tissue inside `region_um`.

    Raises QulymphError if the stain is not H&E, unless QULYMPH_ANY_STAIN is set.
    """
    tissue, rejection_reason = load_tissue(slide, cache, region_um)
    if rejection_reason and not is_whole_slide:
        # A selection may contain only ink or pigment, so the entire slide decides.
        _, rejection_reason = load_tissue(slide, cache, shapely.box(0, 0, *slide.size_um))
    if rejection_reason and not os.environ.get("QULYMPH_ANY_STAIN"):
        raise QulymphError(
            f"{slide.path} is not brightfield H&E: {rejection_reason}; give the case's H&E slide "
            "or, if this is one, set the variable QULYMPH_ANY_STAIN=1."
        )
    return tissue
