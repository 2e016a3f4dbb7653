"""The files and keys that describe compartments, follicles, regions and the gallery."""

import csv
import json
import re

import numpy as np
import pytest
import shapely
from factories import (
    add_corrections,
    compute_centroids,
    parse_geometries,
    read_features,
    render_nuclei,
)

import qulymph
from qulymph.data.synthetic.layout import GERMINAL_CENTRE, generate_follicle_layout
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, render_node, save_slide
from qulymph.reporting.tables import write_slide_table
from qulymph.slides.slide import open_slide
from qulymph.storage.area_ids import compute_area_id
from qulymph.storage.results import read_summary

LARGE = "Large (by shape)"
CLEAVED = "Cleaved (by shape)"


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def get_class(feature):
    return feature["properties"]["classification"]["name"]


@pytest.fixture(scope="module")
def layout():
    return generate_follicle_layout(800, np.random.default_rng(0))


@pytest.fixture(scope="module")
def result(layout, tmp_path_factory):
    directory = tmp_path_factory.mktemp("follicles")
    save_slide(directory / "a.tif", render_node(layout, np.random.default_rng(0)))
    return qulymph.annotate(directory / "a.tif", out=directory / "out", regions_for=[CLEAVED])[0]


@pytest.fixture(scope="module")
def cells(result):
    """The (N, 2) centroids, (N,) type names and (N,) areas of the written cells."""
    features = read_features(result.folder, "cells*")
    areas = [feature["properties"]["measurements"]["Area µm^2"] for feature in features]
    return compute_centroids(features), np.array(list(map(get_class, features))), np.array(areas)


def test_compartments_are_editable_connected_areas_that_match_the_summary(result):
    features = read_features(result.folder, "compartments.geojson")
    polygons = parse_geometries(features)
    assert {polygon.geom_type for polygon in polygons} == {"Polygon"}
    assert shapely.is_valid(polygons).all()
    for feature, polygon in zip(features, polygons, strict=True):
        assert feature["id"] == compute_area_id(get_class(feature), polygon)
        assert not feature["properties"].get("isLocked")
    names = np.array(list(map(get_class, features)))
    for name, area_mm2 in result.summary["architecture"]["compartments_mm2"].items():
        written_mm2 = shapely.area(polygons[names == name]).sum() * SYNTHETIC_MPP**2 / 1e6
        assert written_mm2 == pytest.approx(area_mm2, abs=1e-3)


def test_follicles_agree_between_geojson_tables_and_summary(result, tmp_path):
    summary = result.summary
    rows = read_rows(result.folder / "follicles.csv")
    measurements_by_name = {
        feature["properties"].get("name"): feature["properties"].get("measurements")
        for feature in read_features(result.folder, "compartments.geojson")
    }
    assert len(rows) == summary["architecture"]["follicles"] > 0
    for row, follicle in zip(rows, summary["follicles"], strict=True):
        measurements = measurements_by_name[f"Follicle {row['number']}"]
        assert measurements == pytest.approx(follicle["measurements"], abs=1e-3)
        assert float(row["mantle_thickness_um"]) == pytest.approx(
            measurements["Mantle thickness µm"]
        )
        assert all(row[column] for column in row if column != "polarity")
        assert int(row[f"count_{LARGE}"]) == follicle["cell_types"][LARGE]
    write_slide_table(tmp_path / "results.csv", [result])
    (slide_row,) = read_rows(tmp_path / "results.csv")
    for column in "follicles", "follicles_per_mm2", "follicular_share", "large_cells_per_field":
        assert float(slide_row[column]) == summary["architecture"][column]
    assert float(slide_row["lymphocyte_area_um2"]) == summary["lymphocyte_reference"]["area_um2"]


def test_counted_fields_can_be_recounted_from_the_written_cells(result, cells):
    centroids, type_names, _ = cells
    polygons = parse_geometries(read_features(result.folder, "fields.geojson"))
    count = shapely.contains_xy(shapely.union_all(polygons), centroids[type_names == LARGE]).sum()
    field_count = shapely.area(polygons).sum() * SYNTHETIC_MPP**2 / 1e6 / 0.159
    assert count > 20
    expected = result.summary["architecture"]["large_cells_per_field"]
    assert count / field_count == pytest.approx(expected, rel=0.03)


