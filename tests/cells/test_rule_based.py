"""The lymphocyte reference and the default cell types, on outlines with known sizes and stains."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from qulymph.cells.measurements import measure_shapes
from qulymph.cells.reference import DEFAULT_AREA_UM2, LymphocyteReference, estimate_reference
from qulymph.cells.rule_based import (
    CLEAVED,
    EPITHELIAL,
    LARGE,
    OTHER,
    SMALL_ROUND,
    STROMAL,
    classify_by_reference,
)
from qulymph.cells.table import CellTable, concatenate_cells
from qulymph.models.coarse_types import COARSE_TYPES


def build_cells(polygons, haematoxylin, coarse_type="lymphoid", variation=0.18):
    """Return a table of `polygons`; `variation` is the SD of `haematoxylin` over its mean."""
    rings = [shapely.get_coordinates(polygon.exterior)[:-1] for polygon in polygons]
    vertices_um = np.concatenate(rings).astype(np.float32)
    offsets = np.r_[0, np.cumsum([len(ring) for ring in rings])]
    stains = np.outer(np.broadcast_to(haematoxylin, len(rings)), [1, variation, 0.4, 0.1])
    probabilities = np.eye(4, dtype=np.float16)[[COARSE_TYPES.index(coarse_type)] * len(rings)]
    return CellTable(
        np.zeros((len(rings), 2)),
        vertices_um,
        offsets,
        np.hstack([measure_shapes(vertices_um, offsets), stains.astype(np.float32)]),
        features=probabilities,
        coarse_probabilities=probabilities,
    )


def build_ellipse(area_um2, elongation=1.0):
    circle = shapely.Point(0, 0).buffer(np.sqrt(area_um2 / np.pi), quad_segs=6)
    return shapely.transform(circle, lambda points: points * [elongation**0.5, elongation**-0.5])


def sample_population(cell_count, area_um2, haematoxylin, **options):
    rng = np.random.default_rng(cell_count)
    areas_um2 = area_um2 * rng.lognormal(0, 0.2, cell_count)
    polygons = [build_ellipse(area) for area in areas_um2]
    return build_cells(polygons, haematoxylin * rng.lognormal(0, 0.1, cell_count), **options)


@pytest.mark.parametrize("lymphocyte_count", [30, 100, 900])
@pytest.mark.parametrize("area_um2", [12, 36])
def test_reference_is_the_lymphocytes_even_as_a_minority(lymphocyte_count, area_um2):
    lymphocytes = sample_population(lymphocyte_count, area_um2, 0.8)
    blasts = sample_population(1000 - lymphocyte_count, 3 * area_um2, 0.55)
    reference = estimate_reference(concatenate_cells([lymphocytes, blasts]))
    assert reference.area_um2 == pytest.approx(area_um2, rel=0.12)
    assert np.mean(classify_by_reference(blasts, reference) == LARGE) > 0.9
    assert np.mean(classify_by_reference(lymphocytes, reference) == SMALL_ROUND) > 0.98


def test_pale_tangential_sections_do_not_lower_the_reference():
    cells = concatenate_cells([sample_population(600, 20, 0.8), sample_population(400, 8, 0.6)])
    assert estimate_reference(cells).area_um2 == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize(("area_um2", "variation"), [(75, 0.18), (55, 0.27)])
def test_sheet_without_lymphocytes_is_typed_by_absolute_size(area_um2, variation):
    blasts = sample_population(500, area_um2, 0.55, variation=variation)
    reference = estimate_reference(blasts)
    assert not reference.is_measured
    assert reference.area_um2 == DEFAULT_AREA_UM2
    assert "sizes are absolute" in reference.describe()
    assert np.mean(classify_by_reference(blasts, reference) == LARGE) > 0.9


def test_epithelium_and_empty_samples_give_no_reference():
    assert not estimate_reference(
        sample_population(500, 25, 0.7, coarse_type="epithelial")
    ).is_measured
    assert not estimate_reference(concatenate_cells([])).is_measured


@pytest.mark.parametrize("area_um2", [12, 36])
@pytest.mark.parametrize("haematoxylin", [0.3, 0.9])
@pytest.mark.parametrize(
    ("relative_area", "elongation", "relative_haematoxylin", "coarse_type", "expected"),
    [
        (1, 1.1, 1, "lymphoid", SMALL_ROUND),
        (1, 1.8, 1, "lymphoid", SMALL_ROUND),
        (1.2, 1.8, 0.7, "lymphoid", CLEAVED),
        (2.5, 1.1, 0.7, "lymphoid", LARGE),
        (4, 1.1, 1, "lymphoid", LARGE),
        (0.2, 1.1, 1, "lymphoid", OTHER),
        (1, 3.5, 0.7, "lymphoid", STROMAL),
        (1.5, 1.8, 0.7, "spindle", STROMAL),
        (3, 1.1, 0.6, "epithelial", EPITHELIAL),
    ],
)
def test_types_are_relative_to_the_reference(
    area_um2, haematoxylin, relative_area, elongation, relative_haematoxylin, coarse_type, expected
):
    polygon = build_ellipse(relative_area * area_um2, elongation)
    cells = build_cells([polygon], relative_haematoxylin * haematoxylin, coarse_type)
    reference = LymphocyteReference(area_um2, haematoxylin, 100)
    assert classify_by_reference(cells, reference).tolist() == [expected]


@pytest.mark.parametrize("distance_um", [3.5, 4.2, 4.9])
def test_two_merged_lymphocytes_are_neither_cleaved_nor_large(distance_um):
    lymphocytes = shapely.buffer(shapely.points([(0, 0), (distance_um, 0)]), 2.6)
    cells = build_cells([shapely.union_all(lymphocytes)], 0.7)
    reference = LymphocyteReference(20, 0.8, 100)
    assert classify_by_reference(cells, reference).tolist() == [SMALL_ROUND]


def test_segmenter_without_coarse_types_is_typed_by_size_and_shape():
    cells = concatenate_cells([sample_population(300, 15, 0.8), sample_population(50, 50, 0.5)])
    cells = replace(cells, coarse_probabilities=None)
    types = classify_by_reference(cells, estimate_reference(cells))
    assert np.bincount(types)[[SMALL_ROUND, LARGE]] == pytest.approx([300, 50], abs=3)
