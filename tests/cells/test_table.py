"""Conversions of `CellTable`."""

import numpy as np
import pytest
import shapely

from qulymph.cells.table import MEASUREMENTS, CellTable, concatenate_cells


@pytest.fixture
def cells():
    """A triangle in patch (0, 0) and a square in patch (2, 1)."""
    vertices_um = [(-1, -1), (2, -1), (-1, 2), (-2, -2), (2, -2), (2, 2), (-2, 2)]
    return CellTable(
        centres_um=np.array([(10.0, 20.0), (300.0, 140.0)]),
        vertices_um=np.array(vertices_um, np.float32),
        offsets=np.array([0, 3, 7]),
        measurements=np.arange(2 * len(MEASUREMENTS), dtype=np.float32).reshape(2, -1),
        features=np.array([(1, 2, 3), (4, 5, 6)], np.float16),
    )


def test_to_arrow_without_mpp_uses_microns(cells):
    table = cells.to_arrow()
    expected_names = ["x_um", "y_um", "column", "row", *MEASUREMENTS, "outline_um", "features"]
    assert table.column_names == expected_names
    square = table.to_pylist()[1]
    assert (square["x_um"], square["y_um"], square["column"], square["row"]) == (300, 140, 2, 1)
    assert square["Area µm^2"] == len(MEASUREMENTS)
    assert square["features"] == [4, 5, 6]
    assert shapely.from_wkb(square["outline_um"]).bounds == (298, 138, 302, 142)


def test_to_arrow_with_anisotropic_mpp_adds_pixel_coordinates(cells):
    square = cells.to_arrow(np.array([0.5, 0.25])).to_pylist()[1]
    assert (square["x_px"], square["y_px"]) == (600, 560)
    assert shapely.from_wkb(square["outline_px"]).bounds == (596, 552, 604, 568)


def test_type_names_survive_selection_and_concatenation(cells):
    typed_cells = cells.with_types(np.array(["LBC", "CC"]))
    combined = concatenate_cells([typed_cells.select(np.array([False, True])), typed_cells])
    assert combined.to_arrow()["type"].to_pylist() == ["CC", "LBC", "CC"]


def test_concatenating_no_tables_gives_an_empty_arrow_table():
    table = concatenate_cells([]).to_arrow()
    assert table.num_rows == 0
    assert "type" in table.column_names


def test_arrays_round_trip_under_their_cache_keys(cells):
    arrays = cells.to_arrays()
    assert list(arrays) == ["centres_um", "vertices_um", "starts", "measurements", "features"]
    restored = CellTable.from_arrays(arrays | {"excluded": np.empty(0)})
    assert restored.to_arrow() == cells.to_arrow()