def test_fine_heatmap_shows_large_cells_and_nuclei_in_germinal_centres(result, layout):
    tiles = read_features(result.folder, "fine-heatmap.geojson")
    rows = [tile["properties"]["measurements"] for tile in tiles]
    assert shapely.area(parse_geometries(tiles)).max() * SYNTHETIC_MPP**2 < 45**2
    x, y = (compute_centroids(tiles) * SYNTHETIC_MPP).astype(int).T
    is_centre = layout.zones[y, x] == GERMINAL_CENTRE
    for layer, min_ratio in (f"Share: {LARGE}", 3), ("Nuclear size: mean area µm^2", 1.15):
        values = np.array([row[layer] for row in rows])
        assert values[is_centre].mean() > min_ratio * values[~is_centre].mean()
    for row in rows:
        shares = [value for name, value in row.items() if name.startswith("Share: ")]
        assert sum(shares) == pytest.approx(100, abs=0.1)
    assert set(rows[0]) < set(result.summary["heatmap_ranges"])


def test_regions_of_default_and_requested_types_state_their_own_counts(result, layout, cells):
    centroids, type_names, _ = cells
    features = read_features(result.folder, "regions.geojson")
    assert set(map(get_class, features)) >= {f"Hot spot of {LARGE}", f"Hot spot of {CLEAVED}"}
    for region, polygon in zip(result.summary["regions"], parse_geometries(features), strict=True):
        if not region["class"].startswith("Hot spot"):
            continue
        total, count, name = re.match(
            r"Of its (\S+) cells, (\S+) are (.+?),", region["sentence"]
        ).groups()
        is_inside = shapely.contains_xy(polygon, centroids)
        assert int(total.replace(",", "")) == pytest.approx(is_inside.sum(), abs=5)
        assert int(count) == pytest.approx((type_names[is_inside] == name).sum(), abs=2)
        row, column = int(region["y"] * SYNTHETIC_MPP), int(region["x"] * SYNTHETIC_MPP)
        assert layout.zones[row, column] == GERMINAL_CENTRE


def test_gallery_locates_written_cells_that_are_among_the_largest(result, cells):
    centroids, type_names, areas = cells
    assert len(result.summary["gallery"]) >= 20
    for cell in result.summary["gallery"]:
        index = np.hypot(*(centroids - (cell["x"], cell["y"])).T).argmin()
        assert cell["type"] == type_names[index]
        assert cell["area_um2"] == pytest.approx(areas[index], abs=0.1)
        assert cell["area_um2"] > np.percentile(areas, 95)


def test_uniform_tissue_has_no_region_follicle_or_gallery(tmp_path):
    positions_px = np.argwhere(np.ones((40, 40))) * 18 + 9
    save_slide(tmp_path / "a.tif", render_nuclei((720, 720), positions_px))
    (result,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path)
    summary = result.summary
    assert summary["cells"] > 1400
    assert summary["regions"] == summary["follicles"] == summary["gallery"] == []
    assert summary["architecture"]["large_cells_per_field"] is None
    assert summary["findings"][0].startswith("No follicle was found.")
    assert (result.folder / "follicles.csv").read_text("utf-8-sig").startswith("number,class,")


def test_metastatic_gland_of_the_real_node_is_the_first_region_until_relabelled(data, tmp_path):
    with open_slide(data / "slides/node_with_follicles_20x.tif") as slide:
        save_slide(tmp_path / "a.tif", slide.read_region(2800, 5400, 1064, 1064, 0.5))
    (result,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path)
    feature = read_features(result.folder, "regions.geojson")[0]
    gland_axis_px = shapely.LineString([(380, 440), (450, 580), (490, 740)])
    (polygon,) = parse_geometries([feature])
    assert get_class(feature) == "Atypical non-lymphoid cells"
    assert (polygon & gland_axis_px).length > 0.8 * gland_axis_px.length
    assert polygon.area < 0.1 * 1064**2

    centroids = compute_centroids(read_features(result.folder, "cells*"))
    add_corrections(
        tmp_path, tmp_path / "a.tif", centroids[shapely.contains_xy(polygon, centroids)], "LBC"
    )
    (relabelled,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path)
    assert [
        region["class"]
        for region in relabelled.summary["regions"]
        if shapely.contains_xy(polygon, region["x"], region["y"])
    ] in (["Hot spot of large cells"], ["Hot spot of LBC"])


def test_summary_without_the_newer_keys_is_read_and_tabulated(result, tmp_path):
    newer_keys = "findings", "lymphocyte_reference", "architecture", "follicles", "gallery"
    summary = {key: value for key, value in result.summary.items() if key not in newer_keys}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    write_slide_table(tmp_path / "a.csv", [qulymph.Result("a", tmp_path, read_summary(tmp_path))])
    (row,) = read_rows(tmp_path / "a.csv")
    assert (row["cells"], row["follicles"]) == (str(summary["cells"]), "")
