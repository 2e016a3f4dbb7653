"""Interpretable features of a slide: composition, nuclear shape, neighbourhoods and follicles.

Saved models depend on the definitions and the order of the features.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.follicles import FollicleSummary
from qulymph.features.bag import EmbeddingSpec
from qulymph.features.graphs import build_radius_graph
from qulymph.features.patches import (
    LOG_SHAPE_MEAN,
    LOG_SHAPE_STD,
    SHAPE_FEATURE_COUNT,
    Patches,
)

MORPHOMETRY_EMBEDDING = EmbeddingSpec("morphometry")
"""The key of the output of `compute_patch_features` in a bag."""
_PATCHES_PER_CHUNK = 64
_ENRICHMENT_PSEUDOCOUNT = 10
"""Added to the observed and expected edge counts, so that rare types give ratios near 1."""
_MIN_VARIANCE = 1e-9
_SHAPE_NAMES = "Nuclear area µm^2", "Nuclear elongation", "Nuclear solidity", "Nuclear circularity"
_FOLLICLE_MEASUREMENTS = "Diameter µm", "Mantle thickness µm", "Mantle completeness %", "Polarity"

type Array = NDArray[np.float64]


class _Sums(NamedTuple):
    """Additive statistics of N sets of patches, whose cells have T types."""

    type_counts: Array
    """(N, T)."""
    type_area_sums: Array
    """(N, T) sums of the standardised log area."""
    power_sums: Array
    """(N, 3, SHAPE_FEATURE_COUNT) sums of the standardised log shapes to the powers 1 to 3."""
    patch_area_squares: Array
    """(N,) sums over the cells of the square of their patch's mean standardised log area."""
    edge_counts: Array
    """(N, T * (T + 1) / 2) directed edges by unordered pair of types."""


def list_feature_names(type_names: Sequence[str]) -> list[str]:
    """Return the name of each column of `compute_patch_features`, for cells of `type_names`."""
    pairs = combinations_with_replacement(type_names, 2)  # In the order of `np.triu_indices`.
    return [
        *(f"Share %: {name}" for name in type_names),
        *(f"{name}: mean" for name in _SHAPE_NAMES),
        *(f"{name.removesuffix(' µm^2')}: SD of log" for name in _SHAPE_NAMES),
        "Nuclear area: skewness of log",
        "Nuclear area: SD of log between patches",
        *(f"Nuclear area µm^2: {name}" for name in type_names),
        "Neighbours per cell",
        *(f"Enrichment log2: {first} with {second}" for first, second in pairs),
        "Follicular %",
        "Follicles per mm^2",
        *(f"Follicle {name[0].lower()}{name[1:]}" for name in _FOLLICLE_MEASUREMENTS),
        "Large cells per follicle field",
    ]


def _sum_by_patch(patches: Patches) -> _Sums:
    patch_count, type_count = patches.type_counts.shape
    cell_counts = patches.type_counts.sum(1)
    keys = np.arange(patch_count).repeat(cell_counts) * type_count + patches.types
    shapes = patches.node_features[:, :SHAPE_FEATURE_COUNT].astype(float)
    powers = np.stack([shapes, shapes * shapes, shapes * shapes * shapes], 1)
    power_sums = np.add.reduceat(powers, patches.offsets[:-1])
    area_sums = np.bincount(keys, shapes[:, 0], patch_count * type_count)

    offsets, neighbours = build_radius_graph(patches)
    edge_keys = keys.repeat(np.diff(offsets)) * type_count + patches.types[neighbours]
    edge_counts = np.bincount(edge_keys, minlength=patch_count * type_count**2)
    first, second = np.triu_indices(type_count)
    pair_counts = edge_counts.reshape(patch_count, type_count, type_count)[:, first, second]
    return _Sums(
        patches.type_counts.astype(float),
        area_sums.reshape(patch_count, type_count),
        power_sums,
        power_sums[:, 0, 0] ** 2 / cell_counts,
        (pair_counts * np.where(first == second, 1, 2)).astype(float),
    )


