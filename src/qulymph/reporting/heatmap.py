"""Values over a slide: counts and attention by patch, and shares and nuclear size more finely."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.table import CellType
from qulymph.features.patches import Patches
from qulymph.reporting.cell_bins import (
    BIN_UM,
    BINS_PER_PATCH,
    MIN_CELLS_PER_PATCH,
    SMOOTHING_UM,
    CellBins,
    Raster,
    build_gaussian_kernel,
    convolve_raster,
)
from qulymph.slides.tiling import PATCH_UM
from qulymph.slides.tissue import TissueMask
from qulymph.subtyping.prediction import SlidePrediction

GATE_LAYER = "Gate: graph"
NUCLEAR_SIZE_LAYER = "Nuclear size: mean area µm^2"
FULL_SCALE_SCORE = 4.0
"""A patch has the strongest colour if a slide of only such patches would have this score."""
_MAX_FINE_SQUARE_COUNT = 25_000
"""Above this the squares are enlarged, to bound the size of the GeoJSON file."""
_MIN_FULL_SCALE_PERCENT = 5.0
"""On a narrower scale, the sampling noise of a rare type would look like a pattern."""
_MIN_FULL_SCALE_SIZE_RATIO = 1.5
_RANGE_PERCENTILES = 0.5, 99.5

type ValueRange = tuple[float, float]


def format_count_layer(type_name: str) -> str:
    """Return the name of the layer that counts the cells of one type."""
    return f"Count: {type_name}"


def format_share_layer(type_name: str) -> str:
    """Return the name of the layer with the percentage of the cells that have one type."""
    return f"Share: {type_name}"


def format_attention_layer(subtype: str) -> str:
    """Return the name of the layer with the attention for one subtype."""
    return f"Attention: {subtype}"


def _compute_percentile_range(values: NDArray[np.float64]) -> ValueRange:
    """Return integer bounds of all but the most extreme `values`."""
    low, high = np.percentile(values, _RANGE_PERCENTILES) if len(values) else (0, 1)
    return float(math.floor(low)), float(math.ceil(high))


@dataclass
class Heatmap:
    """Named layers of values over P squares of a grid."""

    square_um: float
    coordinates: NDArray[np.int64]
    """(P, 2): the column and row of each square."""
    layers: dict[str, NDArray[np.float64]]
    """(P,) values by layer name; NaN where a square has no value."""
    ranges: dict[str, ValueRange]
    """The values at the ends of each layer's colour scale."""
    is_scored: NDArray[np.bool_] | None = None
    """(P,): whether the subtype model scored the square; None without a prediction."""

    @property
    def total_counts(self) -> NDArray[np.float64]:
        """(P,): the sum of the count layers."""
        prefix = format_count_layer("")
        counts = [values for name, values in self.layers.items() if name.startswith(prefix)]
        return np.asarray(np.sum(counts, 0))

    @classmethod
    def from_patches(
        cls,
        tissue: TissueMask,
        patches: Patches,
        cell_types: tuple[CellType, ...],
        prediction: SlidePrediction | None,
    ) -> Self:
        """Build a count layer per cell type, and the attention and gate layers of `prediction`."""
        is_included = tissue.tissue_fraction > 0
        columns, rows = (patches.coordinates - tissue.origin).T
        is_included[rows, columns] = True
        if prediction:  # The patches of imported features come from another tissue mask.
            columns, rows = (prediction.coordinates - tissue.origin).T
            is_included[rows, columns] = True
        index_map = (is_included.cumsum() - 1).reshape(is_included.shape)

        def build_layer(
            coordinates: NDArray[np.int64], values: NDArray[np.generic], fill_value: float
        ) -> NDArray[np.float64]:
            columns, rows = (coordinates - tissue.origin).T
            layer = np.full(is_included.sum(), fill_value)
            layer[index_map[rows, columns]] = values
            return layer

        layers = {
            format_count_layer(cell_type.name): build_layer(patches.coordinates, counts, 0.0)
            for cell_type, counts in zip(cell_types, patches.type_counts.T, strict=True)
        }
        ranges = {name: (0.0, float(values.max(initial=1))) for name, values in layers.items()}
        is_scored = None
        if prediction:
            scored = prediction.coordinates
            is_scored = build_layer(scored, np.ones(len(scored)), 0.0) > 0
            # A scale that stretched to the slide's own values would exaggerate weak evidence.
            limit = FULL_SCALE_SCORE / len(scored)
            for subtype, attention in zip(prediction.classes, prediction.attention.T, strict=True):
                layers[format_attention_layer(subtype)] = build_layer(scored, attention, 0.0)
                ranges[format_attention_layer(subtype)] = -limit, limit
            if prediction.gate_weights is not None:
                layers[GATE_LAYER] = build_layer(scored, prediction.gate_weights, np.nan)
                ranges[GATE_LAYER] = 0.0, 1.0
        coordinates = np.argwhere(is_included)[:, ::-1] + tissue.origin
        return cls(PATCH_UM, coordinates, layers, ranges, is_scored)

    @classmethod
    def from_bins(cls, bins: CellBins, cell_types: tuple[CellType, ...]) -> Self:
        """Build a share layer per cell type and the nuclear size layer, over cellular tissue."""
        width = 2 if len(bins.coordinates) <= 2 * 2 * _MAX_FINE_SQUARE_COUNT else 3
        kernel = build_gaussian_kernel(SMOOTHING_UM)

        def sum_squares(raster: Raster) -> NDArray[np.float64]:
            blocks = raster.reshape(len(raster) // width, width, -1, width)
            return np.asarray(blocks.sum((1, 3)), np.float64)

        cell_counts = sum_squares(convolve_raster(bins.cell_counts, kernel))
        is_included = cell_counts >= MIN_CELLS_PER_PATCH * (width / BINS_PER_PATCH) ** 2
        is_included &= sum_squares(bins.cell_counts) > 0

        def compute_cell_means(bin_sums: NDArray[np.generic]) -> NDArray[np.float64]:
            sums = sum_squares(convolve_raster(bins.rasterise(bin_sums), kernel))
            return np.asarray(sums[is_included] / cell_counts[is_included])

        layers = {}
        ranges = {}
        for cell_type, counts in zip(cell_types, bins.type_counts.T, strict=True):
            name = format_share_layer(cell_type.name)
            layers[name] = (100 * compute_cell_means(counts)).round(2)
            _, high = _compute_percentile_range(layers[name])
            ranges[name] = 0.0, max(high, _MIN_FULL_SCALE_PERCENT)
        layers[NUCLEAR_SIZE_LAYER] = compute_cell_means(bins.area_sums_um2).round(2)
        low, high = _compute_percentile_range(layers[NUCLEAR_SIZE_LAYER])
        ranges[NUCLEAR_SIZE_LAYER] = low, max(high, math.ceil(_MIN_FULL_SCALE_SIZE_RATIO * low))
        coordinates = np.argwhere(is_included)[:, ::-1] + bins.origin // width
        return cls(width * BIN_UM, coordinates, layers, ranges)
