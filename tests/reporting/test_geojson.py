import json

import numpy as np
import pytest
import shapely
from factories import parse_geometries, read_features
from hypothesis import given
from hypothesis import strategies as st

from qulymph.cells.rule_based import RULE_BASED_TYPES
from qulymph.cells.table import MEASUREMENTS, CellTable, CellType
from qulymph.features.regions import MAX_VERTEX_COUNT, propose_regions
from qulymph.reporting.geojson import write_cells, write_regions
from qulymph.slides.tiling import PATCH_UM


def build_triangular_cells(rng, count, extent_um=1000):
    """Return `count` cells at random positions, with measurements of a random magnitude."""
    return CellTable(
        rng.uniform(5, extent_um, (count, 2)),
        np.tile(np.float32([[-3, -2], [3, -2], [0, 4]]), (count, 1)),
        np.arange(count + 1) * 3,
        (rng.normal(size=(count, len(MEASUREMENTS))) * 10.0 ** rng.integers(-4, 4)).astype("f4"),
        np.zeros((count, 4), "f2"),
    )


@given(
    seed=st.integers(0, 1000),
    cell_counts=st.lists(st.integers(0, 20), max_size=4),
    type_name=st.text(min_size=1),
    extent_um=st.sampled_from([6, 1e3, 1e5]),
)
def test_written_cells_keep_their_polygons_measurements_and_types(
    tmp_path_factory, seed, cell_counts, type_name, extent_um
):
    rng = np.random.default_rng(seed)
    output_directory = tmp_path_factory.mktemp("cells")
    mpp = np.array([0.25, 0.26])
    cell_types = (CellType(type_name, (1, 2, 3)), RULE_BASED_TYPES[0])
    typed_tiles = [
        (build_triangular_cells(rng, count, extent_um), rng.integers(0, 2, count).astype("u1"))
        for count in cell_counts
    ]

    write_cells(output_directory, typed_tiles, cell_types, mpp)

    features = iter(read_features(output_directory, "cells*.geojson.gz"))
    for cells, type_indices in typed_tiles:
        for polygon_um, measurements, type_index in zip(
            cells.to_polygons_um(), cells.measurements, type_indices, strict=True
        ):
            feature = next(features)
            expected_px = np.array(polygon_um.exterior.coords) / mpp
            assert feature["geometry"]["coordinates"][0] == pytest.approx(expected_px, abs=0.0051)
            properties = feature["properties"]
            assert list(properties["measurements"].values()) == pytest.approx(
                measurements, abs=6e-4, rel=1e-6
            )
            assert properties["classification"]["name"] == cell_types[type_index].name
    assert next(features, None) is None


def test_cells_beyond_the_file_limit_go_into_a_second_file(tmp_path):
    cells = build_triangular_cells(np.random.default_rng(0), 20_000)
    write_cells(tmp_path, [(cells, np.zeros(20_000, "u1"))] * 3, RULE_BASED_TYPES, np.ones(2))
    counts = [len(read_features(tmp_path, path.name)) for path in sorted(tmp_path.iterdir())]
    assert counts == [40_000, 20_000]


@given(
    seed=st.integers(0, 1000),
    grid_size=st.integers(1, 60),
    top_fraction=st.sampled_from([0.25, 0.6, 0.9]),
)
def test_written_regions_are_valid_simplified_and_ranked(
    tmp_path_factory, seed, grid_size, top_fraction
):
    coordinates = np.argwhere(np.ones((grid_size, grid_size)))
    values = np.random.default_rng(seed).normal(1, 1, len(coordinates))
    bounds_um = shapely.box(0, 0, grid_size * PATCH_UM - 40, grid_size * PATCH_UM - 7)
    regions = propose_regions(
        coordinates,
        values,
        top_fraction=top_fraction,
        max_count=5,
        title="Title",
        class_name="Class",
        measurement_name="Sum",
        bounds_um=bounds_um,
    )
    sums = [region.measurements["Sum"] for region in regions]
    assert sums == sorted(sums, reverse=True)
    assert bool(sums) == (values.max() > 0)
    assert all(bounds_um.covers(region.polygon_um) for region in regions)

    path = tmp_path_factory.mktemp("regions") / "regions.geojson"
    classes = [CellType(region.class_name, (0, 0, 0)) for region in regions]
    write_regions(path, regions, classes, np.array([0.2527, 0.2527]))

    polygons = parse_geometries(read_features(path.parent, path.name))
    assert len(polygons) == len(regions)
    assert shapely.is_valid(polygons).all()
    assert (shapely.get_num_coordinates(polygons) <= MAX_VERTEX_COUNT).all()


def extract_schema(feature):
    """Return the property names and types, the geometry type and the object type of `feature`."""
    properties = feature["properties"]
    classification = properties.get("classification", {})
    return {
        *((key, type(value)) for key, value in properties.items()),
        *(("classification", key, type(value)) for key, value in classification.items()),
        feature["geometry"]["type"],
        properties["objectType"],
    }


def test_written_features_use_only_the_schema_that_qupath_exports(data, demo):
    exported = json.loads((data / "qupath_golden/geojson/all.array.geojson").read_bytes())
    qupath_schema = set().union(*map(extract_schema, exported))
    for feature in read_features(demo.folder, "*.geojson*"):
        assert extract_schema(feature) <= qupath_schema
        if classification := feature["properties"].get("classification"):
            assert len(classification["color"]) == 3
