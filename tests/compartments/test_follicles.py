import math

import numpy as np
import pytest
import shapely

from qulymph.compartments.areas import find_compartments
from qulymph.compartments.classes import (
    GERMINAL_CENTRE,
    INTERFOLLICULAR,
    MANTLE,
    AreaCorrection,
    is_follicle_class,
)
from qulymph.compartments.follicles import FIELD_AREA_MM2, measure_follicles
from qulymph.compartments.grid import CellGrid
from qulymph.compartments.model import CompartmentModel

SIZE_UM = 1995
TISSUE = shapely.box(0, 0, SIZE_UM, SIZE_UM)
TYPE_NAMES = "Small round (by shape)", "Large (by shape)", "Centroblast"
SPACING_UM = 10
CENTRES_UM = (np.indices((199, 199)).reshape(2, -1).T + 0.5) * SPACING_UM


def build_disc(x, y, radius):
    return shapely.Point(x, y).buffer(radius, quad_segs=32)


def measure_drawn_areas(areas, types=None, analysed_um=TISSUE, type_count=2):
    """Measure (class name, polygon) `areas` that are drawn on a lattice of cells."""
    grid = CellGrid(np.zeros(2, np.int64), np.ones((15, 15), np.float32), [])
    corrections = [
        AreaCorrection(polygon, name) for name, polygon in [(INTERFOLLICULAR, TISSUE), *areas]
    ]
    compartments = find_compartments(grid, CompartmentModel(), analysed_um, corrections)
    types = np.ones(len(CENTRES_UM)) if types is None else types
    chunks = zip(
        np.array_split(CENTRES_UM, 7), np.array_split(types.astype(np.uint8), 7), strict=True
    )
    return measure_follicles(
        compartments, chunks, TYPE_NAMES[:type_count], TYPE_NAMES[1:type_count]
    )


def test_half_mantle_and_polarised_centre_are_measured():
    mantle = build_disc(1000, 1000, 380) & shapely.box(0, 0, SIZE_UM, 1000)
    areas = [(MANTLE, mantle), (GERMINAL_CENTRE, build_disc(1000, 1000, 300))]
    summary = measure_drawn_areas(areas, types=CENTRES_UM[:, 1] > 1000)
    (follicle,) = summary.follicles
    assert follicle.diameter_um == pytest.approx(600, rel=0.01)
    assert follicle.mantle_thickness_um == pytest.approx(80, abs=8)
    assert follicle.mantle_completeness == pytest.approx(0.5, abs=0.04)
    assert follicle.polarity > 0.95
    assert follicle.type_counts[TYPE_NAMES[0]] == follicle.type_counts[TYPE_NAMES[1]]
    assert follicle.field.area_mm2 == pytest.approx(FIELD_AREA_MM2, rel=0.001)
    assert follicle.field.cell_count == pytest.approx(0.159e6 / SPACING_UM**2 / 2, rel=0.02)
    expected_fraction = math.pi * (380**2 + 300**2) / 2 / SIZE_UM**2
    assert summary.follicular_fraction == pytest.approx(expected_fraction, rel=0.01)
    assert summary.diffuse_fraction == pytest.approx(1 - expected_fraction, rel=0.01)


def test_count_in_a_small_follicle_is_scaled_to_a_field_and_no_mantle_is_needed():
    types = np.random.default_rng(0).random(len(CENTRES_UM)) < 0.5
    summary = measure_drawn_areas([("Neoplastic follicle", build_disc(500, 500, 120))], types)
    (follicle,) = summary.follicles
    assert follicle.field.polygon_um.area == pytest.approx(follicle.area_um2)
    assert follicle.field.count_per_field == pytest.approx(0.159e6 / SPACING_UM**2 / 2, rel=0.1)
    assert (follicle.mantle_thickness_um, follicle.mantle_completeness) == (0, 0)
    assert follicle.polarity < 0.2


def test_mean_uses_the_ten_largest_whole_follicles():
    areas = [
        (GERMINAL_CENTRE, build_disc(300 + index % 4 * 400, 300 + index // 4 * 400, 60 + 5 * index))
        for index in range(12)
    ]
    cut_area = GERMINAL_CENTRE, build_disc(1000, 1700, 300)
    selection = shapely.box(0, 0, SIZE_UM, 1700)
    summary = measure_drawn_areas([*areas, cut_area], analysed_um=selection)
    assert (summary.whole_count, summary.cut_count) == (12, 1)
    diameters_um = [follicle.diameter_um for follicle in summary.counted_follicles]
    assert diameters_um == pytest.approx(range(230, 130, -10), rel=0.01)
    assert summary.follicles[-1].get_measurements() == {}
    assert summary.follicles_per_mm2 == pytest.approx(12.5 / (selection.area / 1e6))
    assert summary.mean_count_per_field == pytest.approx(0.159e6 / SPACING_UM**2, rel=0.02)


def test_all_counted_types_are_added():
    summary = measure_drawn_areas(
        [(GERMINAL_CENTRE, build_disc(1000, 1000, 300))],
        types=np.arange(len(CENTRES_UM)) % 3,
        type_count=3,
    )
    assert summary.mean_count_per_field == pytest.approx(2 * 530, rel=0.03)


@pytest.mark.parametrize(
    ("class_name", "expected_fraction"),
    [("Tumour", 0.25), ("Necrosis", 0.5), ("Mantle zone", 0.75)],
)
def test_own_class_is_diffuse_unless_its_name_says_otherwise(class_name, expected_fraction):
    half = SIZE_UM / 2
    areas = [
        (GERMINAL_CENTRE, shapely.box(0, 0, half, half)),
        (class_name, shapely.box(half, 0, SIZE_UM, SIZE_UM)),
    ]
    assert measure_drawn_areas(areas).follicular_fraction == pytest.approx(expected_fraction)


def test_tissue_without_follicles_has_no_mean():
    assert measure_drawn_areas([]).get_measurements() == {
        "Whole follicles": 0,
        "Cut follicles": 0,
        "Follicles per mm^2": 0,
        "Follicular %": 0,
        "Diffuse %": 100,
        "Counted fields": 0,
    }


def test_follicle_classes_are_recognised_by_name():
    assert all(map(is_follicle_class, [GERMINAL_CENTRE, "Neoplastic follicle", "Folikül"]))
    other_names = INTERFOLLICULAR, "Non-follicular", "Follicle mantle", "Necrosis", "Tumour"
    other_names += "Diffuse follicular lymphoma", "Nodular sclerosis"
    assert not any(map(is_follicle_class, other_names))
