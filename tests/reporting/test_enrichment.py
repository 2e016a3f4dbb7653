"""Seeded simulations of the enrichment test."""

import numpy as np
import pytest
import shapely

from qulymph.reporting.cell_bins import BIN_UM, BINS_PER_PATCH, CellBins
from qulymph.reporting.enrichment import SIGNIFICANCE_LEVEL, find_enriched_areas

SIZE_BINS = 10 * BINS_PER_PATCH
COORDINATES = np.argwhere(np.ones((SIZE_BINS, SIZE_BINS)))[:, ::-1].astype(np.int32)
CENTRES_UM = (COORDINATES + 0.5) * BIN_UM


def search_bins(rng, frequencies, cells_per_patch, null_frequency=None):
    """Draw the cells of each bin, and search for those that have `frequencies`."""
    cell_counts = rng.poisson(
        np.broadcast_to(cells_per_patch, len(COORDINATES)) / BINS_PER_PATCH**2
    )
    selected = rng.binomial(cell_counts, frequencies)
    type_counts = np.c_[cell_counts - selected, selected].astype(np.uint16)
    bins = CellBins(COORDINATES, type_counts, 0 * selected, 0 * selected)
    return find_enriched_areas(bins, selected, 8, null_frequency)


def expand_patches(values):
    """Return the value of each bin, from a (10, 10) array of the patches' values."""
    return values[*(COORDINATES // BINS_PER_PATCH).T[::-1]]


@pytest.mark.parametrize(
    ("low", "high"), [(0.002, 0.002), (0.02, 0.02), (0.2, 0.2), (0.9, 0.9), (0.06, 0.14)]
)
def test_false_positive_rate_is_bounded_under_varying_cellularity_and_mild_variation(low, high):
    rng = np.random.default_rng(0)
    has_area = []
    for _ in range(100):
        frequencies = rng.uniform(low, high, (10, 10))
        cell_counts = rng.integers(5, 500, (10, 10))
        areas, _ = search_bins(rng, expand_patches(frequencies), expand_patches(cell_counts))
        has_area.append(bool(areas))
    assert np.mean(has_area) <= SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    ("radius_um", "frequency"), [(50, 0.4), (120, 0.15), (250, 0.07), (590, 0.5)]
)
def test_enriched_disc_is_outlined_smoothly(radius_um, frequency):
    disc_um = shapely.Point(700, 600).buffer(radius_um)
    frequencies = np.where(shapely.contains_xy(disc_um, CENTRES_UM), frequency, 0.02)

    (area,), background = search_bins(np.random.default_rng(0), frequencies, 350)

    assert area.polygon_um.is_valid
    mean_error_um = (area.polygon_um ^ disc_um).area / disc_um.length
    assert mean_error_um < BIN_UM
    assert disc_um.contains(shapely.Point(area.peak_um))
    assert background == pytest.approx(0.02, abs=0.004)
    directions = np.diff(area.polygon_um.exterior.coords, axis=0) @ [1, 1j]
    assert np.abs(np.angle(directions / np.roll(directions, 1), deg=True)).max() < 75


def test_sparse_tissue_is_neither_enriched_nor_background():
    is_fat = CENTRES_UM[:, 1] > 900
    frequencies = np.where(is_fat, 0.5, 0.02)
    areas, background = search_bins(np.random.default_rng(0), frequencies, np.where(is_fat, 8, 350))
    assert not areas
    assert background == pytest.approx(0.02, abs=0.004)


def test_fixed_null_frequency_finds_a_lesion_that_is_most_of_the_tissue():
    frequencies = np.where(CENTRES_UM[:, 0] > 200, 0.8, 0.01)
    (area,), _ = search_bins(np.random.default_rng(0), frequencies, 200, null_frequency=0.05)
    assert area.polygon_um.bounds[0] == pytest.approx(200, abs=BIN_UM)
    assert area.polygon_um.area == pytest.approx(1130 * 1330, rel=0.05)
