"""Areas in which some cells are significantly more frequent than in the other cellular tissue."""

from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import ndtri

from qulymph.compartments.polygons import trace_polygons
from qulymph.reporting.cell_bins import (
    BIN_UM,
    SMOOTHING_UM,
    CellBins,
    Raster,
    build_gaussian_kernel,
    convolve_raster,
)

SIGNIFICANCE_LEVEL = 0.025
"""Family-wise, per slide and cell type: over all positions and scales."""
SCALES_UM = SMOOTHING_UM, 2 * SMOOTHING_UM, 4 * SMOOTHING_UM
"""The standard deviations of the Gaussian windows in which frequencies are tested."""
MIN_CELL_COUNT = 10
MIN_ODDS_RATIO = 2.0
"""The null hypothesis allows this ratio to the background, since no tissue is quite uniform."""
_BACKGROUND_PERCENTILE = 25
"""Of the coarsest windows. A median would lie inside a lesion that covers half of the tissue."""
_TESTS_PER_WINDOW = 4
"""The maximum of a smooth field is that of several tests for each independent window."""

type Values = NDArray[np.floating]


class EnrichedArea(NamedTuple):
    """A connected area with a significantly raised frequency of the selected cells."""

    polygon_um: shapely.Polygon | shapely.MultiPolygon
    peak_um: NDArray[np.float64]
    """(2,): where the selected cells are densest."""


class Enrichment(NamedTuple):
    """The result of `find_enriched_areas`."""

    areas: list[EnrichedArea]
    """By descending significance."""
    background_frequency: float
    """In the cellular tissue outside all enriched areas and their rims."""


def _compute_z_scores(frequencies: Values, sample_sizes: Values, null_frequency: float) -> Values:
    """Compare binomial frequencies with `null_frequency`, after Anscombe's transformation."""

    def stabilise(values: Values | float) -> Values:
        shrunk = (values * sample_sizes + 3 / 8) / (sample_sizes + 3 / 4)
        return np.asarray(2 * np.arcsin(np.sqrt(shrunk.clip(0, 1))))

    return np.asarray((stabilise(frequencies) - stabilise(null_frequency)) * np.sqrt(sample_sizes))


class _Windows(NamedTuple):
    """Gaussian windows of one scale, centred on the N bins of a mask."""

    mask: NDArray[np.bool_]
    frequencies: Values
    """(N,) of the selected cells."""
    sample_sizes: Values
    """(N,) effective numbers of cells, by Kish's formula."""
    independent_count: float


def _measure_windows(
    selected_counts: Raster, cell_counts: Raster, is_cellular: NDArray[np.bool_], sigma_um: float
) -> _Windows:
    kernel = build_gaussian_kernel(sigma_um)
    weighted_counts = convolve_raster(cell_counts, kernel)
    mask = is_cellular & (weighted_counts > 0)
    return _Windows(
        mask,
        convolve_raster(selected_counts, kernel)[mask] / weighted_counts[mask],
        weighted_counts[mask] ** 2 / convolve_raster(cell_counts, kernel**2)[mask],
        max(mask.sum() * float((kernel**2).sum()) ** 2, 1),
    )


def _multiply_odds(frequency: float, ratio: float) -> float:
    return ratio * frequency / (1 + (ratio - 1) * frequency)


def _test_windows(windows: _Windows, null_frequency: float) -> NDArray[np.bool_]:
    """Return the mask of the bins that lie in an enriched area at the scale of `windows`."""
    is_tested, frequencies, sample_sizes, independent_count = windows
    level = SIGNIFICANCE_LEVEL / (len(SCALES_UM) * _TESTS_PER_WINDOW * independent_count)
    is_significant = _compute_z_scores(frequencies, sample_sizes, null_frequency) > -ndtri(level)

    def label_components(is_selected: NDArray[np.bool_]) -> NDArray[np.int32]:
        image = np.zeros(is_tested.shape, np.uint8)
        image[is_tested] = is_selected
        return np.asarray(cv2.connectedComponents(image)[1][is_tested], np.int32)

    # Smoothing puts an area's edge halfway between its own frequency and the background's.
    labels = label_components(frequencies > null_frequency)
    weights = is_significant * frequencies**2  # The blurred rim is significant too.
    peaks = np.bincount(labels, weights * frequencies) / np.bincount(labels, weights).clip(1e-12)
    edge_frequencies = (peaks + _multiply_odds(null_frequency, 1 / MIN_ODDS_RATIO)) / 2
    is_inside = (labels > 0) & (frequencies >= edge_frequencies[labels])
    labels = label_components(is_inside)
    mask = np.zeros_like(is_tested)
    mask[is_tested] = np.isin(labels, labels[is_significant & is_inside])
    return mask


