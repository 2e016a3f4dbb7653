import gzip
import json
import zipfile
from collections import Counter

import numpy as np
import pytest
import shapely
from factories import read_features, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st

import qulymph
from qulymph.data.annotations import read_annotations
from qulymph.data.geojson import read_geojson

SQUARE = shapely.box(0, 0, 10, 10).__geo_interface__
ALL_TYPE_COUNTS = {"annotation": 12, "cell": 3, "detection": 2, "tile": 4, "tmaCore": 2}


@pytest.mark.parametrize(
    ("pattern", "expected_counts"),
    [
        ("qupath_golden/geojson/all.*", ALL_TYPE_COUNTS),
        ("qupath_golden/geojson/children.*", {"annotation": 1, "cell": 3, "detection": 2}),
        ("qupath_golden/geojson/single*", {"cell": 1}),
        ("qupath_golden/geojson/empty*", {}),
        ("qupath_exports/annotations_and_points*", {"annotation": 9}),
        ("qupath_exports/bare_geometry*", {"annotation": 1}),
        ("qupath_exports/cells_with_measurements*", {"annotation": 10, "cell": 121}),
        ("qupath_exports/cells_with_nucleus*", {"cell": 2}),
        ("qupath_exports/legacy*", {"cell": 1}),
        ("qupath_exports/multipolygon*", {"annotation": 154}),
        ("qupath_exports/qupath05*", {"annotation": 3}),
    ],
)
def test_qupath_exports_yield_the_expected_object_types(pattern, expected_counts, data):
    paths = list(data.glob(pattern))
    assert paths
    for path in paths:
        assert Counter(item.object_type for item in read_geojson(path)) == expected_counts


def test_types_and_classes_match_what_qupath_imports(data, tmp_path):
    def parse_types_and_classes(text):
        path = tmp_path / "objects.geojson"
        path.write_text(text, encoding="utf-8")
        return [(item.object_type, item.class_name) for item in read_geojson(path)]

    cases = json.loads((data / "qupath_golden/import-behaviour.json").read_bytes())["cases"]
    accepted_cases = [case for case in cases if "reexported" in case]
    assert len(accepted_cases) > 10
    for case in accepted_cases:
        expected = parse_types_and_classes(json.dumps(case["reexported"]))
        assert parse_types_and_classes(case["input_text"]) == expected, case["case"]


def build_feature(polygon, class_name, object_type, minor_version):
    """Return a feature as QuPath 0.`minor_version` exports it."""
    properties = {"classification": {"name": class_name}, "measurements": {"Ratio": float("nan")}}
    feature_id = "1"
    if minor_version == 2:
        feature_id = f"Path{object_type.title()}Object"
    elif minor_version == 3:
        properties["object_type"] = object_type
    else:
        properties["objectType"] = object_type
    return {
        "type": "Feature",
        "id": feature_id,
        "geometry": polygon.__geo_interface__,
        "properties": properties,
    }


@given(
    seed=st.integers(0, 1000),
    class_names=st.lists(st.text(min_size=1), min_size=1, max_size=4),
    minor_version=st.sampled_from([2, 3, 5]),
    suffix=st.sampled_from([".geojson", ".json.gz", ".zip"]),
    is_collection=st.booleans(),
)
def test_annotations_are_equal_for_every_version_and_compression(
    tmp_path_factory, seed, class_names, minor_version, suffix, is_collection
):
    rng = np.random.default_rng(seed)
    discs = [shapely.Point(rng.uniform(0, 1e5, 2)).buffer(90, 3) for _ in class_names]
    polygons = [disc - disc.centroid.buffer(20) for disc in discs]
    features = [
        build_feature(polygon, class_name, "annotation", minor_version)
        for polygon, class_name in zip(polygons, class_names, strict=True)
    ]
    features.append(build_feature(polygons[0], "A cell", "detection", minor_version))
    document = {"type": "FeatureCollection", "features": features} if is_collection else features
    text = json.dumps(document)
    path = tmp_path_factory.mktemp("geojson") / f"objects{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("objects.geojson", text)
    elif suffix == ".json.gz":
        path.write_bytes(gzip.compress(text.encode()))
    else:
        path.write_text(text, encoding="utf-8-sig")

    annotations = read_annotations(path)

    assert [annotation.class_name for annotation in annotations] == class_names
    assert shapely.equals([annotation.area_px for annotation in annotations], polygons).all()


def test_results_with_an_empty_region_are_readable_and_finite(demo, model, tmp_path):
    regions_path = tmp_path / "background.geojson"
    regions_path.write_text(json.dumps(SQUARE))
    slide_path = model.parent / "held-out.tif"
    (result,) = qulymph.annotate(slide_path, model=model, regions=regions_path, out=tmp_path)
    (profile,) = result.summary["own_regions"].values()
    assert profile["patches"] == 0
    assert not any(profile["cell_types"].values())
    assert "nan" not in result.report.read_text("utf-8").replace('"', " ").split()
    for path in result.folder.glob("*.geojson*"):
        written = [feature["properties"] for feature in read_features(path.parent, path.name)]
        expected_types = [properties["objectType"] for properties in written]
        assert [item.object_type for item in read_geojson(path)] == expected_types
        for properties in written:
            assert np.isfinite(list(properties.get("measurements", {}).values())).all()


def build_nested_json(depth):
    """Return a feature with `depth` levels of child objects."""
    feature = {"geometry": SQUARE}
    for _ in range(depth):
        feature = {"geometry": SQUARE, "properties": {"childObjects": [feature]}}
    return json.dumps(feature)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        pytest.param("", "cannot be read", id="empty"),
        pytest.param('{"features": 3}', "cannot be read", id="features not a list"),
        pytest.param('{"images": []}', "no geometry", id="other JSON"),
        pytest.param(
            '{"type": "Polygon", "coordinates": [[[0, 0], [NaN, 1], [1, 1], [0, 0]]]}',
            "not a finite number",
            id="NaN coordinate",
        ),
        pytest.param(
            '{"type": "Point", "coordinates": [1, 1]}', "no annotation with an area", id="point"
        ),
        pytest.param(build_nested_json(51), "50 objects deep", id="nested objects"),
        pytest.param("[" * 10**6, "50 objects deep", id="nested lists"),
        pytest.param(" " * 3 * 10**6, "2 MB", id="too large"),
    ],
)
def test_annotate_rejects_invalid_geojson(text, expected_message, slide, tmp_path, monkeypatch):
    monkeypatch.setattr("qulymph.data.geojson.MAX_UNCOMPRESSED_BYTES", 2 * 10**6)
    path = tmp_path / "regions.geojson.gz"
    path.write_bytes(gzip.compress(text.encode()))
    error = run_expecting_error("annotate", slide, "--regions", path, "--out", tmp_path)
    assert expected_message in error
