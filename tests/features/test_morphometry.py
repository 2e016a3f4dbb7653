"""The interpretable features, compared with direct computations from the cells."""

import numpy as np
import pytest
from factories import build_patch_row
from scipy.spatial import KDTree
from scipy.stats import gmean, skew

from qulymph.compartments.follicles import FollicleSummary
from qulymph.features.morphometry import (
    compute_patch_features,
    compute_slide_features,
    list_feature_names,
)

NAMES = list_feature_names(["A", "B", "C", "D"])


def measure_patches(patches):
    """Return the slide's features and their columns by patch, each by name."""
    no_follicles = FollicleSummary([], (), lymphoid_area_mm2=1.0, follicular_area_mm2=0.0)
    rows = compute_patch_features(patches, np.zeros(len(patches)), no_follicles)
    values = dict(zip(NAMES, compute_slide_features(rows), strict=True))
    return values, dict(zip(NAMES, rows.T, strict=True))


@pytest.mark.parametrize("patch_count", [1, 2, 70])
def test_features_equal_direct_computation(patch_count):
    rng = np.random.default_rng(patch_count)
    patches = build_patch_row(rng, rng.integers(100, 200, patch_count))
    values, _ = measure_patches(patches)
    log_areas = patches.node_features[:, 0].astype(float) * 0.45 + np.log(25)
    patch_log_areas = np.split(log_areas, patches.offsets[1:-1])
    edge_count = sum(
        len(KDTree(positions).query_pairs(15.6))
        for positions in np.split(patches.positions_um, patches.offsets[1:-1])
    )
    expected = {
        "Share %: B": 100 * np.mean(patches.types == 1),
        "Nuclear area µm^2: mean": gmean(np.exp(log_areas)),
        "Nuclear area µm^2: C": gmean(np.exp(log_areas[patches.types == 2])),
        "Nuclear area: SD of log": log_areas.std(),
        "Nuclear area: skewness of log": skew(log_areas),
        "Nuclear area: SD of log between patches": np.concatenate(
            [np.full(len(areas), areas.mean()) for areas in patch_log_areas]
        ).std(),
        "Neighbours per cell": 2 * edge_count / len(log_areas),
        "Follicles per mm^2": 0,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, 1e-4, 1e-6)
    assert np.isnan(values["Follicle diameter µm"])


def test_enrichment_is_zero_for_random_types_and_signed_for_segregated_types():
    rng = np.random.default_rng(0)
    mixed = build_patch_row(rng, [300] * 8, rng.integers(0, 2, 2400))
    segregated = build_patch_row(rng, [300] * 8, np.arange(2400) // 1200)
    mixed_values, _ = measure_patches(mixed)
    segregated_values, _ = measure_patches(segregated)
    assert mixed_values["Enrichment log2: A with A"] == pytest.approx(0, abs=0.1)
    assert mixed_values["Enrichment log2: A with B"] == pytest.approx(0, abs=0.1)
    assert segregated_values["Enrichment log2: A with A"] == pytest.approx(1, abs=0.1)
    assert segregated_values["Enrichment log2: A with B"] < -5
    assert np.isnan(mixed_values["Enrichment log2: A with C"])
    assert np.isnan(mixed_values["Nuclear area µm^2: C"])


def test_rows_locate_a_type_that_occurs_in_one_patch():
    types = np.r_[np.zeros(250, int), np.ones(50, int)]
    values, columns = measure_patches(build_patch_row(np.random.default_rng(0), [100] * 3, types))
    assert columns["Share %: B"] == pytest.approx([0, 0, 50], abs=1e-4)
    assert np.isfinite(values["Nuclear area µm^2: B"])


def test_feature_order_of_saved_models_is_unchanged():
    assert list_feature_names(["A"]) == [
        "Share %: A",
        "Nuclear area µm^2: mean",
        "Nuclear elongation: mean",
        "Nuclear solidity: mean",
        "Nuclear circularity: mean",
        "Nuclear area: SD of log",
        "Nuclear elongation: SD of log",
        "Nuclear solidity: SD of log",
        "Nuclear circularity: SD of log",
        "Nuclear area: skewness of log",
        "Nuclear area: SD of log between patches",
        "Nuclear area µm^2: A",
        "Neighbours per cell",
        "Enrichment log2: A with A",
        "Follicular %",
        "Follicles per mm^2",
        "Follicle diameter µm",
        "Follicle mantle thickness µm",
        "Follicle mantle completeness %",
        "Follicle polarity",
        "Large cells per follicle field",
    ]