def _trace_outline(
    mask: NDArray[np.bool_], origin: NDArray[np.int64]
) -> shapely.Polygon | shapely.MultiPolygon:
    """Return a smooth polygon in slide µm around `mask`, whose first bin is at `origin` (x, y)."""
    polygons, _ = trace_polygons(mask.astype(np.int32))
    # The closing joins bins that touch at a corner, fills small holes, and leaves a margin.
    outline = shapely.union_all(shapely.buffer(polygons, 1.25)).buffer(-1).simplify(0.02)
    return shapely.transform(outline, lambda points: (points + origin) * BIN_UM)


def find_enriched_areas(
    bins: CellBins,
    selected_counts: NDArray[np.generic],
    max_area_count: int,
    null_frequency: float | None = None,
) -> Enrichment:
    """Find where the cells of the (B,) `selected_counts` are enriched among all cells of `bins`.

    Frequencies are tested against `null_frequency`, or by default against the frequency whose odds
    are MIN_ODDS_RATIO times those of the slide's background.
    """
    finest_kernel = build_gaussian_kernel(SCALES_UM[0])
    is_cellular = bins.is_cellular
    selected = bins.rasterise(selected_counts) * is_cellular
    cell_counts = bins.cell_counts * is_cellular
    mask = np.zeros_like(is_cellular)
    if selected.sum() >= MIN_CELL_COUNT:
        if null_frequency is None:
            windows = _measure_windows(selected, cell_counts, is_cellular, SCALES_UM[-1])
            background = float(np.percentile(windows.frequencies, _BACKGROUND_PERCENTILE))
            null_frequency = _multiply_odds(background, MIN_ODDS_RATIO)
        capped = cell_counts * _multiply_odds(null_frequency, MIN_ODDS_RATIO)
        for sigma_um in SCALES_UM:
            # Areas of finer scales are capped, since a strong one would spread beyond its edge.
            counts = np.where(mask, capped, selected)
            windows = _measure_windows(counts, cell_counts, is_cellular, sigma_um)
            mask |= _test_windows(windows, null_frequency)
    is_outside = cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8)) == 0
    background_frequency = float(selected[is_outside].sum() / max(cell_counts[is_outside].sum(), 1))

    _, components, boxes, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    labels = np.asarray(components, np.int32)
    selected_sums = np.bincount(labels[mask], selected[mask], len(boxes))
    cell_sums = np.bincount(labels[mask], cell_counts[mask], len(boxes)).clip(1)
    z_scores = _compute_z_scores(selected_sums / cell_sums, cell_sums, null_frequency or 0)
    candidate_labels = [
        label
        for label in np.argsort(-z_scores, kind="stable")
        if selected_sums[label] >= MIN_CELL_COUNT
    ]
    areas = []
    for label in candidate_labels[:max_area_count]:
        left, top, width, height = boxes[label, :4]
        box = np.s_[top : top + height, left : left + width]
        is_inside = labels[box] == label
        origin = bins.origin + (left, top)
        peak_index = (convolve_raster(selected[box], finest_kernel) * is_inside).argmax()
        peak_um = (origin + np.unravel_index(peak_index, is_inside.shape)[::-1] + 0.5) * BIN_UM
        areas.append(EnrichedArea(_trace_outline(is_inside, origin), peak_um))
    return Enrichment(areas, background_frequency)