def _compute_enrichment(sums: _Sums) -> Array:
    """Return log2 of each pair's edge count over its expectation if the types were permuted."""
    counts = sums.type_counts
    first, second = np.triu_indices(counts.shape[1])
    is_same = first == second
    pair_counts = counts[:, first] * (counts[:, second] - is_same) * np.where(is_same, 1, 2)
    edge_count = sums.edge_counts.sum(1, keepdims=True)
    expected = edge_count * pair_counts / pair_counts.sum(1, keepdims=True)
    ratios = (sums.edge_counts + _ENRICHMENT_PSEUDOCOUNT) / (expected + _ENRICHMENT_PSEUDOCOUNT)
    return np.where(pair_counts > 0, np.log2(ratios), np.nan)


@np.errstate(divide="ignore", invalid="ignore")
def _compute_features(sums: _Sums) -> Array:
    """Return one row for each set of patches, with all features but those of follicles."""
    cell_count = sums.type_counts.sum(1)
    mean, square, cube = (sums.power_sums / cell_count[:, None, None]).swapaxes(0, 1)
    variance = (square - mean**2).clip(_MIN_VARIANCE)
    skewness = (cube - 3 * mean * variance - mean**3) / variance**1.5
    patch_variance = (sums.patch_area_squares / cell_count - mean[:, 0] ** 2).clip(0)
    type_means = np.where(sums.type_counts > 0, sums.type_area_sums / sums.type_counts, np.nan)
    return np.column_stack(
        [
            100 * sums.type_counts / cell_count[:, None],
            np.exp(mean * LOG_SHAPE_STD + LOG_SHAPE_MEAN),
            np.sqrt(variance) * LOG_SHAPE_STD,
            skewness[:, 0],
            np.sqrt(patch_variance) * LOG_SHAPE_STD[0],
            np.exp(type_means * LOG_SHAPE_STD[0] + LOG_SHAPE_MEAN[0]),
            sums.edge_counts.sum(1) / cell_count,
            _compute_enrichment(sums),
        ]
    )


def _compute_follicle_features(summary: FollicleSummary, follicular_fractions: Array) -> Array:
    """Return one row for each patch. Sizes are medians over the whole follicles."""
    records = [follicle.get_measurements() for follicle in summary.follicles]
    columns = [[row[name] for row in records if name in row] for name in _FOLLICLE_MEASUREMENTS]
    medians = [np.median(values) if values else np.nan for values in columns]
    constants = [summary.follicles_per_mm2, *medians, summary.mean_count_per_field]
    fractions = summary.follicular_fraction + follicular_fractions - follicular_fractions.mean()
    return np.column_stack([100 * fractions, np.tile(constants, (len(fractions), 1))])


def compute_patch_features(
    patches: Patches, follicular_fractions: Array, follicle_summary: FollicleSummary
) -> NDArray[np.float32]:
    """Return a (P, F) matrix whose column means are the slide's features; NaN where undefined.

    There must be a patch, and each must have a cell. `follicular_fractions` has the (P,) fraction
    of each patch in follicles and mantles. The rows are centred jackknife pseudo-values: a row
    exceeds the mean where omitting its patch would lower the feature. A linear model of the
    features therefore has an additive heatmap. The features after 'Follicular %' belong to no
    patch, and are equal in all rows.
    """
    patch_count = len(patches)
    chunks = np.array_split(np.arange(patch_count), (patch_count - 1) // _PATCHES_PER_CHUNK + 1)
    chunk_sums = [_sum_by_patch(patches.take(chunk)) for chunk in chunks]
    sums = [np.concatenate(columns) for columns in zip(*chunk_sums, strict=True)]
    totals = [column.sum(0, keepdims=True) for column in sums]
    values = _compute_features(_Sums(*totals))
    remainders = _Sums(*map(np.subtract, totals, sums, strict=True))
    influences = (patch_count - 1) * (values - _compute_features(remainders))
    influences[~np.isfinite(influences)] = 0  # The feature is undefined without this patch.
    follicle_rows = _compute_follicle_features(follicle_summary, follicular_fractions)
    return np.hstack([values + influences - influences.mean(0), follicle_rows], dtype=np.float32)


def compute_slide_features(patch_features: NDArray[np.floating]) -> Array:
    """Return the slide's (F,) features from the output of `compute_patch_features`."""
    return np.asarray(patch_features.mean(0, dtype=np.float64))
