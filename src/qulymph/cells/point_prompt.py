"""Outlining the nucleus at a point that the user clicked.

The click is evidence of a nucleus, so the segmenter's thresholds are lowered there. It runs at
several magnifications, since many missed nuclei are too large or too small for it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.segmenters.base import Segmenter
from qulymph.cells.segmenters.contours import trace_contours
from qulymph.cells.segmenters.imported import NUCLEUS_AREA_RANGE_UM2
from qulymph.cells.segmenters.instances import label_instances
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.cells.table import compute_equivalent_diameter
from qulymph.errors import QulymphError
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP, Tile

_WINDOW_PX = 144
_MAGNIFICATIONS = 0.5, 0.7, 1.0, 1.4, 2.0
_LOGIT_MARGIN = 2.0
"""The foreground threshold lies at least this far below the logit at the click."""
_BACKGROUND_QUANTILE = 0.25
"""This quantile of a window's logits is background, which the threshold must exceed."""
_OFFSET_PENALTY = 2.0
"""The loss of score for an outline whose centre is one radius from the click."""


class _Candidate(NamedTuple):
    score: float
    polygon_um: shapely.Polygon


def _segment_window(
    slide: Slide, position_um: NDArray[np.float64], segmenter: UnetSegmenter, magnification: float
) -> _Candidate | None:
    """Return the instance at `position_um` in a window at `magnification`, or None."""
    mpp = ANALYSIS_MPP / magnification
    origin_px = np.maximum((position_um // mpp).astype(np.int64) - _WINDOW_PX // 2, 0)
    rgb = slide.read_region(origin_px[0], origin_px[1], _WINDOW_PX, _WINDOW_PX, mpp)
    valid_size_px = np.minimum(_WINDOW_PX, slide.size_um / mpp - origin_px)
    tile = Tile(0, 0, _WINDOW_PX, _WINDOW_PX)
    maps, _ = segmenter.predict_maps(PaddedTile(slide, tile, rgb, origin_px, valid_size_px))

    click_px = position_um / mpp - origin_px
    column, row = click_px.astype(int)
    default_threshold = segmenter.settings.logit_threshold
    threshold = min(default_threshold, float(maps[0, row, column]) - _LOGIT_MARGIN)
    if threshold < min(np.quantile(maps[0], _BACKGROUND_QUANTILE), default_threshold):
        return None
    settings = replace(
        segmenter.settings, logit_threshold=threshold, min_depth=-np.inf, min_confidence=-np.inf
    )
    labels, _ = label_instances(maps, settings)
    if not labels[row, column]:
        return None
    mask = labels == labels[row, column]
    logits = maps[0] - np.float32(threshold)
    (centre_px,), vertices_px, _ = trace_contours(mask.astype(np.int32), 1, logits, *valid_size_px)
    polygon_um = shapely.Polygon((vertices_px + centre_px + origin_px) * mpp)
    min_area_um2, max_area_um2 = NUCLEUS_AREA_RANGE_UM2
    if not min_area_um2 <= polygon_um.convex_hull.area <= max_area_um2:
        return None
    # As in `UnetSettings.min_confidence`.
    confidence = maps[1][mask].max() + np.mean(1 / (1 + np.exp(-maps[0][mask])))
    radius_px = compute_equivalent_diameter(float(mask.sum())) / 2
    relative_offset = np.linalg.norm(centre_px - click_px) / radius_px
    return _Candidate(float(confidence - _OFFSET_PENALTY * relative_offset), polygon_um)


def outline_nucleus(
    slide: Slide, position_px: tuple[float, float], segmenter: Segmenter
) -> NDArray[np.float64]:
    """Return the (V, 2) vertices of the nucleus at the (x, y) `position_px`, in the slide's pixels.

    The default segmenter replaces one that has no foreground map. Raises QulymphError if the
    position is outside the slide, or has no nucleus.
    """
    slide.validate_scale(needs_nuclei=True)
    position_um = np.multiply(position_px, slide.mpp)
    if not ((position_um >= 0) & (position_um < slide.size_um)).all():
        raise QulymphError("That point is outside the image; click on a nucleus.")
    if not isinstance(segmenter, UnetSegmenter):
        segmenter = UnetSegmenter(device=segmenter.device)
    candidates = [
        candidate
        for magnification in _MAGNIFICATIONS
        if (candidate := _segment_window(slide, position_um, segmenter, magnification))
    ]
    if not candidates:
        raise QulymphError(
            "The segmenter finds no nucleus at that point. Click its middle, or draw around it "
            "and give it a class."
        )
    _, polygon_um = max(candidates, key=lambda candidate: candidate.score)
    return np.asarray(shapely.get_coordinates(polygon_um)[:-1] / slide.mpp)
